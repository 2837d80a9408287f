// Pools of CUDA events and staging memory, which are kept for later calls.
#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "cuda/device_api.hpp"
#include "cuda/ipc_memory.hpp"

namespace shoal::detail::gpu {

using SharedEvent = std::shared_ptr<CUevent_st>;

// All the ranks and groups of a process share one for each GPU. Any thread may use it.
class DevicePools : public std::enable_shared_from_this<DevicePools> {
 public:
  static std::shared_ptr<DevicePools> of(const std::shared_ptr<DeviceApi>& device);
  explicit DevicePools(std::shared_ptr<DeviceApi> device);
  ~DevicePools();

  IpcMemory& ipc() const { return *ipc_; }
  // Warns, once for each cause, that calls take the slow path through host memory.
  void warn_of_host_path(std::string_view cause);

  // Records an event on the stream. It returns to the pool once nobody holds it.
  SharedEvent record(Stream stream);
  // Stream-ordered memory: the stream may use it in the work that is enqueued from now until the
  // last holder lets go. Null for no bytes.
  std::shared_ptr<std::byte> stage(Stream stream, std::size_t bytes, MemoryKind kind);

 private:
  struct StagingBlock {
    std::byte* data;
    std::size_t bytes;
    MemoryKind kind;
    Event last_use;
    Stream last_stream = nullptr;
    Clock::time_point expiry = Clock::time_point::max();  // When it may be freed, if still idle.
  };
  StagingBlock take_block(Stream stream, std::size_t bytes, MemoryKind kind);
  StagingBlock make_block(std::size_t bytes, MemoryKind kind);
  // Frees the idle blocks that expire by `time`, and that no stream still uses.
  void trim(Clock::time_point time);
  void release(const StagingBlock& block) noexcept;

  const std::shared_ptr<DeviceApi> device_;
  const std::shared_ptr<IpcMemory> ipc_;
  std::mutex trimming_mutex_;  // Taken before `mutex_`.
  std::mutex mutex_;
  std::vector<Event> idle_events_;
  std::vector<StagingBlock> idle_blocks_;
  std::set<std::string, std::less<>> warnings_;
  // Freeing may wait for the whole device, so a thread does it, and no call.
  PollingThread trimmer_;
};

}  // namespace shoal::detail::gpu
