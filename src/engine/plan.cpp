#include "engine/plan.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

namespace shoal::detail {
namespace {

Plan::Move lower(const Step& step) {
  Plan::Move move{};
  move.sends = step.sends();
  move.reduces = step.sources.size() > 1 || step.completes;
  move.completes = step.completes;
  move.place = (move.sends ? step.sources : step.destinations).front().place;
  move.source_count = static_cast<int>(step.sources.size());
  move.slices = step.slices;
  int position = 0;
  for (const End& end : move.sends ? step.destinations : step.sources) {
    if (end.is_peer()) {
      move.peers.push_back(end.peer);
      move.peer_positions.push_back(position++);
    } else {
      move.locals.push_back({end.place, position++});
    }
  }
  return move;
}

// Shared memory takes one copy for all its readers, and the network one for each.
Schedule split_remote_sends(const Schedule& schedule, Seat seat) {
  if (seat.hosts.empty()) return schedule;
  Schedule split{schedule.slices, schedule.rounds, {}};
  for (const Step& step : schedule.steps) {
    Step near{step.round, step.slices, step.sources, {}, step.completes};
    for (const End& end : step.destinations) {
      if (end.is_peer() && seat.hosts[end.peer] != seat.hosts[seat.rank]) {
        split.steps.push_back({step.round, step.slices, step.sources, {end}});
      } else {
        near.destinations.push_back(end);
      }
    }
    if (!near.destinations.empty()) split.steps.push_back(std::move(near));
  }
  return split;
}

void find_answers(std::vector<Plan::Move>& moves) {
  struct Dealings {
    Plan::Move* first;
    Plan::Move* last;
  };
  std::map<int, Dealings> dealings;
  for (Plan::Move& move : moves) {
    for (const int peer : move.peers)
      dealings.try_emplace(peer, Dealings{&move, &move}).first->second.last = &move;
  }
  for (const auto& [peer, each] : dealings) {
    const auto [send, write] = each;
    if (send->exchange && send->place == Place::input && send->slices.count == 1 && !write->sends &&
        write->peers.size() == 1 && write->slices.count == 1) {
      write->answer = send->slices.first;
    }
  }
}

}  // namespace

Plan::Plan(const Schedule& whole, Seat seat, int algorithm, std::size_t chunk)
    : algorithm(algorithm), slices(whole.slices), chunk(chunk), spans_hosts(!seat.hosts.empty()) {
  const Schedule schedule = split_remote_sends(whole, seat);
  moves.resize(schedule.steps.size());
  const std::array lendable{lendable_steps(schedule, false), lendable_steps(schedule, true)};
  // Going backwards: who sends to us later in a round, and which of the output is read later.
  std::set<std::pair<int, int>> heard;
  std::vector<bool> read_later(slices);
  last_writes.assign(slices, -1);
  for (std::size_t index = moves.size(); index-- > 0;) {
    const Step& step = schedule.steps[index];
    Move& move = moves[index] = lower(step);
    move.remote = spans_hosts && move.sends && seat.hosts[move.peers[0]] != seat.hosts[seat.rank];
    move.lendable = {lendable[0][index], lendable[1][index]};
    move.exchange =
        move.sends && move.peers.size() == 1 && heard.contains({step.round, move.peers[0]});
    move.final = move.place == Place::output;
    has_single_slices &= step.slices.count == 1;
    uses_scratch |= move.place == Place::scratch;
    const bool reads_output = std::any_of(step.sources.begin(), step.sources.end(),
                                          [](End end) { return end.place == Place::output; });
    for (int i = 0; i < step.slices.count; ++i) {
      const int slice = step.slices.at(i, slices);
      if (read_later[slice]) move.final = false;
      if (reads_output) read_later[slice] = true;
      if (!move.sends && move.place == Place::output && last_writes[slice] < 0) {
        last_writes[slice] = static_cast<int>(index);
      }
    }
    if (move.sends) continue;
    for (const int peer : move.peers) heard.emplace(step.round, peer);
  }
  find_answers(moves);
}

Planner::Planner(const Topology& topology, int rank, Preference preference, int spread)
    : topology_(topology), rank_(rank), preference_(std::move(preference)), spread_(spread) {
  for (int index = 0; index < collective_count; ++index) {
    const auto collective = static_cast<Collective>(index);
    Table& table = tables_.at(index);
    table.roots = has_root(collective) ? topology.ranks : 1;
    table.plans = decltype(table.plans)(algorithms_for(collective).size() * table.roots);
  }
}

const Plan& Planner::make_plan(Signature signature, std::size_t bytes) {
  const Collective collective = signature.collective();
  const bool floats = is_float(signature.type());
  const std::size_t best =
      best_of(Selector(collective, topology_).candidates(size_class(bytes), floats, preference_));

  const std::lock_guard lock(mutex_);
  Table& table = tables_.at(static_cast<int>(collective));
  table.choices.at(floats ? 1 : 0).at(size_class(bytes)) = static_cast<std::uint8_t>(best + 1);
  auto& slot = table.plans.at(best * table.roots + signature.root());
  if (slot == nullptr) {
    const Seat seat{rank_, topology_.ranks, signature.root(), topology_.hosts};
    const Algorithm& algorithm = algorithms_for(collective)[best];
    const std::size_t chunk = chunk_bytes(collective, topology_);
    Plan& plan = plans_.emplace_back(algorithm.build(seat), seat, static_cast<int>(best), chunk);
    plan.spread = spread_;
    if (algorithm.build_second != nullptr) {
      plan.second =
          std::make_unique<Plan>(algorithm.build_second(seat), seat, plan.algorithm, chunk);
      plan.share = first_lane_share(topology_);
    }
    slot = &plan;
  }
  return *slot;
}

}  // namespace shoal::detail
