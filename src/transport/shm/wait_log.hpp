// How long a rank waited in each of its recent collectives. One thread writes, and any may read.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "shoal/types.hpp"

namespace shoal::detail {

// Both times are 0 for a call that ended within its first spin.
struct CallWait {
  std::uint32_t elapsed_us = 0;  // From the call's first stall to its end.
  std::uint32_t longest_stall_us = 0;
  Collective collective{};
};

// Calls are numbered as in the `CallLog`. An entry lasts until `depth` more calls have started.
class WaitLog {
 public:
  static constexpr std::uint64_t depth = 128;

  void start(std::uint64_t number, Collective collective) {
    kinds_[number % depth].store(static_cast<std::uint8_t>(collective), std::memory_order_release);
  }
  void set(std::uint64_t number, std::uint32_t elapsed_us, std::uint32_t longest_stall_us) {
    times_[number % depth].store(std::uint64_t{elapsed_us} << 32 | longest_stall_us,
                                 std::memory_order_release);
    std::atomic<std::uint8_t>& kind = kinds_[number % depth];
    kind.store(kind.load(std::memory_order_relaxed) | has_times, std::memory_order_release);
  }
  CallWait at(std::uint64_t number) const {
    const std::uint8_t kind = kinds_[number % depth];
    const std::uint64_t times = (kind & has_times) != 0 ? times_[number % depth].load() : 0;
    return {static_cast<std::uint32_t>(times >> 32), static_cast<std::uint32_t>(times),
            static_cast<Collective>(kind & ~has_times)};
  }

 private:
  // With this flag, a call that does not wait stores one byte and leaves the old times in place.
  static constexpr std::uint8_t has_times = 0x80;

  std::array<std::atomic<std::uint8_t>, depth> kinds_{};
  std::array<std::atomic<std::uint64_t>, depth> times_{};
};

}  // namespace shoal::detail
