#include "engine/plan/plan.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <span>
#include <utility>

namespace shoal::detail {
namespace {

// A multicast through shared memory takes one copy for all readers, but the network takes one each.
Schedule split_remote_sends(const Schedule& schedule, RankInfo info) {
  if (info.hosts.empty()) return schedule;
  Schedule split{schedule.slices, schedule.rounds, {}};
  for (const Step& step : schedule.steps) {
    Step local{step.round, step.slices, step.sources, {}, step.completes};
    for (const StepOperand& operand : step.destinations) {
      if (operand.is_peer() && info.hosts[operand.peer] != info.hosts[info.rank]) {
        split.steps.push_back({step.round, step.slices, step.sources, {operand}});
      } else {
        local.destinations.push_back(operand);
      }
    }
    if (!local.destinations.empty()) split.steps.push_back(std::move(local));
  }
  return split;
}

LoweredStep lower(const Step& step, bool has_partials) {
  LoweredStep lowered{};
  lowered.sends = step.sends();
  lowered.reduces = step.sources.size() > 1 || step.completes;
  lowered.completes = step.completes;
  lowered.buffer = (step.sends() ? step.sources : step.destinations).front().buffer;
  lowered.source_count = static_cast<int>(step.sources.size());
  lowered.round = step.round;
  lowered.slices = step.slices;
  int position = 0;
  for (const StepOperand& operand : step.peer_side()) {
    if (operand.is_peer()) {
      lowered.peers.push_back(operand.peer);
      lowered.peer_positions.push_back(position++);
    } else {
      lowered.locals.push_back({operand.buffer, position++, operand.slice});
    }
  }
  if (!has_partials) return lowered;
  if (step.sends()) {
    lowered.sends_partial = step.sources.front().partial;
  } else if (step.destinations.front().partial ||
             std::ranges::any_of(step.sources, &StepOperand::partial)) {
    for (const StepOperand& from : step.sources) lowered.partial_sources.push_back(from.partial);
  }
  return lowered;
}

void mark_sendrecvs(std::vector<LoweredStep>& steps) {
  std::set<std::pair<int, int>> later_receives;  // By round and peer.
  for (std::size_t index = steps.size(); index-- > 0;) {
    LoweredStep& step = steps[index];
    if (!step.sends) {
      for (const int peer : step.peers) later_receives.emplace(step.round, peer);
    } else if (step.peers.size() == 1) {
      step.is_sendrecv = later_receives.contains({step.round, step.peers.front()});
    }
  }
}

bool may_pair(const LoweredStep& write, const LoweredStep& send) {
  return !write.sends && send.is_sendrecv && write.peers == send.peers && write.slices.count == 1 &&
         send.slices.count == 1 && write.partial_sources.empty() && !send.sends_partial;
}

// Sets the flags that depend on which later steps read or write each slice of the output.
void trace_output(Plan& plan, const Schedule& schedule) {
  std::vector<int> later_reads(plan.slices);
  for (int index = static_cast<int>(plan.steps.size()); index-- > 0;) {
    LoweredStep& step = plan.steps[index];
    const bool writes_output = !step.sends && step.buffer == BufferKind::output;
    const bool reads_output = std::ranges::count(schedule.steps[index].sources, BufferKind::output,
                                                 &StepOperand::buffer) != 0;
    if (writes_output && step.reduces && index + 1 < std::ssize(plan.steps)) {
      LoweredStep& next = plan.steps[index + 1];
      const int slice = step.slices.first;
      next.forwards_result = may_pair(step, next) && next.buffer == BufferKind::output &&
                             next.slices.first == slice && later_reads[slice] == 1 &&
                             plan.last_writes[slice] < 0;
      if (next.forwards_result) step.paired_send = index + 1;
    }
    step.is_final = writes_output;
    for (int i = 0; i < step.slices.count; ++i) {
      const int slice = step.slices.at(i, plan.slices);
      if (later_reads[slice] != 0) step.is_final = false;
      if (reads_output) ++later_reads[slice];
      if (writes_output && plan.last_writes[slice] < 0) plan.last_writes[slice] = index;
    }
  }
}

// Pairs a pass's last step with each peer with the next pass's first.
void pair_across_passes(std::vector<LoweredStep>& steps) {
  std::map<int, std::pair<int, int>> first_and_last;  // By peer.
  for (int index = 0; index < std::ssize(steps); ++index) {
    for (const int peer : steps[index].peers) {
      first_and_last.try_emplace(peer, index, index).first->second.second = index;
    }
  }
  for (const auto& [peer, indices] : first_and_last) {
    const auto [first, last] = indices;
    if (may_pair(steps[last], steps[first]) && steps[first].buffer == BufferKind::input) {
      steps[last].paired_send = first;
    }
  }
}

// Tells whether steps use the memory that one write fills.
class Destination {
 public:
  Destination(const Plan& plan, const LoweredStep& write, bool in_place)
      : slices_(plan.slices), in_place_(in_place), buffer_(write.buffer), is_written_(slices_) {
    for (int i = 0; i < write.slices.count; ++i) is_written_[write.slices.at(i, slices_)] = true;
  }

  bool is_used_by(const LoweredStep& step) const {
    for (int i = 0; i < step.slices.count; ++i) {
      const int slice = step.slices.at(i, slices_);
      if (contains(step.buffer, slice)) return true;
      for (const LoweredStep::LocalSource& local : step.locals) {
        if (contains(local.buffer, local.slice >= 0 ? local.slice : slice)) return true;
      }
    }
    return false;
  }

 private:
  bool contains(BufferKind buffer, int slice) const {
    return (in_place_ && buffer == BufferKind::input ? BufferKind::output : buffer) == buffer_ &&
           is_written_[slice];
  }

  int slices_;
  bool in_place_;
  BufferKind buffer_;
  std::vector<bool> is_written_;
};

// A message may land as soon as it is posted. A zero-copy send of the same memory is known to have
// been read only through the receives that follow it, so the post must not pass those.
int earliest_post(const Plan& plan, int write, bool in_place) {
  const int peer = plan.steps[write].peers.front();
  const Destination destination(plan, plan.steps[write], in_place);
  const auto earlier = std::span(plan.steps).first(write);
  const bool was_sent = std::ranges::any_of(earlier, [&](const LoweredStep& step) {
    return step.zero_copy[in_place ? 1 : 0] && destination.is_used_by(step);
  });
  int before = write;
  for (; before > 0; --before) {
    const LoweredStep& step = earlier[before - 1];
    const bool receives = !step.sends && !step.peers.empty();
    if (receives && (was_sent || std::ranges::count(step.peers, peer) != 0)) break;
    if (destination.is_used_by(step)) break;
  }
  return before;
}

void place_posts(Plan& plan, RankInfo info) {
  for (int index = 0; index < std::ssize(plan.steps); ++index) {
    const LoweredStep& step = plan.steps[index];
    if (step.sends || step.reduces || step.peers.empty() || !step.partial_sources.empty() ||
        info.hosts[step.peers.front()] == info.hosts[info.rank]) {
      continue;
    }
    for (const bool in_place : {false, true})
      plan.posts.at(in_place ? 1 : 0).push_back({earliest_post(plan, index, in_place), index});
  }
  for (auto& posts : plan.posts) std::ranges::stable_sort(posts, {}, &PostedReceive::before);
}

}  // namespace

Plan::Plan(const Schedule& schedule, RankInfo info, int algorithm, std::size_t chunk,
           int partial_width)
    : algorithm(algorithm),
      slices(schedule.slices),
      width(std::max(partial_width, 1)),
      chunk(chunk / width),
      is_plain(info.hosts.empty() && !schedule.gathers),
      spans_hosts(!info.hosts.empty()),
      gathers(schedule.gathers),
      last_writes(slices, -1) {
  const Schedule split = split_remote_sends(schedule, info);
  const std::array zero_copy{zero_copy_steps(split, false), zero_copy_steps(split, true)};
  for (std::size_t index = 0; index < split.steps.size(); ++index) {
    LoweredStep& step = steps.emplace_back(lower(split.steps[index], partial_width != 0));
    step.remote = spans_hosts && step.sends && info.hosts[step.peers[0]] != info.hosts[info.rank];
    step.zero_copy = {zero_copy[0][index], zero_copy[1][index]};
    is_plain &= step.slices.count == 1 && !step.sends_partial && step.partial_sources.empty();
    uses_scratch |= step.buffer == BufferKind::scratch;
  }
  mark_sendrecvs(steps);
  trace_output(*this, split);
  pair_across_passes(steps);
  if (spans_hosts) place_posts(*this, info);
}

void quantize_remote_messages(Plan& plan, RankInfo info) {
  plan.quantizes = true;
  plan.posts = {};  // Codes cannot land where their values belong.
  for (LoweredStep& step : plan.steps) {
    if (step.peers.empty() || info.hosts[step.peers.front()] == info.hosts[info.rank]) continue;
    if (step.sends) {
      step.coding = step.buffer == BufferKind::output ? Coding::forward : Coding::encode;
    } else {
      step.coding = step.completes ? Coding::reduce : Coding::decode;
    }
    // A slice's codes are next written in the following pass, after their readers have answered.
    step.zero_copy = {step.sends, step.sends};
    step.paired_send = -1;
    step.forwards_result = false;
  }
}

}  // namespace shoal::detail
