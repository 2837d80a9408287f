#include "bootstrap/packet.hpp"

#include <array>
#include <cstring>

#include "base/bounds.hpp"

namespace shoal::detail {
namespace {

constexpr std::array<char, 8> magic = {'s', 'h', 'o', 'a', 'l', 'j', 'o', 'b'};

struct Head {
  std::array<char, 8> magic;
  std::uint32_t version;
  std::uint32_t kind;
  std::int32_t rank;
  std::int32_t size;
  std::uint32_t code;
  std::uint32_t text_bytes;
};
static_assert(sizeof(Head) + Packet::longest_text == Packet::longest);

}  // namespace

std::size_t Packet::length_of(std::string_view head) {
  Head fields{};
  head.copy(reinterpret_cast<char*>(&fields), sizeof fields);
  return head_bytes +
         (fields.magic == magic && fields.text_bytes <= longest_text ? fields.text_bytes : 0);
}

std::string Packet::encode() const {
  const std::string_view kept = std::string_view(text).substr(0, longest_text);
  const Head head{magic,
                  version,
                  static_cast<std::uint32_t>(kind),
                  rank,
                  size,
                  static_cast<std::uint32_t>(code),
                  static_cast<std::uint32_t>(kept.size())};
  return std::string(reinterpret_cast<const char*>(&head), sizeof head).append(kept);
}

std::optional<Packet> Packet::decode(std::string_view bytes) {
  Head head{};
  if (bytes.size() < sizeof head || bytes.size() > longest) return std::nullopt;
  std::memcpy(&head, bytes.data(), sizeof head);
  bytes.remove_prefix(sizeof head);
  const bool valid = head.magic == magic && head.text_bytes == bytes.size() &&
                     head.kind <= static_cast<std::uint32_t>(Kind::probe) &&
                     head.code >= static_cast<std::uint32_t>(ErrorCode::invalid_argument) &&
                     head.code <= static_cast<std::uint32_t>(ErrorCode::forked) && head.rank >= 0 &&
                     head.rank < head.size && head.size <= max_ranks;
  if (!valid) return std::nullopt;
  return Packet{static_cast<Kind>(head.kind),      head.rank,          head.size,
                static_cast<ErrorCode>(head.code), std::string(bytes), head.version};
}

}  // namespace shoal::detail
