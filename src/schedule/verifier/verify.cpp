#include "schedule/verify.hpp"

#include "schedule/verifier/checks.hpp"

namespace shoal::detail {
namespace verifier {

std::vector<int> Proof::slices_of(const Step& step) const {
  std::vector<int> listed(step.slices.count);
  for (int i = 0; i < step.slices.count; ++i) listed[i] = step.slices.at(i, slices());
  return listed;
}

bool Proof::has(int rank, BufferKind buffer, int slice) const {
  if (buffer != BufferKind::input && buffer != BufferKind::output) return true;
  if (gathers() && slice != 0) return false;
  const CollectiveTraits& traits = traits_of(expected.collective);
  const BufferTraits own = buffer == BufferKind::input ? traits.input : traits.output;
  if (own.use == BufferTraits::Use::on_root && rank != expected.root) return false;
  return own.has_all_parts || !traits.has_parts() || slice == rank;
}

std::string Proof::describe(StepId at) const {
  return fmt::format("step {} of rank {} (round {})", at.step, at.rank, step(at).round);
}

const char* name_of(BufferKind buffer) {
  constexpr const char* names[] = {"input", "output", "scratch", "peer"};
  return names[static_cast<int>(buffer)];
}

}  // namespace verifier

std::optional<Violation> verify(const ExpectedResult& expected,
                                std::span<const Schedule> schedules) {
  using namespace verifier;
  const Proof proof{expected, schedules};
  try {
    check_form(proof);
    const Partners partners = match_messages(proof);
    const std::vector<StepInPass> order = find_order(proof);
    if (expected.collective == Collective::barrier) {
      check_barrier(proof, partners, order);
    } else {
      check_values(proof, partners, order);
      if (expected.marks_partials) check_partials(proof, partners);
      check_in_place(proof);
      check_zero_copy_sends(proof, partners, order, /*in_place=*/false);
      check_zero_copy_sends(proof, partners, order, /*in_place=*/true);
    }
  } catch (const Violation& violation) {
    return violation;
  }
  return std::nullopt;
}

}  // namespace shoal::detail
