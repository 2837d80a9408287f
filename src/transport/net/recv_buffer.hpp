// Buffers for the messages that arrive from other hosts.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <mutex>
#include <vector>

#include "transport/channel.hpp"

namespace shoal::detail {

struct RecvBuffer {
  std::byte* space() { return reinterpret_cast<std::byte*>(lines.data()); }

  struct alignas(64) CacheLine : std::array<std::byte, 64> {
    CacheLine() {}  // NOLINT(modernize-use-equals-default): that would zero it
  };
  ArrivedMessage message;
  std::vector<CacheLine> lines;  // Their number is a power of two.
  std::uint16_t sequence = 0;
  std::unique_ptr<RecvBuffer> next;
};

// Gives out the most recently used buffer first, since that is still in cache. For any thread.
class RecvBufferPool {
 public:
  std::unique_ptr<RecvBuffer> take(std::size_t bytes);
  void give_back(std::unique_ptr<RecvBuffer> buffer);

 private:
  std::mutex mutex_;
  std::array<std::vector<std::unique_ptr<RecvBuffer>>, 32> spare_;
  std::size_t spare_bytes_ = 0;
};

}  // namespace shoal::detail
