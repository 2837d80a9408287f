#include "bootstrap/packet.hpp"

#include <array>

#include "base/bounds.hpp"

namespace shoal::detail {
namespace {

constexpr std::array<char, 8> magic = {'s', 'h', 'o', 'a', 'l', 'j', 'o', 'b'};

struct PacketHeader {
  std::array<char, 8> magic;
  std::uint32_t version;
  Packet::Kind kind;
  std::int32_t rank;
  std::int32_t size;
  ErrorCode code;
  std::uint32_t text_bytes;
};
static_assert(sizeof(PacketHeader) + Packet::max_text_bytes == Packet::max_bytes);

}  // namespace

std::size_t Packet::length_of(std::string_view header) {
  const auto fields = from_bytes<PacketHeader>(header);
  return header_bytes +
         (fields.magic == magic && fields.text_bytes <= max_text_bytes ? fields.text_bytes : 0);
}

std::string Packet::encode() const {
  const std::string_view kept = std::string_view(text).substr(0, max_text_bytes);
  const auto text_bytes = static_cast<std::uint32_t>(kept.size());
  const PacketHeader header{magic, version, kind, rank, size, code, text_bytes};
  return std::string(bytes_in(header)).append(kept);
}

std::optional<Packet> Packet::decode(std::string_view bytes) {
  if (bytes.size() < header_bytes || bytes.size() > max_bytes) return std::nullopt;
  const auto header = from_bytes<PacketHeader>(bytes);
  bytes.remove_prefix(sizeof header);
  const bool valid = header.magic == magic && header.text_bytes == bytes.size() &&
                     header.kind <= Kind::probe && header.code >= ErrorCode::invalid_argument &&
                     header.code <= ErrorCode::forked && header.rank >= 0 &&
                     header.rank < header.size && header.size <= max_ranks;
  if (!valid) return std::nullopt;
  return Packet{header.kind, header.rank,        header.size,
                header.code, std::string(bytes), header.version};
}

}  // namespace shoal::detail
