#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <tuple>

#include "base/process.hpp"
#include "engine/execute/worker_pool.hpp"
#include "engine/plan/plan.hpp"
#include "engine/progress/progress.hpp"
#include "kernels/kernels.hpp"
#include "transport/shm/allocator.hpp"

namespace shoal::detail {

// Where a job's ranks are, if not all in one segment. The last three differ from rank to rank.
struct Placement {
  std::vector<int> hosts;
  std::vector<Network> networks;
  double ranks_per_core = 1;
  Oversubscription oversubscription = Oversubscription::none;
  int own_cores = 1;
  std::unique_ptr<NetTransport> net;
};

// What all the groups of one rank share. A process has one for each of its ranks.
class Context {
 public:
  Context(std::shared_ptr<Segment> segment, int rank, int threads);
  // One of these, once every rank has filled in its record and before any group is made.
  void survey_job();
  void place(Placement placement);
  // For the groups that are made from now on.
  void set_networks(std::vector<Network> networks);

  NetTransport* net() const { return placement_.net.get(); }
  const std::vector<int>& hosts() const { return placement_.hosts; }
  int own_cores() const { return placement_.own_cores; }
  Liveness liveness_of(int rank) const;
  Planner& planner(std::span<const int> members, int rank, const Settings& settings);

  const ForkCheck fork;
  const Error out_of_memory;  // For when there is none left to say more.
  const Kernels& kernels;
  ShmAllocator allocator;
  TeardownState teardown;
  Progress progress;
  WorkerPool worker_pool;

 private:
  Placement placement_;
  int spread_ = 1;  // As in `Plan`.
  std::mutex mutex_;
  int networks_version_ = 0;
  std::map<std::tuple<int, int, std::vector<int>, Preference, int>, Planner> planners_;
};

}  // namespace shoal::detail
