#include "select/selector.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace shoal::detail {

Selector::Selector(Collective collective, const Topology& topology)
    : collective_(collective), topology_(topology) {
  for (const Algorithm& algorithm : algorithms_for(collective)) {
    if (algorithm.serves(topology.ranks)) profiles_.push_back(profile_of(algorithm, topology));
  }
}

std::vector<Candidate> Selector::candidates(int size_class, bool floats,
                                            Preference preference) const {
  const auto algorithms = algorithms_for(collective_).first(profiles_.size());
  const bool order_matters = floats && reduces(collective_);
  const bool force_applies =
      std::any_of(algorithms.begin(), algorithms.end(), [&](const auto& each) {
        return each.family == preference.forced &&
               !(order_matters && preference.reproducible && !each.keeps_rank_order());
      });

  std::vector<Candidate> candidates;
  for (std::size_t index = 0; index < algorithms.size(); ++index) {
    const Algorithm& algorithm = algorithms[index];
    const Profile& profile = profiles_[index];
    std::string_view excluded;
    if (force_applies) {
      if (algorithm.family != preference.forced) excluded = "another algorithm is forced";
    } else if (order_matters && !algorithm.keeps_rank_order()) {
      excluded = "does not reduce floats in rank order";
    }
    candidates.push_back({&algorithm, profile.rounds, profile.slices,
                          cost_of(collective_, profile, topology_, class_bytes(size_class)),
                          excluded});
  }
  return candidates;
}

std::size_t best_of(const std::vector<Candidate>& candidates) {
  // Whole nanoseconds, so that no rounding breaks a tie differently on two ranks.
  const auto key = [](const Candidate& each) {
    return std::pair(!each.excluded.empty(), std::floor(each.cost.total() * 1e9));
  };
  const auto best = std::min_element(candidates.begin(), candidates.end(),
                                     [&](const auto& a, const auto& b) { return key(a) < key(b); });
  return static_cast<std::size_t>(best - candidates.begin());
}

}  // namespace shoal::detail
