// Events and staging memory, which are kept for later calls.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "cuda/device.hpp"
#include "cuda/sharing.hpp"

namespace shoal::detail::gpu {

using SharedEvent = std::shared_ptr<CUevent_st>;

// What all the ranks and groups of a process share of one GPU. Any thread may use it.
class Pools : public std::enable_shared_from_this<Pools> {
 public:
  static std::shared_ptr<Pools> of(const std::shared_ptr<Device>& device);
  explicit Pools(std::shared_ptr<Device> device);
  Pools(const Pools&) = delete;
  Pools& operator=(const Pools&) = delete;
  ~Pools();

  Device& device() const { return *device_; }
  IpcMemory& ipc() const { return *ipc_; }
  // Says once for each cause that calls are far slower than they might be.
  void warn_of_host_path(std::string_view cause);

  // Marks the present end of the stream. The event is reused once nobody holds it.
  SharedEvent record(Stream stream);
  // Memory that is the stream's from its present end, up to where it ends when the last holder
  // lets go. Null for no bytes.
  std::shared_ptr<std::byte> stage(Stream stream, std::size_t bytes, Residence residence);

 private:
  struct Block {
    std::byte* data;
    std::size_t bytes;
    Residence residence;
    Event last_use;
    Stream last_stream = nullptr;
    Clock::time_point expiry = Clock::time_point::max();  // While it is idle.
  };
  Block take_block(Stream stream, std::size_t bytes, Residence residence);
  Block make_block(std::size_t bytes, Residence residence);
  // Frees the idle blocks that no stream uses, and that expire by then.
  void trim(Clock::time_point time);
  void release(const Block& block) noexcept;

  const std::shared_ptr<Device> device_;
  const std::shared_ptr<IpcMemory> ipc_;
  std::mutex trimming_mutex_;  // Taken before the other.
  std::mutex mutex_;
  std::vector<Event> idle_events_;
  std::vector<Block> idle_blocks_;
  std::set<std::string, std::less<>> warnings_;
  // Freeing may wait for the whole device, which no call should.
  PollingThread trimmer_;
};

}  // namespace shoal::detail::gpu
