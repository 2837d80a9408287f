#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "engine/strand.hpp"

namespace shoal::detail {

// Runs a group's collectives, one at a time. In one host that takes one strand. Between hosts the
// passes are dealt out to several, each with channels of its own, so that they overlap.
class Operation {
 public:
  Operation(Mailbox& mailbox, const Kernels& kernels, std::size_t largest_chunk)
      : mailbox_(mailbox),
        kernels_(kernels),
        largest_chunk_(largest_chunk),
        first_(mailbox, kernels, 0, largest_chunk) {}

  void start(const Call& call, const Shape& shape, const Plan& plan, Signature signature) {
    first_.start(call, shape, plan, signature);
    if (plan.spans_hosts) deal_out(call, shape, plan, signature);
  }
  // As `Strand::advance`.
  bool advance(Patience& patience) {
    return unfinished_.empty() ? first_.advance(patience) : advance_all(patience);
  }

  std::uint64_t steps_taken() const;
  // By the first strand that is unfinished. All ranks choose alike, so a chain of waits stays
  // whole.
  int waits_for() const {
    return (unfinished_.empty() ? &first_ : unfinished_.front())->waits_for();
  }

 private:
  void deal_out(const Call& call, const Shape& shape, const Plan& plan, Signature signature);
  Strand& strand(int number);
  bool advance_all(Patience& patience);

  Mailbox& mailbox_;
  const Kernels& kernels_;
  std::size_t largest_chunk_;
  Strand first_;
  std::vector<std::unique_ptr<Strand>> others_;
  std::vector<Strand*> unfinished_;  // Empty if the first works alone.
  std::uint64_t strands_finished_ = 0;
};

}  // namespace shoal::detail
