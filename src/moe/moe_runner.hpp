// Runs one rank's routed calls, one at a time: first the agreement, and then the call's own flows.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "moe/routed_op.hpp"

namespace shoal::detail {

class MoeRunner {
 public:
  explicit MoeRunner(const MoeSetting& setting);

  // It throws for no bad argument: that becomes every rank's `refusal`. `number` is the call's in
  // its group, and the call must last until it has finished.
  void start(const Call& call, std::uint64_t number);
  // These three are as in `Flow`.
  bool advance();
  bool is_finished() const { return flow_ == nullptr; }
  int waits_for() const { return flow_->waits_for(); }
  // Of a finished call. If there is one, no output has been written and no message is left over.
  const std::optional<Error>& refusal() const { return refusal_; }

 private:
  std::unique_ptr<RoutedOp> route_;
  std::unique_ptr<RoutedOp> dispatch_;
  std::unique_ptr<RoutedOp> combine_;
  Agreement agreement_;
  RoutedOp* op_ = nullptr;
  Flow* flow_ = nullptr;
  int finished_flows_ = 0;  // Of the op's own.
  std::optional<Error> refusal_;
};

}  // namespace shoal::detail
