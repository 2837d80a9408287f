// Device memory across processes. Opening an allocation takes far longer than most calls, so it
// stays open until its owner says that it has been freed.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "base/settings.hpp"
#include "cuda/device.hpp"

namespace shoal::detail::gpu {

// A buffer as its owner describes it. Null if the call does not use it.
struct Buffer {
  std::byte* data = nullptr;
  std::size_t bytes = 0;
  Allocation allocation{};
  IpcHandle handle{};  // Only for another process.
};

// The latest of the allocations that an owner has shared and then freed.
struct Freed {
  std::uint64_t origin = 0;  // Tells one count from another.
  std::uint64_t count = 0;
  std::array<std::uint64_t, 8> ids{};  // Number n is at n modulo the size.
};

// What this process has shared of one GPU. Any thread may use it.
class Exports {
 public:
  explicit Exports(Device& device);

  std::optional<IpcHandle> share(const Allocation& allocation);
  Freed freed();

 private:
  struct Shared {
    std::byte* base;
    IpcHandle handle;
  };
  void find_freed();

  Device& device_;
  std::mutex mutex_;
  std::map<std::uint64_t, Shared> shared_;
  Freed freed_;
  Clock::time_point next_search_;
};

// What this process has opened of one other process's memory on one GPU. Any thread may use it.
class Imports {
 public:
  explicit Imports(Device& device) : device_(device) {}

  // Closes what has been freed, which gives its memory back to the GPU.
  void forget(const Freed& freed);
  // The buffer's address here, or null if it cannot be opened. Hold it until its kernel is
  // enqueued.
  std::shared_ptr<std::byte> open(const Buffer& buffer);

 private:
  struct Opened {
    Allocation theirs;
    std::shared_ptr<std::byte> base;
  };

  Device& device_;
  std::mutex mutex_;
  std::map<std::uint64_t, Opened> opened_;
  Freed seen_;
};

}  // namespace shoal::detail::gpu
