#include "engine/plan/plan.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

namespace shoal::detail {
namespace {

void note_partials(const Step& step, Plan::Move& move) {
  const auto is_partial = [](StepOperand operand) { return operand.partial; };
  if (move.sends) {
    move.sends_partial = step.sources.front().partial;
  } else if (step.destinations.front().partial ||
             std::any_of(step.sources.begin(), step.sources.end(), is_partial)) {
    for (const StepOperand& operand : step.sources)
      move.partial_sources.push_back(operand.partial ? 1 : 0);
  }
}

Plan::Move lower(const Step& step) {
  Plan::Move move{};
  move.sends = step.sends();
  move.reduces = step.sources.size() > 1 || step.completes;
  move.completes = step.completes;
  move.buffer = (move.sends ? step.sources : step.destinations).front().buffer;
  move.source_count = static_cast<int>(step.sources.size());
  move.slices = step.slices;
  int position = 0;
  for (const StepOperand& operand : move.sends ? step.destinations : step.sources) {
    if (operand.is_peer()) {
      move.peers.push_back(operand.peer);
      move.peer_positions.push_back(position++);
    } else {
      move.locals.push_back({operand.buffer, position++});
    }
  }
  return move;
}

// Shared memory takes one copy for all its readers, and the network one for each.
Schedule split_remote_sends(const Schedule& schedule, RankInfo info) {
  if (info.hosts.empty()) return schedule;
  Schedule split{schedule.slices, schedule.rounds, {}};
  for (const Step& step : schedule.steps) {
    Step near{step.round, step.slices, step.sources, {}, step.completes};
    for (const StepOperand& operand : step.destinations) {
      if (operand.is_peer() && info.hosts[operand.peer] != info.hosts[info.rank]) {
        split.steps.push_back({step.round, step.slices, step.sources, {operand}});
      } else {
        near.destinations.push_back(operand);
      }
    }
    if (!near.destinations.empty()) split.steps.push_back(std::move(near));
  }
  return split;
}

bool may_answer(const Plan::Move& write, const Plan::Move& send) {
  return !write.sends && send.is_sendrecv && write.peers == send.peers && write.slices.count == 1 &&
         send.slices.count == 1 && write.partial_sources.empty() && !send.sends_partial;
}

// Pairs the last move of a pass that deals with a peer with the first.
void find_answers_in_next_pass(std::vector<Plan::Move>& moves) {
  std::map<int, std::pair<int, int>> dealings;
  for (int index = 0; index < std::ssize(moves); ++index) {
    for (const int peer : moves[index].peers) {
      dealings.try_emplace(peer, index, index).first->second.second = index;
    }
  }
  for (const auto& [peer, operands] : dealings) {
    const auto [first, last] = operands;
    if (may_answer(moves[last], moves[first]) && moves[first].buffer == BufferKind::input) {
      moves[last].answer = first;
    }
  }
}

}  // namespace

Plan::Plan(const Schedule& whole, RankInfo info, int algorithm, std::size_t chunk,
           int partial_width)
    : algorithm(algorithm),
      slices(whole.slices),
      width(std::max(partial_width, 1)),
      chunk(chunk / width),
      spans_hosts(!info.hosts.empty()) {
  const Schedule schedule = split_remote_sends(whole, info);
  moves.resize(schedule.steps.size());
  const std::array zero_copy{zero_copy_steps(schedule, false), zero_copy_steps(schedule, true)};
  // Going backwards: who sends to us later in a round, and which of the output is read later.
  std::set<std::pair<int, int>> heard;
  std::vector<int> later_reads(slices);
  last_writes.assign(slices, -1);
  for (std::size_t index = moves.size(); index-- > 0;) {
    const Step& step = schedule.steps[index];
    Move& move = moves[index] = lower(step);
    if (partial_width != 0) note_partials(step, move);
    move.remote = spans_hosts && move.sends && info.hosts[move.peers[0]] != info.hosts[info.rank];
    move.zero_copy = {zero_copy[0][index], zero_copy[1][index]};
    move.is_sendrecv =
        move.sends && move.peers.size() == 1 && heard.contains({step.round, move.peers[0]});
    move.final = move.buffer == BufferKind::output;
    is_plain &= step.slices.count == 1 && !move.sends_partial && move.partial_sources.empty();
    uses_scratch |= move.buffer == BufferKind::scratch;
    if (move.reduces && move.buffer == BufferKind::output && index + 1 < moves.size()) {
      Move& next = moves[index + 1];
      next.relays = may_answer(move, next) && next.buffer == BufferKind::output &&
                    next.slices.first == move.slices.first && later_reads[move.slices.first] == 1 &&
                    last_writes[move.slices.first] < 0;
      if (next.relays) move.answer = static_cast<int>(index) + 1;
    }
    const bool reads_output =
        std::any_of(step.sources.begin(), step.sources.end(),
                    [](StepOperand operand) { return operand.buffer == BufferKind::output; });
    for (int i = 0; i < step.slices.count; ++i) {
      const int slice = step.slices.at(i, slices);
      if (later_reads[slice] != 0) move.final = false;
      if (reads_output) ++later_reads[slice];
      if (!move.sends && move.buffer == BufferKind::output && last_writes[slice] < 0) {
        last_writes[slice] = static_cast<int>(index);
      }
    }
    if (move.sends) continue;
    for (const int peer : move.peers) heard.emplace(step.round, peer);
  }
  find_answers_in_next_pass(moves);
}

Planner::Planner(const Topology& topology, int rank, Preference preference, int spread)
    : topology_(topology), rank_(rank), preference_(std::move(preference)), spread_(spread) {
  for (int index = 0; index < collective_count; ++index) {
    const auto collective = static_cast<Collective>(index);
    Table& table = tables_.at(index);
    table.roots = has_root(collective) ? topology.ranks : 1;
    const std::size_t rows =
        algorithms_for(collective).size() * (reduces(collective) ? width_count : 1);
    table.plans = decltype(table.plans)(rows * table.roots);
  }
}

const Plan& Planner::make_plan(Signature signature, std::size_t bytes) {
  const Collective collective = signature.collective();
  const bool floats = is_float(signature.type());
  const int wanted = partial_width(signature.type(), signature.op());
  const std::size_t best = best_of(
      Selector(collective, topology_, wanted).candidates(size_class(bytes), floats, preference_));
  const auto algorithms = algorithms_for(collective);
  const Algorithm& algorithm = algorithms[best];
  const int width = algorithm.has_partials() ? wanted : 0;
  const std::size_t row = std::bit_width(static_cast<unsigned>(width)) * algorithms.size() + best;

  const std::lock_guard lock(mutex_);
  Table& table = tables_.at(static_cast<int>(collective));
  table.choices.at(kind_of(signature)).at(size_class(bytes)) = static_cast<std::uint8_t>(row + 1);
  auto& slot = table.plans.at(row * table.roots + signature.root());
  if (slot == nullptr) {
    const RankInfo info{rank_, topology_.ranks, signature.root(), topology_.hosts};
    const std::size_t chunk = chunk_bytes(collective, topology_);
    Plan& plan =
        plans_.emplace_back(algorithm.build(info), info, static_cast<int>(best), chunk, width);
    plan.spread = spread_;
    if (algorithm.build_second != nullptr) {
      plan.second =
          std::make_unique<Plan>(algorithm.build_second(info), info, plan.algorithm, chunk, width);
      plan.share = first_lane_share(topology_);
    }
    slot = &plan;
  }
  return *slot;
}

}  // namespace shoal::detail
