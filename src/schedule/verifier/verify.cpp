#include "schedule/verify.hpp"

#include "base/collective.hpp"
#include "schedule/verifier/checks.hpp"

namespace shoal::detail {
namespace verifier {

std::vector<int> Job::slices_of(const Step& step) const {
  std::vector<int> listed(step.slices.count);
  for (int i = 0; i < step.slices.count; ++i) listed[i] = step.slices.at(i, slices());
  return listed;
}

bool Job::has(int rank, Place place, int slice) const {
  if (place != Place::input && place != Place::output) return true;
  const bool is_input = place == Place::input;
  const bool root = rank == claim.root;
  const bool own = slice == rank;
  switch (claim.collective) {
    case Collective::reduce: return is_input || root;
    case Collective::broadcast: return !is_input || root;
    case Collective::gather: return is_input ? own : root;
    case Collective::scatter: return is_input ? root : own;
    case Collective::all_gather:
    case Collective::all_gather_v: return !is_input || own;
    case Collective::reduce_scatter:
    case Collective::reduce_scatter_v: return is_input || own;
    default: return true;
  }
}

bool Job::is_exchange() const {
  return claim.collective == Collective::all_to_all || claim.collective == Collective::all_to_all_v;
}

std::string Job::describe(Position at) const {
  return fmt::format("step {} of rank {} (round {})", at.step, at.rank, step(at).round);
}

const char* name_of(Place place) {
  constexpr const char* names[] = {"input", "output", "scratch", "peer"};
  return names[static_cast<int>(place)];
}

}  // namespace verifier

std::optional<Violation> verify(const Claim& claim, std::span<const Schedule> schedules) {
  using namespace verifier;
  const Job job{claim, schedules};
  try {
    check_form(job);
    const Partners partners = match_messages(job);
    const std::vector<Event> order = find_order(job);
    if (claim.collective == Collective::barrier) {
      check_barrier(job, partners, order);
    } else {
      check_values(job, partners, order);
      if (claim.marks_partials) check_partials(job, partners);
      check_in_place(job);
      check_loans(job, partners, order);
    }
  } catch (const Rejection& rejection) {
    return Violation{rejection.fault, rejection.what()};
  }
  return std::nullopt;
}

}  // namespace shoal::detail
