// What all the groups of one rank share: its shared memory, network, threads and plans. A process
// has one for each of its ranks. A `Group` holds what is particular to one communicator.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <tuple>

#include "base/process.hpp"
#include "engine/execute/worker_pool.hpp"
#include "engine/plan/planner.hpp"
#include "engine/progress/progress.hpp"
#include "engine/trace/trace_file.hpp"
#include "kernels/kernels.hpp"
#include "transport/shm/allocator.hpp"

namespace shoal::detail {

// How a job's ranks lie on hosts and networks. The last three fields differ from rank to rank.
struct Placement {
  std::vector<int> hosts;
  std::vector<Network> networks;
  std::vector<Location> locations;
  Caches caches;
  double ranks_per_core = 1;
  Oversubscription oversubscription = Oversubscription::none;
  int own_cores = 1;
  std::unique_ptr<NetTransport> net;
};

class Context {
 public:
  Context(std::shared_ptr<Segment> segment, int rank, int threads);
  // Call one of these once every rank has filled in its record, and before any group is made. The
  // first is for a job whose ranks all share one segment of memory.
  void place_on_one_host();
  void place(Placement placement);
  // Affects only the groups that are made from now on.
  void set_networks(std::vector<Network> networks);

  NetTransport* net() const { return placement_.net.get(); }
  const std::vector<int>& hosts() const { return placement_.hosts; }
  const std::vector<Location>& locations() const { return placement_.locations; }
  const Caches& caches() const { return placement_.caches; }
  int own_cores() const { return placement_.own_cores; }
  Liveness liveness_of(int rank) const;
  Planner& planner(std::span<const int> members, int rank, const Settings& settings);

  const ForkCheck fork;
  const Error out_of_memory;              // Made in advance, for when no other error can be.
  std::unique_ptr<TraceFile> trace_file;  // Null unless SHOAL_TRACE is set.
  Kernels kernels;
  ShmAllocator allocator;
  TeardownState teardown;
  Progress progress;
  WorkerPool worker_pool;

 private:
  Placement placement_;
  int max_threads_ = 1;  // Of any rank on this host.
  std::mutex mutex_;
  int networks_version_ = 0;
  std::map<std::tuple<int, int, std::vector<int>, std::vector<Location>, Preference, int>, Planner>
      planners_;
};

}  // namespace shoal::detail
