#include "select/selector.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/float_mode.hpp"

namespace shoal::detail {
namespace {

// A network lets a short burst through at once, whatever its rate, so a split gains nothing there.
constexpr std::size_t least_bytes_to_split = 64 << 10;
// All that runs on a host shares the links between its sockets, which the cost of one call does not
// show. So a large call moves no more bytes over them than it must, and a small one among many
// ranks no more messages.
constexpr std::size_t least_bytes_of_a_large_call = 1 << 20;
constexpr std::size_t most_bytes_of_a_small_call = 128;

// Which algorithms may be chosen for one kind of call.
class Rules {
 public:
  Rules(Collective collective, const Topology& topology, const Domains& domains, std::size_t bytes,
        bool needs_order, const Preference& preference)
      : algorithms_(algorithms_for(collective)),
        topology_(topology),
        domains_(domains),
        bytes_(bytes),
        needs_order_(needs_order && reduces(collective)),
        preference_(preference) {
    const auto is_obeyed = [&](const Algorithm& each) {
      return is_forced(each) && !(preference.reproducible && reorders(each));
    };
    force_applies_ = any_that_runs(is_obeyed);
    // Rank order costs little in one host, so it is given up only for a family that cannot keep it.
    // Between hosts it costs bytes on the network.
    wants_order_ = preference.reproducible || !topology.spans_hosts();
    if (force_applies_) {
      wants_order_ &=
          any_that_runs([&](const Algorithm& each) { return is_obeyed(each) && !reorders(each); });
    }
    const std::optional<int> tier = domains.outermost_tier();
    if (!tier || domains.level(*tier) != Level::socket) return;
    spares_bytes_ = bytes >= least_bytes_of_a_large_call &&
                    any_that_runs([](const Algorithm& each) { return each.crosses_least; });
    // Where ranks share cores, the rounds of a tree cost far more than messages.
    spares_messages_ = bytes <= most_bytes_of_a_small_call && topology.ranks_per_core == 1 &&
                       topology.ranks > Domains::max_children &&
                       any_that_runs([](const Algorithm& each) { return each.is_one_tree; });
  }

  std::string_view why_it_cannot_run(const Algorithm& algorithm) const {
    if (algorithm.needs_hosts() && !topology_.spans_hosts()) return "needs several hosts";
    if (algorithm.needs_one_host()) {
      if (topology_.spans_hosts()) return "needs one host";
      if (domains_.last_tier() < 2 ||
          (algorithm.scope == Scope::one_host_of_levels && !domains_.outermost_tier())) {
        return "needs a host with levels";
      }
    }
    if (algorithm.build_second != nullptr && topology_.networks.size() < 2) {
      return "needs two networks";
    }
    return {};
  }

  std::string_view why_it_is_excluded(const Algorithm& algorithm) const {
    if (force_applies_ && !is_forced(algorithm)) return "another algorithm is forced";
    if (wants_order_ && reorders(algorithm)) return "does not reduce floats in rank order";
    return force_applies_ ? std::string_view() : why_only_if_forced(algorithm);
  }

 private:
  template <class Predicate>
  bool any_that_runs(Predicate holds) const {
    return std::ranges::any_of(algorithms_, [&](const Algorithm& each) {
      return each.serves(topology_.ranks) && why_it_cannot_run(each).empty() && holds(each);
    });
  }

  bool reorders(const Algorithm& algorithm) const {
    return needs_order_ && !algorithm.keeps_rank_order();
  }

  std::string_view why_only_if_forced(const Algorithm& algorithm) const {
    if (spares_bytes_ &&
        (!algorithm.crosses_least || algorithm.keeps_rank_order() != needs_order_)) {
      return "may move more bytes between sockets";
    }
    if (spares_messages_ && !algorithm.is_one_tree) return "may send more messages between sockets";
    if (!topology_.spans_hosts()) return {};
    const bool shared = topology_.hosts.back() < topology_.ranks - 1;
    if (algorithm.family == Family::hierarchical && !shared) return "no host has several ranks";
    // A chain from another root may enter a host twice, which the costs for root 0 do not show.
    if (algorithm.traits().is_chain && has_root(algorithm.collective) && shared) {
      return "may pass through a host twice";
    }
    if (algorithm.build_second != nullptr && bytes_ < least_bytes_to_split) {
      return "too small to split";
    }
    return {};
  }

  bool is_forced(const Algorithm& algorithm) const {
    if (preference_.forced) {
      return algorithm.family == preference_.forced &&
             (preference_.variant.empty() || algorithm.variant.empty() ||
              algorithm.variant == preference_.variant);
    }
    const auto& levels = preference_.levels.at(static_cast<int>(algorithm.collective));
    if (!topology_.spans_hosts()) return algorithm.family == levels.in_one_host;
    if (topology_.hosts.back() == topology_.ranks - 1) {
      return algorithm.family == levels.between_hosts;
    }
    return levels.between_hosts && algorithm.family == Family::hierarchical &&
           algorithm.variant == to_string(*levels.between_hosts);
  }

  std::span<const Algorithm> algorithms_;
  const Topology& topology_;
  const Domains& domains_;
  std::size_t bytes_;
  bool needs_order_;
  const Preference& preference_;
  bool force_applies_ = false;
  bool wants_order_ = false;
  bool spares_bytes_ = false;
  bool spares_messages_ = false;
};

}  // namespace

std::vector<Candidate> candidates_for(Collective collective, const Topology& topology,
                                      int size_class, bool needs_order,
                                      const Preference& preference, int width, Pricing pricing) {
  const std::size_t bytes = class_bytes(size_class);
  const Domains domains = topology.domains();
  const Rules rules(collective, topology, domains, bytes, needs_order, preference);
  std::vector<Candidate> candidates;
  for (const Algorithm& algorithm : algorithms_for(collective)) {
    if (!algorithm.serves(topology.ranks)) break;
    Candidate& candidate = candidates.emplace_back(
        Candidate{&algorithm, 0, 1, {}, rules.why_it_cannot_run(algorithm)});
    candidate.applies = candidate.excluded.empty();
    if (!candidate.applies) continue;
    candidate.excluded = rules.why_it_is_excluded(algorithm);
    if (pricing == Pricing::allowed && !candidate.excluded.empty()) continue;
    candidate = in_default_float_mode([&] {
      const Profile profile = profile_of(algorithm, topology, domains, width);
      const Cost cost = cost_of(collective, profile, topology, bytes);
      return Candidate{&algorithm, profile.rounds, profile.slices, cost, candidate.excluded};
    });
  }
  return candidates;
}

std::size_t best_of(const std::vector<Candidate>& candidates) {
  // Whole nanoseconds, so that no rounding breaks a tie differently on two ranks.
  const auto key = [](const Candidate& each) {
    return std::pair(!each.excluded.empty(), std::floor(each.cost.total() * 1e9));
  };
  const auto best =
      in_default_float_mode([&] { return std::ranges::min_element(candidates, {}, key); });
  return static_cast<std::size_t>(best - candidates.begin());
}

}  // namespace shoal::detail
