// Buffers for the messages that arrive from other hosts.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <vector>

#include "transport/shm/channel.hpp"

namespace shoal::detail {

// It holds a `Cell`, so that the engine reads it just like a message in shared memory.
struct RecvBuffer {
  std::byte* payload() { return large.empty() ? cell.payload : large.front().data(); }

  struct alignas(64) CacheLine : std::array<std::byte, 64> {
    CacheLine() {}  // NOLINT(modernize-use-equals-default): that would zero it
  };
  Cell cell;
  std::vector<CacheLine> large;  // Empty if the payload is in the cell, else a power of two.
  std::size_t bytes = 0;
  std::uint16_t sequence = 0;
  std::unique_ptr<RecvBuffer> next;
};

// Gives out the most recently used buffer first, since that is still in cache.
class RecvBufferPool {
 public:
  std::unique_ptr<RecvBuffer> take(std::size_t bytes, Signature signature);
  void give_back(std::unique_ptr<RecvBuffer> buffer);

 private:
  std::array<std::vector<std::unique_ptr<RecvBuffer>>, 32> spare_;
  std::size_t spare_bytes_ = 0;
};

}  // namespace shoal::detail
