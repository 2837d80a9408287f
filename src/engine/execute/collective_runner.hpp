// Runs a group's collectives, one at a time. On one host that takes one `PlanRunner`. Between hosts
// the passes are distributed over several, each with its own channels, so that they overlap.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "engine/context.hpp"
#include "engine/execute/plan_runner.hpp"
#include "engine/execute/routed_runner.hpp"
#include "fused/fusions.hpp"

namespace shoal::detail {

class CollectiveRunner {
 public:
  CollectiveRunner(GroupTransport& transport, Context& context, const Planner& planner,
                   bool reproducible);

  [[gnu::always_inline]] void start(const Call& call, const CheckedCall& checked, const Plan& plan,
                                    Signature signature) {
    if (call.fusion != nullptr) return start_fused(call, checked, plan, signature);
    first_.start(call, checked, plan, signature);
    if (plan.threads > 1 && checked.bytes >= min_threaded_bytes) first_.use(worker_pool_);
    if (plan.spans_hosts) distribute_passes(call, checked, plan, signature);
  }
  // What a routed call's signature has for its algorithm: 1 if relays are left out.
  int routed_algorithm() const { return reproducible_ && topology_.spans_hosts() ? 1 : 0; }
  // For a mixture of experts. `number` is the call's in its group.
  void start_routed(const Call& call, Signature signature, std::uint64_t number);
  // As `PlanRunner::advance`. A routed call may also throw `CallRefused`.
  bool advance(Backoff& backoff) {
    return has_single_runner() ? first_.advance(backoff) : advance_all(backoff);
  }

  std::uint64_t steps_taken() const;
  // The peer of the first unfinished runner. All ranks choose alike, so a report can follow a chain
  // of waits from rank to rank.
  int waits_for() const {
    if (has_single_runner()) return first_.waits_for();
    if (is_routing_) return routed_->waits_for();
    return unfinished_.empty() ? no_peer : unfinished_.front()->waits_for();
  }

 private:
  // A smaller call would be over before the worker threads had woken.
  static constexpr std::size_t min_threaded_bytes = std::size_t{1} << 20;
  // A shorter message fits one packet anyway.
  static constexpr std::size_t min_fitted_chunk = std::size_t{64} << 10;

  bool has_single_runner() const {
    return unfinished_.empty() && computing_op_ == nullptr && !is_routing_;
  }
  void start_fused(const Call& call, CheckedCall checked, const Plan& plan, Signature signature);
  void distribute_passes(const Call& call, const CheckedCall& checked, const Plan& plan,
                         Signature signature);
  PlanRunner& runner(int number);
  bool advance_all(Backoff& backoff);
  bool advance_routed(Backoff& backoff);

  GroupTransport& transport_;
  const Kernels& kernels_;
  WorkerPool& worker_pool_;
  const Topology& topology_;
  bool reproducible_;
  std::size_t largest_chunk_;
  PlanRunner first_;
  std::vector<std::unique_ptr<PlanRunner>> others_;
  // Empty while `first_` runs the whole call.
  std::vector<PlanRunner*> unfinished_;
  FusedOpCache fused_ops_;
  FusedOp* computing_op_ = nullptr;  // Computes whenever the runners have to wait.
  std::uint64_t own_steps_ = 0;      // Runners finished and tiles computed.
  bool is_routing_ = false;          // `routed_` has the present call.
  std::unique_ptr<RoutedRunner> routed_;
};

}  // namespace shoal::detail
