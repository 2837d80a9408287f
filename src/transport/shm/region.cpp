#include "transport/shm/region.hpp"

#include <fcntl.h>

#include <cerrno>

#include "base/fail.hpp"
#include "base/process.hpp"

namespace shoal::detail {

std::byte* Region::map(int window) {
  const std::lock_guard lock(mutex_);
  Mapping& mapping = mappings_.at(window);
  if (mapping.data() == nullptr) {
    mapping = Mapping(file_, start_ + window_start(window),
                      window_start(window + 1) - window_start(window));
    windows_[window].store(mapping.data(), std::memory_order_release);
    mapped_.fetch_or(1U << window, std::memory_order_release);
  }
  return mapping.data();
}

std::optional<std::uint64_t> Region::offset_of(const void* pointer) const {
  for (unsigned rest = mapped_.load(std::memory_order_acquire); rest != 0; rest &= rest - 1) {
    const int window = std::countr_zero(rest);
    const std::uint64_t distance =
        reinterpret_cast<std::uintptr_t>(pointer) -
        reinterpret_cast<std::uintptr_t>(windows_[window].load(std::memory_order_relaxed));
    if (distance < window_start(window + 1) - window_start(window)) {
      return window_start(window) + distance;
    }
  }
  return std::nullopt;
}

void Region::commit(std::uint64_t offset, std::size_t size) const {
  const NoCancellation no_cancellation;
  // A signal undoes the whole of a call, so under a profiler's timer a long one would never end.
  constexpr std::size_t piece = std::size_t{1} << 20;
  for (std::size_t done = 0; done < size;) {
    const std::size_t length = std::min(piece, size - done);
    if (fallocate(file_, 0, static_cast<off_t>(start_ + offset + done),
                  static_cast<off_t>(length)) == 0) {
      done += length;
    } else if (errno != EINTR) {
      fail_system(fmt::format("get {} bytes of shared memory", size));
    }
  }
}

void Region::discard(std::uint64_t offset, std::size_t size) const {
  const NoCancellation no_cancellation;
  fallocate(file_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(start_ + offset),
            static_cast<off_t>(size));
}

}  // namespace shoal::detail
