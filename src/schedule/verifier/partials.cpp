// A partial result may be wider than an element, so whoever reads one must know that it is one.
#include <algorithm>

#include "schedule/verifier/checks.hpp"

namespace shoal::detail::verifier {
namespace {

void check_destination(const Job& job, Position at) {
  const Step& step = job.step(at);
  const End to = step.destinations.front();
  const bool unfinished = !step.completes && (step.sources.size() > 1 || step.sources[0].partial);
  if (unfinished && !to.partial) job.reject(Fault::wrong_form, at, "narrows a partial result");
  if (to.partial && (step.completes || to.place != Place::scratch)) {
    job.reject(Fault::wrong_form, at, "writes a partial result where an element belongs");
  }
}

}  // namespace

void check_partials(const Job& job, const Partners& partners) {
  for (int rank = 0; rank < job.size(); ++rank) {
    std::vector<bool> in_scratch(job.slices());
    for (int index = 0; index < job.step_count(rank); ++index) {
      const Position at{rank, index};
      const Step& step = job.step(at);
      const std::vector<int> slices = job.slices_of(step);
      auto sender = partners[rank][index].begin();
      for (const End& from : step.sources) {
        const bool sent = from.is_peer() && job.step(*sender++).sources.front().partial;
        const auto is_as_marked = [&](int slice) {
          return from.partial == (from.place == Place::scratch ? in_scratch[slice] : sent);
        };
        if (std::all_of(slices.begin(), slices.end(), is_as_marked)) continue;
        job.reject(Fault::wrong_form, at, "reads {} from the {} in the other form",
                   from.partial ? "elements" : "a partial result", name_of(from.place));
      }
      if (step.sends()) continue;
      check_destination(job, at);
      const End to = step.destinations.front();
      if (to.place != Place::scratch) continue;
      for (const int slice : slices) in_scratch[slice] = to.partial;
    }
  }
}

}  // namespace shoal::detail::verifier
