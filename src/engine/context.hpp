#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <tuple>

#include "base/process.hpp"
#include "engine/plan.hpp"
#include "engine/progress.hpp"
#include "kernels/kernels.hpp"
#include "transport/shm/station.hpp"

namespace shoal::detail {

// What all the groups of one rank share. A process has one for each of its ranks.
class Context {
 public:
  Context(std::shared_ptr<Segment> segment, int rank);
  // Once every rank has filled in its record, and before any group is made.
  void survey_job();

  Planner& planner(int size, int rank, const Settings& settings);

  const ForkCheck fork;
  const Kernels& kernels;
  Station station;
  Progress progress;

 private:
  double ranks_per_core_ = 1;
  std::mutex mutex_;
  std::map<std::tuple<int, int, std::optional<Family>, bool>, Planner> planners_;
};

}  // namespace shoal::detail
