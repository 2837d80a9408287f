#include "transport/net/recv_buffer.hpp"

#include <bit>

namespace shoal::detail {
namespace {

constexpr std::size_t max_spare_bytes = std::size_t{16} << 20;

std::size_t footprint(const RecvBuffer& buffer) {
  return sizeof buffer + buffer.large.size() * sizeof(RecvBuffer::CacheLine);
}

}  // namespace

std::unique_ptr<RecvBuffer> RecvBufferPool::take(std::size_t bytes, Signature signature) {
  const std::size_t lines =
      bytes <= Cell::inline_bytes ? 0 : std::bit_ceil(bytes) / sizeof(RecvBuffer::CacheLine);
  auto& spare = spare_.at(std::bit_width(lines));
  std::unique_ptr<RecvBuffer> buffer;
  if (spare.empty()) {
    buffer = std::make_unique<RecvBuffer>();
    buffer->large.resize(lines);
    buffer->cell.protocol = lines == 0 ? Protocol::inlined : Protocol::network;
    buffer->cell.location = reinterpret_cast<std::uintptr_t>(buffer->payload());
  } else {
    buffer = std::move(spare.back());
    spare.pop_back();
    spare_bytes_ -= footprint(*buffer);
  }
  buffer->bytes = bytes;
  buffer->cell.signature = signature;
  return buffer;
}

void RecvBufferPool::give_back(std::unique_ptr<RecvBuffer> buffer) {
  if (spare_bytes_ + footprint(*buffer) > max_spare_bytes) return;
  spare_bytes_ += footprint(*buffer);
  spare_.at(std::bit_width(buffer->large.size())).push_back(std::move(buffer));
}

}  // namespace shoal::detail
