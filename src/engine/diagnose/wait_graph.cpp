#include "engine/diagnose/wait_graph.hpp"

#include <algorithm>
#include <set>

#include "shoal/call.hpp"

namespace shoal::detail {
namespace {

// A healthy job is full of shorter stalls.
constexpr std::uint64_t min_stall_us = 20'000;
// Ranks are not all read at one moment, so short stalls can seem to form a cycle.
constexpr std::uint64_t min_deadlock_us = 200'000;

using WaitGraph = std::map<int, std::set<int>>;

// A collective with no root needs every member, whichever neighbour the algorithm waits for first.
std::vector<int> members_yet_to_arrive(const JobReport& job, const GroupReport& group,
                                       const MemberReport::Progress& own) {
  std::vector<int> absent;
  std::vector<int> unknown;
  const bool needs_all =
      own.current != CallLog::unknown_call && !has_root(own.current.collective());
  for (int rank = 0; rank < group.size(); ++rank) {
    if (!needs_all && rank != own.waits_for) continue;
    const MemberReport* member = group.members[rank];
    if (member != nullptr && member->progress.started >= own.started) continue;
    const bool has_reported = job.ranks[group.job_rank(rank)].pid != 0;
    (has_reported ? absent : unknown).push_back(group.job_rank(rank));
  }
  return absent.empty() ? unknown : absent;
}

// What remains once ranks that wait for none of the rest, or that none waits for, are removed.
std::vector<int> ranks_in_cycles(WaitGraph graph) {
  for (std::size_t removed = 1; removed != 0;) {
    std::set<int> targets;
    for (auto& [rank, peers] : graph) {
      std::erase_if(peers, [&](int peer) { return !graph.contains(peer); });
      targets.insert(peers.begin(), peers.end());
    }
    removed = std::erase_if(graph, [&](const auto& node) {
      return node.second.empty() || !targets.contains(node.first);
    });
  }
  std::vector<int> ranks;
  for (const auto& [rank, peers] : graph) ranks.push_back(rank);
  return ranks;
}

struct WaitGraphs {
  void add(const JobReport& job, const GroupReport& group, int rank) {
    const MemberReport::Progress& progress = group.members[rank]->progress;
    const MemberWaits waits = waits_of(job, group, rank);
    const int from = group.job_rank(rank);
    const auto link = [&](WaitGraph& graph, const std::vector<int>& peers) {
      if (!peers.empty()) graph[from].insert(peers.begin(), peers.end());
    };
    link(all, waits.collective);
    link(all, waits.transfer);
    const bool has_lasted =
        progress.stall_us >= min_deadlock_us && job.ranks[from].state == RankState::running;
    if (has_lasted && progress.open_transfer_peer != any_source) link(blocked, waits.transfer);
    if (progress.has_blocked_thread != 0 || !waits.transfer.empty()) blocked_ranks.insert(from);
    if (waits.have_arrived) return;
    if (has_lasted && progress.has_blocked_thread != 0) link(blocked, waits.collective);
    link(for_arrivals, waits.collective);
    link(for_arrivals, waits.transfer);
  }

  WaitGraph all;
  WaitGraph for_arrivals;  // Only the waits for a rank to make a call,
  WaitGraph blocked;       // and only those of them in which a thread has long been blocked.
  std::set<int> blocked_ranks;
};

}  // namespace

MemberWaits waits_of(const JobReport& job, const GroupReport& group, int rank) {
  const MemberReport& member = *group.members[rank];
  const MemberReport::Progress& own = member.progress;
  MemberWaits waits;
  if (!member.is_working() || !job.ranks[group.job_rank(rank)].is_present()) return waits;
  if (member.in_collective()) {
    waits.collective = members_yet_to_arrive(job, group, own);
    if (waits.collective.empty() && own.waits_for >= 0) {
      const MemberReport* peer = group.members[own.waits_for];
      waits.have_arrived = true;
      if (peer == nullptr || peer->progress.finished < own.started)
        waits.collective = {group.job_rank(own.waits_for)};
    }
  }
  for (int peer = 0; own.awaits_transfer != 0 && peer < group.size(); ++peer) {
    if (own.open_transfer_peer == any_source ? peer != rank : peer == own.open_transfer_peer)
      waits.transfer.push_back(group.job_rank(peer));
  }
  for (std::vector<int>* peers : {&waits.collective, &waits.transfer}) {
    std::erase_if(*peers, [&](int peer) {
      return own.stall_us < min_stall_us && job.ranks[peer].state == RankState::running;
    });
    std::ranges::sort(*peers);
  }
  return waits;
}

WaitSummary summarize_waits(const JobReport& job) {
  WaitGraphs graphs;
  for (const auto& [id, group] : job.groups) {
    for (int rank = 0; rank < group.size(); ++rank) {
      if (group.members[rank] != nullptr) graphs.add(job, group, rank);
    }
  }
  const std::vector<int> deadlock = ranks_in_cycles(graphs.blocked);
  std::set<int> awaited(deadlock.begin(), deadlock.end());
  for (const auto& [rank, peers] : graphs.all) {
    for (const int peer : peers) {
      if (!graphs.all.contains(peer) || job.ranks[peer].state != RankState::running)
        awaited.insert(peer);
    }
  }
  // A rank that has only started an asynchronous call is free to make the one that ends a cycle.
  for (const int rank : ranks_in_cycles(graphs.for_arrivals)) {
    if (!graphs.blocked_ranks.contains(rank)) awaited.insert(rank);
  }
  return {{awaited.begin(), awaited.end()}, deadlock};
}

}  // namespace shoal::detail
