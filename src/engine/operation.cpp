#include "engine/operation.hpp"

namespace shoal::detail {

static_assert(2 * passes_in_flight <= transfer_lane);

// Tiles decide a product's bits, so where those must not depend on placement they are always small.
Operation::Operation(Mailbox& mailbox, Context& context, const Planner& planner, bool reproducible)
    : mailbox_(mailbox),
      kernels_(context.kernels),
      crew_(context.crew),
      largest_chunk_(planner.largest_chunk()),
      first_(mailbox, kernels_, 0, largest_chunk_),
      hooks_({kernels_, mailbox.rank(), mailbox.size(), reproducible ? 1 : context.own_cores(),
              reproducible || planner.spans_hosts()}) {}

void Operation::start_fused(const Call& call, Shape shape, const Plan& plan, Signature signature) {
  Hook& hook = hooks_.of(call);
  const Hook::Wiring wiring = hook.start(call, shape.thread_limit);
  shape.in = wiring.in;
  shape.out = wiring.out;
  first_.start(call, shape, plan, signature);
  if (plan.spans_hosts) deal_out(call, shape, plan, signature);
  if (unfinished_.empty()) first_.attach(hook, wiring);
  for (Strand* each : unfinished_) each->attach(hook, wiring);
  if (!wiring.works) return;
  worker_ = &hook;
  if (unfinished_.empty()) unfinished_.push_back(&first_);
}

Strand& Operation::strand(int number) {
  if (number == 0) return first_;
  others_.resize(transfer_lane);
  auto& other = others_[number];
  if (!other) other = std::make_unique<Strand>(mailbox_, kernels_, number, largest_chunk_);
  return *other;
}

void Operation::deal_out(const Call& call, const Shape& shape, const Plan& plan,
                         Signature signature) {
  const std::size_t longest = first_.longest_slice();
  const std::size_t border = plan.second ? first_lane_bytes(plan.share, longest) : longest;
  const auto deal = [&](const Plan& own, int lane, std::size_t from, std::size_t to) {
    for (int turn = 0; turn < passes_in_flight; ++turn, from += own.chunk) {
      const int number = lane * passes_in_flight + turn;
      if (number != 0 && from >= to) return;
      Strand& next = strand(number);
      if (number != 0) next.start(call, shape, own, signature);
      // The second lane has few peers at a time, so it takes several connections to each.
      const int stripe = lane == 0 ? 0 : turn % most_stripes;
      next.restrict(from, to, passes_in_flight,
                    (mailbox_.network() + lane) * most_stripes + stripe);
      unfinished_.push_back(&next);
    }
  };
  deal(plan, 0, 0, border);
  if (plan.second) deal(*plan.second, 1, border, longest);
  if (unfinished_.size() == 1) unfinished_.clear();
}

std::uint64_t Operation::steps_taken() const {
  std::uint64_t steps = first_.steps_taken() + own_steps_;
  for (const auto& other : others_) steps += other ? other->steps_taken() : 0;
  return steps;
}

bool Operation::advance_all(Patience& patience) {
  for (;;) {
    const std::uint64_t before = steps_taken();
    own_steps_ += std::erase_if(unfinished_, [&](Strand* each) {
      Patience none = patience.for_one_pass();
      return each->advance(none);
    });
    const bool has_work = worker_ != nullptr && worker_->has_work();
    if (unfinished_.empty() && !has_work) {
      worker_ = nullptr;
      return true;
    }
    if (steps_taken() == before) {
      if (!has_work) {
        if (patience.wait()) continue;
        return false;
      }
      if (!patience.allows_a_tile()) return false;
      worker_->work();
      ++own_steps_;
    }
    patience.moved();
    mailbox_.wake_peers();
    if (!patience.allows_another_pass()) return false;
  }
}

}  // namespace shoal::detail
