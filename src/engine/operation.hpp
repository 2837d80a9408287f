#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "engine/context.hpp"
#include "engine/strand.hpp"

namespace shoal::detail {

// Runs a group's collectives, one at a time. In one host that takes one strand. Between hosts the
// passes are dealt out to several, each with channels of its own, so that they overlap.
class Operation {
 public:
  Operation(Mailbox& mailbox, Context& context, const Planner& planner, bool reproducible);

  void start(const Call& call, const Shape& shape, const Plan& plan, Signature signature) {
    if (call.fusion != nullptr) return start_fused(call, shape, plan, signature);
    first_.start(call, shape, plan, signature);
    if (plan.spread > 1 && shape.bytes >= smallest_shared) first_.share_with(crew_);
    if (plan.spans_hosts) deal_out(call, shape, plan, signature);
  }
  // As `Strand::advance`.
  bool advance(Patience& patience) {
    return first_works_alone() ? first_.advance(patience) : advance_all(patience);
  }

  std::uint64_t steps_taken() const;
  // By the first strand that is unfinished. All ranks choose alike, so a chain of waits stays
  // whole.
  int waits_for() const {
    if (first_works_alone()) return first_.waits_for();
    return unfinished_.empty() ? nobody : unfinished_.front()->waits_for();
  }

 private:
  // A smaller call would be over before the crew had woken.
  static constexpr std::size_t smallest_shared = std::size_t{1} << 20;

  bool first_works_alone() const { return unfinished_.empty() && worker_ == nullptr; }
  void start_fused(const Call& call, Shape shape, const Plan& plan, Signature signature);
  void deal_out(const Call& call, const Shape& shape, const Plan& plan, Signature signature);
  Strand& strand(int number);
  bool advance_all(Patience& patience);

  Mailbox& mailbox_;
  const Kernels& kernels_;
  Crew& crew_;
  std::size_t largest_chunk_;
  Strand first_;
  std::vector<std::unique_ptr<Strand>> others_;
  std::vector<Strand*> unfinished_;
  Hooks hooks_;
  Hook* worker_ = nullptr;       // Computes whenever the strands have to wait.
  std::uint64_t own_steps_ = 0;  // Strands finished and tiles computed.
};

}  // namespace shoal::detail
