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

#include "cuda/board.hpp"
#include "cuda/lowering.hpp"
#include "cuda/pools.hpp"
#include "shoal/cuda.hpp"

namespace shoal::detail::gpu {

// What the calls of one rank in one group work with. Any thread may use it.
class Site {
 public:
  Site(const Communicator& host, const std::shared_ptr<Device>& gpu, const cuda::Options& options);

  std::span<const Flow> flows(Signature signature);
  // Whether streams here can use the slot's flags. If not, it warns.
  bool pin(Ticket ticket);
  // A word of a pinned slot, as the device sees it.
  Flag flag(std::atomic<std::uint32_t>& word, std::uint32_t turn);
  // A word of device memory that belongs to this word of a pinned slot.
  std::byte* device_copy(std::atomic<std::uint32_t>& word);
  // The tag of the answer to a send. The next one is for its data.
  int next_tag() { return static_cast<int>(tags_.fetch_add(2) % (1U << 30)); }

  // Both return the rank's first error, and end all its waits for peers. Hold no lock.
  std::exception_ptr fail(const Error& error);
  std::exception_ptr error();
  // Notes that the stream holds calls up to its present end.
  void note_calls(Stream stream) noexcept;
  // Blocks until streams have passed the calls that were noted.
  void await_streams() noexcept;
  // After `await_streams`. Nothing else may be called afterwards.
  void close();

  // Then every call goes through pinned memory and the engine, which also explains its errors.
  const bool spans_hosts;
  // Private groups of the same ranks. Collectives and the offers of sends travel on the first.
  const Communicator carrier;
  const Communicator answers;
  const int rank;
  const int size;
  const bool host_staging;
  const std::shared_ptr<Pools> pools;
  Device& device;
  const Uuid uuid;
  const std::shared_ptr<Board> shared_board;  // Exported memory may keep it longer.
  Board& board;

 private:
  struct Sheet {
    std::byte* pinned;
    std::byte* device_copy = nullptr;
  };

  std::mutex mutex_;
  std::map<std::pair<Collective, int>, std::vector<Flow>> flows_;
  std::map<std::byte*, Sheet> sheets_;
  std::map<Stream, SharedEvent> last_calls_;
  std::atomic<unsigned> tags_{0};
};

}  // namespace shoal::detail::gpu
