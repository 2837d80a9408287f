// The order of steps: deadlock, and which steps are sure to come before which.
#include <algorithm>

#include "schedule/verifier/checks.hpp"

namespace shoal::detail::verifier {
namespace {

// Each pass relates to the one before as the second does to the first, so two stand for any number.
constexpr int passes = 2;

class OneSlotChannels {
 public:
  explicit OneSlotChannels(int size) : size_(size), full_(static_cast<std::size_t>(size) * size) {}

  // A peer that keeps the rank from taking the step, or -1.
  int blocker(int rank, const Step& step) const {
    for (const StepOperand& operand : step.peer_side()) {
      if (operand.is_peer() && full_[index(rank, step, operand)] == step.sends())
        return operand.peer;
    }
    return -1;
  }

  void take(int rank, const Step& step) {
    for (const StepOperand& operand : step.peer_side()) {
      if (operand.is_peer()) full_[index(rank, step, operand)] = step.sends();
    }
  }

 private:
  int index(int rank, const Step& step, StepOperand operand) const {
    return step.sends() ? rank * size_ + operand.peer : operand.peer * size_ + rank;
  }

  int size_;
  std::vector<bool> full_;
};

// Vector clocks. Only a message orders two ranks: a channel may have any number of free slots.
class HappensBefore {
 public:
  HappensBefore(const Proof& proof, const Partners& partners)
      : proof_(proof),
        partners_(partners),
        now_(proof.size(), VectorClock(proof.size())),
        sent_(proof.size()) {
    for (int rank = 0; rank < proof.size(); ++rank)
      sent_[rank].resize(passes * proof.step_count(rank));
  }

  void take(StepInPass event) {
    const auto [rank, step] = event.at;
    VectorClock& clock = now_[rank];
    clock[rank] = serial(event) + 1;
    if (proof_.step(event.at).sends()) {
      sent_[rank][serial(event)] = clock;
      return;
    }
    for (const StepId from : partners_[rank][step]) {
      const VectorClock& heard = sent_[from.rank][serial({from, event.pass})];
      for (int each = 0; each < proof_.size(); ++each) {
        clock[each] = std::max(clock[each], heard[each]);
      }
    }
  }

  // Whether the event is sure to be over by the time that the rank has come this far.
  bool knows(int rank, StepInPass event) const { return now_[rank][event.at.rank] > serial(event); }

 private:
  using VectorClock = std::vector<int>;  // How many steps each rank has taken, at least.

  int serial(StepInPass event) const {
    return event.pass * proof_.step_count(event.at.rank) + event.at.step;
  }

  const Proof& proof_;
  const Partners& partners_;
  std::vector<VectorClock> now_;
  std::vector<std::vector<VectorClock>> sent_;
};

}  // namespace

// A zero-copy send concerns only the sender's memory. So one run with all ranks in place and one
// with all out of place cover any mix.
void check_zero_copy_sends(const Proof& proof, const Partners& partners,
                           std::span<const StepInPass> order, bool in_place) {
  std::vector<std::vector<bool>> zero_copy;
  for (const Schedule& each : proof.schedules)
    zero_copy.push_back(proof.expected.zero_copy(each, in_place));

  // For each chunk of memory, the steps of other ranks that read it directly.
  constexpr int buffer_kinds = 3;
  std::vector<std::vector<StepInPass>> readers(proof.size() * passes * buffer_kinds *
                                               proof.slices());
  const auto readers_of = [&](StepInPass event, BufferKind buffer,
                              int slice) -> std::vector<StepInPass>& {
    if (in_place && buffer == BufferKind::input) buffer = BufferKind::output;
    const int chunk = event.at.rank * passes + (buffer == BufferKind::scratch ? 0 : event.pass);
    return readers[(chunk * buffer_kinds + static_cast<int>(buffer)) * proof.slices() + slice];
  };

  HappensBefore happens_before(proof, partners);
  for (const StepInPass event : order) {
    happens_before.take(event);
    const auto [rank, index] = event.at;
    const Step& step = proof.step(event.at);
    if (step.sends() ? !zero_copy[rank][index] : in_place && copies_input_to_output(step)) continue;
    const BufferKind buffer = (step.sends() ? step.sources : step.destinations).front().buffer;
    for (const int slice : proof.slices_of(step)) {
      std::vector<StepInPass>& direct_readers = readers_of(event, buffer, slice);
      if (step.sends()) {
        for (const StepId to : partners[rank][index]) direct_readers.push_back({to, event.pass});
        continue;
      }
      for (const StepInPass reader : direct_readers) {
        if (happens_before.knows(rank, reader)) continue;
        proof.reject(Defect::hazard, event.at,
                     "overwrites slice {} of the {}{}, which {} may still be reading{}", slice,
                     name_of(buffer), in_place ? " in place" : "", proof.describe(reader.at),
                     reader.pass == event.pass ? "" : " in the pass before");
      }
      direct_readers.clear();
    }
  }
}

// A step that can be taken stays so until it is, since each end of a channel belongs to one rank.
// So if one order reaches the end all do, and more slots only allow more orders.
std::vector<StepInPass> find_order(const Proof& proof) {
  OneSlotChannels channels(proof.size());
  std::vector<int> taken(proof.size());
  const auto finished = [&](int rank) { return taken[rank] == passes * proof.step_count(rank); };
  const auto next = [&](int rank) {
    return StepInPass{{rank, taken[rank] % proof.step_count(rank)},
                      taken[rank] / proof.step_count(rank)};
  };

  std::vector<StepInPass> order;
  for (bool moved = true; moved;) {
    moved = false;
    for (int rank = 0; rank < proof.size(); ++rank) {
      while (!finished(rank) && channels.blocker(rank, proof.step(next(rank).at)) < 0) {
        channels.take(rank, proof.step(next(rank).at));
        order.push_back(next(rank));
        ++taken[rank];
        moved = true;
      }
    }
  }

  for (int rank = 0; rank < proof.size(); ++rank) {
    if (finished(rank)) continue;
    const Step& step = proof.step(next(rank).at);
    proof.reject(Defect::deadlock, next(rank).at, "waits for ever to {} rank {}",
                 step.sends() ? "send to" : "hear from", channels.blocker(rank, step));
  }
  return order;
}

void check_barrier(const Proof& proof, const Partners& partners,
                   std::span<const StepInPass> order) {
  HappensBefore happens_before(proof, partners);
  for (const StepInPass event : order) {
    if (event.pass == 0) happens_before.take(event);
  }
  for (int rank = 0; rank < proof.size(); ++rank) {
    for (int other = 0; other < proof.size(); ++other) {
      if (other == rank || happens_before.knows(rank, {{other, 0}, 0})) continue;
      throw Violation{Defect::incomplete_barrier,
                      fmt::format("rank {} may leave before rank {} has come", rank, other)};
    }
  }
}

}  // namespace shoal::detail::verifier
