#include "transport/net/recv_buffer.hpp"

#include <algorithm>
#include <bit>

namespace shoal::detail {
namespace {

constexpr std::size_t smallest_buffer = 256;
constexpr std::size_t max_spare_bytes = std::size_t{16} << 20;

std::size_t footprint(const RecvBuffer& buffer) {
  return sizeof buffer + buffer.lines.size() * sizeof(RecvBuffer::CacheLine);
}

}  // namespace

std::unique_ptr<RecvBuffer> RecvBufferPool::take(std::size_t bytes) {
  const std::size_t lines =
      std::bit_ceil(std::max(bytes, smallest_buffer)) / sizeof(RecvBuffer::CacheLine);
  {
    const std::lock_guard lock(mutex_);
    if (auto& spare = spare_.at(std::bit_width(lines)); !spare.empty()) {
      std::unique_ptr<RecvBuffer> buffer = std::move(spare.back());
      spare.pop_back();
      spare_bytes_ -= footprint(*buffer);
      return buffer;
    }
  }
  auto buffer = std::make_unique<RecvBuffer>();
  buffer->lines.resize(lines);
  return buffer;
}

void RecvBufferPool::give_back(std::unique_ptr<RecvBuffer> buffer) {
  const std::size_t bytes = footprint(*buffer);
  const std::lock_guard lock(mutex_);
  if (spare_bytes_ + bytes > max_spare_bytes) return;
  spare_.at(std::bit_width(buffer->lines.size())).push_back(std::move(buffer));
  spare_bytes_ += bytes;
}

}  // namespace shoal::detail
