// Checks the marks on partial results. One may be wider than an element, so its reader must know.
#include <algorithm>

#include "schedule/verifier/checks.hpp"

namespace shoal::detail::verifier {
namespace {

void check_destination(const Proof& proof, StepId at) {
  const Step& step = proof.step(at);
  const StepOperand to = step.destinations.front();
  const bool unfinished = !step.completes && (step.sources.size() > 1 || step.sources[0].partial);
  if (unfinished && !to.partial) proof.reject(Defect::wrong_form, at, "narrows a partial result");
  if (to.partial && (step.completes || to.buffer != BufferKind::scratch)) {
    proof.reject(Defect::wrong_form, at, "writes a partial result where an element belongs");
  }
}

}  // namespace

void check_partials(const Proof& proof, const Partners& partners) {
  for (int rank = 0; rank < proof.size(); ++rank) {
    std::vector<bool> in_scratch(proof.slices());
    for (int index = 0; index < proof.step_count(rank); ++index) {
      const StepId at{rank, index};
      const Step& step = proof.step(at);
      const std::vector<int> slices = proof.slices_of(step);
      auto sender = partners[rank][index].begin();
      for (const StepOperand& from : step.sources) {
        const bool sent = from.is_peer() && proof.step(*sender++).sources.front().partial;
        const auto is_as_marked = [&](int slice) {
          return from.partial ==
                 (from.buffer == BufferKind::scratch ? in_scratch[slice_in(from, slice)] : sent);
        };
        if (std::ranges::all_of(slices, is_as_marked)) continue;
        proof.reject(Defect::wrong_form, at, "reads {} from the {} in the other form",
                     from.partial ? "elements" : "a partial result", name_of(from.buffer));
      }
      if (step.sends()) continue;
      check_destination(proof, at);
      const StepOperand to = step.destinations.front();
      if (to.buffer != BufferKind::scratch) continue;
      for (const int slice : slices) in_scratch[slice] = to.partial;
    }
  }
}

}  // namespace shoal::detail::verifier
