#include "engine/execute/collective_runner.hpp"

#include "select/network_chunks.hpp"

namespace shoal::detail {

static_assert(2 * passes_in_flight <= point_to_point_set);

// A fused product's bits depend on its tiles, so the reproducible mode always uses small ones.
CollectiveRunner::CollectiveRunner(GroupTransport& transport, Context& context,
                                   const Planner& planner, bool reproducible)
    : transport_(transport),
      kernels_(context.kernels),
      worker_pool_(context.worker_pool),
      topology_(planner.topology()),
      reproducible_(reproducible),
      largest_chunk_(planner.largest_chunk()),
      first_(transport, kernels_, 0, largest_chunk_),
      fused_ops_({kernels_, transport.rank(), transport.size(),
                  reproducible ? 1 : context.own_cores(), reproducible || planner.spans_hosts()}) {}

void CollectiveRunner::start_fused(const Call& call, CheckedCall checked, const Plan& plan,
                                   Signature signature) {
  FusedOp& fused_op = fused_ops_.of(call);
  const FusedOp::Bindings bindings = fused_op.start(call, checked.thread_limit);
  checked.in = bindings.in;
  checked.out = bindings.out;
  first_.start(call, checked, plan, signature);
  if (plan.spans_hosts) distribute_passes(call, checked, plan, signature);
  if (unfinished_.empty()) first_.use(fused_op, bindings);
  for (PlanRunner* each : unfinished_) each->use(fused_op, bindings);
  if (!bindings.computes) return;
  computing_op_ = &fused_op;
  if (unfinished_.empty()) unfinished_.push_back(&first_);
}

void CollectiveRunner::start_routed(const Call& call, Signature signature, std::uint64_t number) {
  if (!routed_) {
    // Only relays use the second hop.
    const std::array channels{&first_.channels(),
                              &runner(topology_.spans_hosts() ? 1 : 0).channels()};
    routed_ = std::make_unique<RoutedRunner>(channels, kernels_, topology_, reproducible_);
  }
  routed_->start(call, signature, number);
  is_routing_ = true;
}

bool CollectiveRunner::advance_routed(Backoff& backoff) {
  if (!routed_->advance(backoff)) return false;
  is_routing_ = false;
  if (const std::optional<Error>& refusal = routed_->refusal()) throw CallRefused{*refusal};
  return true;
}

PlanRunner& CollectiveRunner::runner(int number) {
  if (number == 0) return first_;
  others_.resize(point_to_point_set);
  auto& other = others_[number];
  if (!other) other = std::make_unique<PlanRunner>(transport_, kernels_, number, largest_chunk_);
  return *other;
}

void CollectiveRunner::distribute_passes(const Call& call, const CheckedCall& checked,
                                         const Plan& plan, Signature signature) {
  if (plan.quantizes) first_.quantize();
  const std::size_t longest = first_.longest_slice();
  const std::size_t border = plan.second ? first_lane_bytes(plan.share, longest) : longest;
  const auto distribute = [&](const Plan& own, int lane, std::size_t from, std::size_t to) {
    // All ranks must cut alike, and in an uneven call they do not know each other's lengths. A
    // fused operator or a codec needs the plan's own chunks.
    const bool fits = !checked.is_uneven && call.fusion == nullptr && !own.quantizes &&
                      to - from > own.chunk && own.chunk * own.width >= min_fitted_chunk;
    const std::size_t chunk = fits ? fit_to_packets(own.chunk) : own.chunk;
    for (int index = 0; index < passes_in_flight; ++index, from += chunk) {
      const int number = lane * passes_in_flight + index;
      if (number != 0 && from >= to) return;
      PlanRunner& next = runner(number);
      if (number != 0) next.start(call, checked, own, signature);
      if (number != 0 && own.quantizes) next.quantize();
      // The second lane has few peers at a time, so it takes several connections to each.
      const int stripe = lane == 0 ? 0 : index % max_stripes;
      next.restrict(from, to, chunk, passes_in_flight,
                    (transport_.network() + lane) * max_stripes + stripe);
      unfinished_.push_back(&next);
    }
  };
  distribute(plan, 0, 0, border);
  if (plan.second) distribute(*plan.second, 1, border, longest);
  if (unfinished_.size() == 1) unfinished_.clear();
}

std::uint64_t CollectiveRunner::steps_taken() const {
  std::uint64_t steps = first_.steps_taken() + own_steps_ + (routed_ ? routed_->steps_taken() : 0);
  for (const auto& other : others_) steps += other ? other->steps_taken() : 0;
  return steps;
}

bool CollectiveRunner::advance_all(Backoff& backoff) {
  if (is_routing_) return advance_routed(backoff);
  for (;;) {
    const std::uint64_t before = steps_taken();
    own_steps_ += std::erase_if(unfinished_, [&](PlanRunner* each) {
      Backoff none = backoff.for_one_pass();
      return each->advance(none);
    });
    const bool has_work = computing_op_ != nullptr && computing_op_->has_work();
    if (unfinished_.empty() && !has_work) {
      computing_op_ = nullptr;
      return true;
    }
    if (steps_taken() == before) {
      if (!has_work) {
        if (backoff.wait(waits_for())) continue;
        return false;
      }
      if (!backoff.allows_a_tile()) return false;
      computing_op_->work();
      ++own_steps_;
    }
    backoff.note_progress();
    transport_.wake_peers();
    if (!backoff.allows_another_pass()) return false;
  }
}

}  // namespace shoal::detail
