#include "engine/plan.hpp"

#include <algorithm>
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

}  // namespace

Plan::Plan(const Schedule& schedule, int algorithm, std::size_t chunk)
    : algorithm(algorithm), slices(schedule.slices), chunk(chunk), moves(schedule.steps.size()) {
  const std::array lendable{lendable_steps(schedule, false), lendable_steps(schedule, true)};
  // Going backwards: who sends to us later in a round, and which of the output is read later.
  std::set<std::pair<int, int>> heard;
  std::vector<bool> read_later(slices);
  for (std::size_t index = moves.size(); index-- > 0;) {
    const Step& step = schedule.steps[index];
    Move& move = moves[index] = lower(step);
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
    }
    if (move.sends) continue;
    for (const int peer : move.peers) heard.emplace(step.round, peer);
  }
}

Planner::Planner(const Topology& topology, int rank, Preference preference)
    : topology_(topology), rank_(rank), preference_(preference) {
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
    const Seat seat{rank_, topology_.ranks, signature.root()};
    slot = &plans_.emplace_back(algorithms_for(collective)[best].build(seat),
                                static_cast<int>(best), chunk_bytes(collective, topology_.ranks));
  }
  return *slot;
}

}  // namespace shoal::detail
