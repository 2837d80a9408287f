#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "cuda/device.hpp"
#include "cuda/sharing.hpp"
#include "cuda/weak_cache.hpp"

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
  Exports& exports() { return exports_; }
  std::shared_ptr<Imports> imports(std::uint64_t process, const Uuid& gpu);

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
  };
  Block take_block(std::size_t bytes, Residence residence);
  void release(const std::vector<Block>& blocks) noexcept;

  std::shared_ptr<Device> device_;
  Exports exports_;
  WeakCache<std::pair<std::uint64_t, Uuid>, Imports> imports_;
  std::mutex mutex_;
  std::vector<Event> idle_events_;
  std::vector<Block> idle_blocks_;
};

}  // namespace shoal::detail::gpu
