// The stages of the proof. Each relies on those declared before it, and throws a `Violation`.
#pragma once

#include <fmt/core.h>

#include <span>
#include <string>
#include <vector>

#include "schedule/verify.hpp"

namespace shoal::detail::verifier {

// One step of one rank.
struct StepId {
  int rank;
  int step;
};

// What is to be proved, and the queries that the stages share.
struct Proof {
  int size() const { return static_cast<int>(schedules.size()); }
  int slices() const { return schedules.front().slices; }
  bool gathers() const { return schedules.front().gathers; }
  int step_count(int rank) const { return static_cast<int>(schedules[rank].steps.size()); }
  const Step& step(StepId at) const { return schedules[at.rank].steps[at.step]; }
  std::vector<int> slices_of(const Step& step) const;
  // Whether the rank's buffer has the slice. In place, an input and an output that both have a
  // slice share its memory.
  bool has(int rank, BufferKind buffer, int slice) const;
  std::string describe(StepId at) const;

  template <class... Args>
  [[noreturn]] void reject(Defect defect, StepId at, fmt::format_string<const Args&...> format,
                           const Args&... args) const {
    throw Violation{defect,
                    describe(at) + " " + fmt::vformat(format, fmt::make_format_args(args...))};
  }

  const ExpectedResult& expected;
  std::span<const Schedule> schedules;
};

const char* name_of(BufferKind buffer);

// The slice of `operand` that a step uses for its own `slice`.
inline int slice_in(StepOperand operand, int slice) {
  return operand.slice < 0 ? slice : operand.slice;
}

// In place, such a step writes nothing.
inline bool copies_input_to_output(const Step& step) {
  return step.sources.size() == 1 && step.sources.front().buffer == BufferKind::input &&
         step.destinations.front().buffer == BufferKind::output;
}

void check_form(const Proof& proof);

// By rank and step, the steps at the other ends of its messages, in the order of its peers.
using Partners = std::vector<std::vector<std::vector<StepId>>>;
Partners match_messages(const Proof& proof);

// One execution of a step.
struct StepInPass {
  StepId at;
  int pass;
};

// An order in which the steps of consecutive passes can be taken.
std::vector<StepInPass> find_order(const Proof& proof);

void check_barrier(const Proof& proof, const Partners& partners, std::span<const StepInPass> order);
void check_values(const Proof& proof, const Partners& partners, std::span<const StepInPass> order);
void check_partials(const Proof& proof, const Partners& partners);
void check_in_place(const Proof& proof);
void check_zero_copy_sends(const Proof& proof, const Partners& partners,
                           std::span<const StepInPass> order, bool in_place);

}  // namespace shoal::detail::verifier
