#include "algorithms/tree.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "algorithms/algorithms.hpp"

namespace shoal::detail {

Tree::Tree(RankInfo info, std::vector<int> owners)
    : info_(info), domains_(*info.domains), roles_(domains_.last_tier()) {
  const int rank = info.rank;
  std::vector<int> leaders = std::move(owners);
  for (int tier = 0; tier < std::ssize(roles_); ++tier) {
    const auto counterpart = [&](int leader, std::span<const int> child) {
      return child[domains_.index(tier + 1, leader) % child.size()];
    };
    Role& role = roles_[tier];
    const std::span<const int> own_child = domains_.around(tier + 1, rank);
    for (int slice = 0; slice < std::ssize(leaders); ++slice) {
      const int leader = std::exchange(leaders[slice], counterpart(leaders[slice], own_child));
      if (leaders[slice] != rank) continue;
      (leader == rank ? role.led : role.led_for[leader]).push_back(slice);
    }
    if (role.led.empty()) continue;
    role.children = domains_.children(tier, rank);
    for (const auto child : role.children) role.child_leaders.push_back(counterpart(rank, child));
  }
}

template <class Visit>
void Tree::for_each_leader(const Role& role, Visit visit) const {
  const auto next = role.led_for.upper_bound(info_.rank);
  for (auto each = next; each != role.led_for.end(); ++each) visit(each->first, each->second);
  for (auto each = role.led_for.begin(); each != next; ++each) visit(each->first, each->second);
}

void Tree::spread(ScheduleBuilder& steps, StepOperand own) const {
  StepOperand held = own;
  for (const Role& role : roles_) {
    steps.next_round();
    std::vector<StepOperand> peers;
    for (const int leader : role.child_leaders) {
      if (leader != info_.rank) peers.push_back(peer(leader));
    }
    if (!peers.empty()) steps.multicast(Slices::compact(role.led), held, std::move(peers));
    for_each_leader(role, [&](int leader, const std::vector<int>& slices) {
      steps.copy(Slices::compact(slices), peer(leader), output);
      held = output;
    });
  }
}

StepOperand Tree::reduce(ScheduleBuilder& steps) const {
  StepOperand held = input;
  for (int tier = domains_.last_tier() - 1; tier >= 0; --tier) {
    const Role& role = roles_[tier];
    steps.next_round();
    for_each_leader(role, [&](int leader, const std::vector<int>& slices) {
      steps.copy(Slices::compact(slices), held, peer(leader));
    });
    std::vector<StepOperand> sources;
    for (std::size_t child = 0; child < role.children.size(); ++child) {
      const int leader = role.child_leaders[child];
      sources.push_back(leader == info_.rank ? held
                                             : peer(leader, role.children[child].size() > 1));
    }
    const auto contributors = std::ssize(domains_.around(tier, info_.rank));
    const bool completes = contributors == info_.size;
    if (contributors > 1) held = completes ? output : accumulator;
    if (sources.size() < 2) continue;
    steps.reduce(Slices::compact(role.led), std::move(sources), held, completes);
  }
  return held;
}

// A rank's input lies in the slice that is its place in the host, so a domain's are consecutive.
void Tree::gather_and_reduce(ScheduleBuilder& steps) const {
  const auto slices_of = [&](std::span<const int> ranks) {
    return Slices{domains_.index(0, ranks.front()), static_cast<int>(ranks.size())};
  };
  for (int tier = domains_.last_tier() - 1; tier >= 0; --tier) {
    const Role& role = roles_[tier];
    steps.next_round();
    for (const auto& [leader, whole] : role.led_for) {
      const std::span<const int> gathered = domains_.around(tier + 1, info_.rank);
      if (gathered.size() == 1) {
        steps.copy({0}, input, peer(leader));
      } else {
        steps.copy({domains_.index(0, info_.rank)}, slice_of(input, 0), scratch);
        steps.copy(slices_of(gathered), scratch, peer(leader));
      }
    }
    for (std::size_t child = 0; child < role.children.size(); ++child) {
      const int leader = role.child_leaders[child];
      if (leader != info_.rank) steps.copy(slices_of(role.children[child]), peer(leader), scratch);
    }
  }
  if (roles_.front().led.empty()) return;
  std::vector<StepOperand> sources(info_.size, input);
  for (int rank = 0; rank < info_.size; ++rank) {
    if (rank != info_.rank) sources[rank] = slice_of(scratch, domains_.index(0, rank));
  }
  steps.reduce({0}, std::move(sources), output, /*completes=*/true);
}

void Tree::skip(ScheduleBuilder& steps) const {
  for (std::size_t tier = 0; tier < roles_.size(); ++tier) steps.next_round();
}

namespace {

// Each rank owns the slice of its own number.
Tree tree_of_all(RankInfo info) {
  std::vector<int> owners(info.size);
  std::iota(owners.begin(), owners.end(), 0);
  return {info, std::move(owners)};
}

}  // namespace

// One slice goes up the tree and down again: two messages for each rank, and two for each domain.
Schedule tree_all_reduce(RankInfo info) {
  ScheduleBuilder steps(1);
  const Tree tree(info, {0});
  tree.reduce(steps);
  tree.spread(steps, output);
  return steps.finish();
}

// The same messages, but those on the way up carry all the inputs below them.
Schedule gather_all_reduce(RankInfo info) {
  ScheduleBuilder steps(info.size, /*gathers=*/true);
  const Tree tree(info, {0});
  tree.gather_and_reduce(steps);
  tree.spread(steps, output);
  return steps.finish();
}

Schedule tree_all_reduce_two_shot(RankInfo info) {
  ScheduleBuilder steps(info.size);
  const Tree tree = tree_of_all(info);
  tree.reduce(steps);
  tree.spread(steps, output);
  return steps.finish();
}

// Each rank reduces one slice in rank order, straight from all the others.
Schedule direct_all_reduce(RankInfo info) {
  ScheduleBuilder steps(info.size);
  add_mesh_reduce_scatter(steps, info, output);
  tree_of_all(info).spread(steps, output);
  return steps.finish();
}

Schedule tree_reduce(RankInfo info) {
  ScheduleBuilder steps(1);
  Tree(info, {info.root}).reduce(steps);
  return steps.finish();
}

Schedule gather_reduce(RankInfo info) {
  ScheduleBuilder steps(info.size, /*gathers=*/true);
  Tree(info, {info.root}).gather_and_reduce(steps);
  return steps.finish();
}

Schedule tree_broadcast(RankInfo info) {
  ScheduleBuilder steps(1);
  Tree(info, {info.root}).spread(steps, input);
  if (info.is_root()) steps.copy({0}, input, output);
  return steps.finish();
}

Schedule tree_all_gather(RankInfo info) {
  ScheduleBuilder steps(info.size);
  steps.copy({info.rank}, input, output);
  tree_of_all(info).spread(steps, input);
  return steps.finish();
}

Schedule tree_reduce_scatter(RankInfo info) {
  ScheduleBuilder steps(info.size);
  tree_of_all(info).reduce(steps);
  return steps.finish();
}

}  // namespace shoal::detail
