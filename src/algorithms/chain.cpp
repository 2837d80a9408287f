// Chain: a reduction in rank order that moves the least data between a host's outermost domains.
//
// The ranks are cut into runs, each of which is reduced in one domain. That domain starts from the
// partial result of the runs before, so the bits are those of one reduction over all ranks. A rank
// outside its run's domain sends its input across unreduced. With two sockets of consecutive ranks,
// one partial result crosses. With ranks that alternate, half of the inputs do.
#include <algorithm>
#include <utility>

#include "algorithms/algorithms.hpp"
#include "algorithms/tree.hpp"
#include "base/partials.hpp"

namespace shoal::detail {
namespace {

// The ranks from `first` up to `end`, and the domain that reduces them.
struct Run {
  int first;
  int end;
  int domain;
};

// Amounts count in slices, of which a rank's input has one for each rank.
struct Route {
  std::vector<Run> runs;
  long crossing;
};

// `delivered_in(domain)` is how much of the result need not cross if the last run is reduced there.
// It is worth changing domains only just before a rank of the new one, so one scan finds the best.
template <class Delivered>
Route best_route(RankInfo info, int tier, Delivered delivered_in) {
  struct Start {
    int first;
    int domain;
    int previous;  // In `starts`.
  };
  // The best runs so far that end in some domain: the inputs that they keep from crossing, less the
  // partial results that they send across.
  struct Best {
    int saved = 0;
    int last_start = 0;
  };
  const Domains& domains = *info.domains;
  const int partial =
      partials_are_exact(info.partial_width) ? std::max(info.partial_width, 1) : info.size;
  std::vector<Start> starts;
  std::vector<Best> ending_in;
  for (int domain = 0; domain < domains.count(tier); ++domain) {
    starts.push_back({0, domain, -1});
    ending_in.push_back({0, domain});
  }
  Best overall;
  for (int rank = 0; rank < info.size; ++rank) {
    const int domain = domains.domain_of(tier, rank);
    Best& best = ending_in[domain];
    if (overall.saved - partial > best.saved) {
      best = {overall.saved - partial, static_cast<int>(starts.size())};
      starts.push_back({rank, domain, overall.last_start});
    }
    if (++best.saved > overall.saved) overall = best;
  }

  const auto crossing = [&](const Best& best) {
    const long size = info.size;
    return (size - best.saved + 1) * size - delivered_in(starts[best.last_start].domain);
  };
  const Best& best = *std::ranges::min_element(ending_in, {}, crossing);
  Route route{{}, crossing(best)};
  for (int at = best.last_start, end = info.size; at >= 0; at = starts[at].previous) {
    route.runs.push_back(
        {starts[at].first, std::exchange(end, starts[at].first), starts[at].domain});
  }
  std::ranges::reverse(route.runs);
  return route;
}

// The slices are shared out among rails, and on each rail one rank of a run's domain reduces it.
class Chain {
 public:
  Chain(RankInfo info, int tier, std::vector<Run> runs, int slices)
      : info_(info), domains_(*info.domains), tier_(tier), runs_(std::move(runs)), steps_(slices) {
    int rails = slices;
    for (const Run& run : runs_) rails = std::min(rails, size_of(run));
    shares_.resize(rails);
    for (int slice = 0; slice < slices; ++slice) shares_[rail_of(slice)].push_back(slice);
  }

  Schedule all_reduce(int slices) {
    reduce_runs(output);
    std::vector<int> owners(slices);
    for (int slice = 0; slice < slices; ++slice) owners[slice] = last_reducer(rail_of(slice));
    Tree(info_, std::move(owners)).spread(steps_, output);
    return steps_.finish();
  }

  Schedule reduce() {
    reduce_runs(info_.is_root() ? output : scratch);
    steps_.next_round();
    for (int rail = 0; rail < rails(); ++rail) {
      const int reducer = last_reducer(rail);
      if (reducer == info_.root) continue;
      if (reducer == info_.rank) steps_.copy(share_of(rail), scratch, peer(info_.root));
      if (info_.is_root()) steps_.copy(share_of(rail), peer(reducer), output);
    }
    return steps_.finish();
  }

  Schedule reduce_scatter() {
    reduce_runs(scratch);
    steps_.next_round();
    if (const int rail = own_rail(runs_.back()); rail >= 0) {
      for (const int rank : shares_[rail]) {
        if (rank != info_.rank) steps_.copy({rank}, scratch, peer(rank));
      }
    }
    const int reducer = last_reducer(rail_of(info_.rank));
    steps_.copy({info_.rank}, reducer == info_.rank ? scratch : peer(reducer), output);
    return steps_.finish();
  }

 private:
  int rails() const { return static_cast<int>(shares_.size()); }
  int size_of(const Run& run) const {
    return static_cast<int>(domains_.ranks(tier_, run.domain).size());
  }
  // In domains of one size, each rank of the last run's domain then reduces its own slice.
  int rail_of(int slice) const { return domains_.index(tier_, slice) % rails(); }
  Slices share_of(int rail) const { return Slices::compact(shares_[rail]); }
  int reducer(const Run& run, int rail) const {
    return domains_.ranks(tier_, run.domain)[std::size_t{1} * rail * size_of(run) / rails()];
  }
  int last_reducer(int rail) const { return reducer(runs_.back(), rail); }
  // The rail on which this rank reduces the run, or -1.
  int own_rail(const Run& run) const {
    for (int rail = 0; domains_.domain_of(tier_, info_.rank) == run.domain && rail < rails();
         ++rail) {
      if (reducer(run, rail) == info_.rank) return rail;
    }
    return -1;
  }

  void reduce_runs(StepOperand result) {
    for (std::size_t index = 0; index < runs_.size(); ++index) {
      const Run& run = runs_[index];
      const bool is_last = index + 1 == runs_.size();
      const int rail = own_rail(run);
      steps_.next_round();
      std::vector<StepOperand> sources;
      if (index > 0) sources = hand_on(runs_[index - 1], run, rail);
      if (info_.rank >= run.first && info_.rank < run.end) send_input(run);
      if (rail < 0) continue;
      for (int rank = run.first; rank < run.end; ++rank) {
        sources.push_back(rank == info_.rank ? input : peer(rank));
      }
      steps_.reduce(share_of(rail), std::move(sources), is_last ? result : accumulator, is_last);
    }
  }

  // Returns where this rank finds the partial result, if it reduces `run` on `rail`.
  std::vector<StepOperand> hand_on(const Run& before, const Run& run, int rail) {
    if (const int held = own_rail(before); held >= 0) {
      steps_.copy(share_of(held), accumulator, peer(reducer(run, held)));
    }
    const StepOperand partial = peer(reducer(before, std::max(rail, 0)), /*partial=*/true);
    // A step takes one message from a peer, so one whose input is in this run needs two rounds.
    const auto is_in_run = [&](int rank) { return rank >= run.first && rank < run.end; };
    if (std::ranges::none_of(domains_.ranks(tier_, before.domain), is_in_run)) return {partial};
    if (rail >= 0) steps_.copy(share_of(rail), partial, accumulator);
    steps_.next_round();
    return {accumulator};
  }

  // Each rank starts at another rail, so that none is everybody's first.
  void send_input(const Run& run) {
    for (int turn = 1; turn <= rails(); ++turn) {
      const int rail = (rail_of(info_.rank) + turn) % rails();
      const int to = reducer(run, rail);
      if (to != info_.rank) steps_.copy(share_of(rail), input, peer(to));
    }
  }

  RankInfo info_;
  const Domains& domains_;
  int tier_;
  std::vector<Run> runs_;
  std::vector<std::vector<int>> shares_;  // The slices of each rail.
  ScheduleBuilder steps_;
};

int outermost_tier(RankInfo info) { return info.domains->outermost_tier().value_or(0); }

// Whether about as little crosses if each rank reduces its own slice, which leaves no domain idle.
bool direct_is_as_good(RankInfo info, const Route& route) {
  const int tier = outermost_tier(info);
  long crossing = 0;
  for (int rank = 0; rank < info.size; ++rank) {
    crossing += info.size - std::ssize(info.domains->around(tier, rank));
  }
  return 100 * crossing <= 105 * route.crossing;
}

// Wherever an all-reduce ends, its result then enters each other domain once. So that is left out.
Route all_reduce_route(RankInfo info) {
  return best_route(info, outermost_tier(info), [&](int) { return info.size; });
}

}  // namespace

Schedule chain_all_reduce(RankInfo info) {
  Route route = all_reduce_route(info);
  if (direct_is_as_good(info, route)) return direct_all_reduce(info);
  return Chain(info, outermost_tier(info), std::move(route.runs), info.size).all_reduce(info.size);
}

// With one slice, and so with messages that grow with the ranks and not with the pairs.
Schedule chain_all_reduce_star(RankInfo info) {
  return Chain(info, outermost_tier(info), all_reduce_route(info).runs, 1).all_reduce(1);
}

Schedule chain_reduce(RankInfo info) {
  const int tier = outermost_tier(info);
  const int home = info.domains->domain_of(tier, info.root);
  Route route = best_route(info, tier, [&](int domain) { return domain == home ? info.size : 0; });
  return Chain(info, tier, std::move(route.runs), info.size).reduce();
}

Schedule chain_reduce_scatter(RankInfo info) {
  const int tier = outermost_tier(info);
  Route route = best_route(
      info, tier, [&](int domain) { return std::ssize(info.domains->ranks(tier, domain)); });
  if (direct_is_as_good(info, route)) return mesh_reduce_scatter(info);
  return Chain(info, tier, std::move(route.runs), info.size).reduce_scatter();
}

}  // namespace shoal::detail
