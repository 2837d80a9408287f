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
  Imports& imports(int peer, const Uuid& gpu);
  // A word of a slot, as the device sees it.
  Flag flag(std::atomic<std::uint32_t>& word, std::uint32_t turn);
  // The tag of the answer to a send. The next one is for its data.
  int next_tag() { return static_cast<int>(tags_.fetch_add(2) % (1U << 30)); }

  // Both return the rank's first error, and end all its waits for peers. Hold no lock.
  std::exception_ptr fail(const Error& error);
  std::exception_ptr error();
  // Once the device is idle. Nothing else may be called afterwards.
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
  Board board;

 private:
  std::mutex mutex_;
  std::map<std::pair<Collective, int>, std::vector<Flow>> flows_;
  std::vector<std::shared_ptr<Imports>> imports_;
  std::map<std::byte*, std::byte*> pinned_sheets_;
  std::atomic<unsigned> tags_{0};
};

}  // namespace shoal::detail::gpu
