#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "engine/context.hpp"
#include "engine/execute/plan_runner.hpp"
#include "fused/fusions.hpp"

namespace shoal::detail {

// Runs a group's collectives, one at a time. In one host that takes one strand. Between hosts the
// passes are dealt out to several, each with channels of its own, so that they overlap.
class CollectiveRunner {
 public:
  CollectiveRunner(GroupTransport& transport, Context& context, const Planner& planner,
                   bool reproducible);

  void start(const Call& call, const CheckedCall& checked, const Plan& plan, Signature signature) {
    if (call.fusion != nullptr) return start_fused(call, checked, plan, signature);
    first_.start(call, checked, plan, signature);
    if (plan.spread > 1 && checked.bytes >= smallest_shared) first_.share_with(worker_pool_);
    if (plan.spans_hosts) deal_out(call, checked, plan, signature);
  }
  // As `PlanRunner::advance`.
  bool advance(Backoff& backoff) {
    return first_works_alone() ? first_.advance(backoff) : advance_all(backoff);
  }

  std::uint64_t steps_taken() const;
  // By the first strand that is unfinished. All ranks choose alike, so a chain of waits stays
  // whole.
  int waits_for() const {
    if (first_works_alone()) return first_.waits_for();
    return unfinished_.empty() ? no_peer : unfinished_.front()->waits_for();
  }

 private:
  // A smaller call would be over before the crew had woken.
  static constexpr std::size_t smallest_shared = std::size_t{1} << 20;

  bool first_works_alone() const { return unfinished_.empty() && worker_ == nullptr; }
  void start_fused(const Call& call, CheckedCall checked, const Plan& plan, Signature signature);
  void deal_out(const Call& call, const CheckedCall& checked, const Plan& plan,
                Signature signature);
  PlanRunner& runner(int number);
  bool advance_all(Backoff& backoff);

  GroupTransport& transport_;
  const Kernels& kernels_;
  WorkerPool& worker_pool_;
  std::size_t largest_chunk_;
  PlanRunner first_;
  std::vector<std::unique_ptr<PlanRunner>> others_;
  std::vector<PlanRunner*> unfinished_;
  FusedOpCache fused_ops_;
  FusedOp* worker_ = nullptr;    // Computes whenever the strands have to wait.
  std::uint64_t own_steps_ = 0;  // Strands finished and tiles computed.
};

}  // namespace shoal::detail
