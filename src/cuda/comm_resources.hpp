// The resources that all the calls of one rank in one GPU communicator share.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include "cuda/device_pools.hpp"
#include "cuda/lowering.hpp"
#include "cuda/sync_state.hpp"
#include "shoal/cuda.hpp"

namespace shoal::detail::gpu {

// Any thread may use it.
class CommResources {
 public:
  CommResources(const Communicator& host, const std::shared_ptr<DeviceApi>& gpu,
                const cuda::Options& options);

  // The collective's dataflows, which are computed once for each root.
  std::span<const Dataflow> flows(Signature signature);
  // Pins the slot, so that streams here can use its flags. Warns and returns false if it cannot.
  bool pin(SlotHandle handle);
  // A word of a pinned slot, as the device sees it.
  Flag flag(std::atomic<std::uint32_t>& word, std::uint32_t epoch);
  // A word of device memory that is reserved for a copy of this word of a pinned slot.
  std::byte* device_copy(std::atomic<std::uint32_t>& word);
  // A tag for the reply to a send. The tag after it is for the data, if that goes through the host.
  int next_tag() { return static_cast<int>(tags_.fetch_add(2) % (1U << 30)); }

  // Both return the rank's first error, and if there is one, end all its waits for peers. The
  // caller must hold no lock, since callbacks may run.
  std::exception_ptr fail(const Error& error);
  std::exception_ptr error();
  // Remembers that the stream holds calls up to its present end.
  void track_stream(Stream stream) noexcept;
  // Blocks until the tracked streams have passed their calls.
  void await_streams() noexcept;
  // Call it after `await_streams`, and call nothing afterwards.
  void close();

  // If so, every call goes through pinned memory and the CPU engine, which also words its errors.
  const bool spans_hosts;
  // Private CPU groups of the same ranks. `replies` carries what follows the `BufferInfo` of a
  // send, so that its tags cannot clash with the user's, and `control` carries all the rest.
  const Communicator control;
  const Communicator replies;
  const int rank;
  const int size;
  const bool host_staging;
  const std::shared_ptr<DevicePools> pools;
  DeviceApi& device;
  const Uuid uuid;
  const std::shared_ptr<SyncState> shared_sync;  // Exported memory may keep it longer.
  SyncState& sync;

 private:
  struct PinnedSlab {
    std::byte* pinned;
    std::byte* device_copy = nullptr;
  };

  std::mutex mutex_;
  std::map<std::pair<Collective, int>, std::vector<Dataflow>> flows_;
  std::map<std::byte*, PinnedSlab> slabs_;
  std::map<Stream, SharedEvent> last_calls_;
  std::atomic<unsigned> tags_{0};
};

}  // namespace shoal::detail::gpu
