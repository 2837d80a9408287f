// What may happen when: deadlock, and which steps are sure to come before which.
#include <algorithm>

#include "schedule/verifier/checks.hpp"

namespace shoal::detail::verifier {
namespace {

// Each pass meets the one before it as the second meets the first, so two stand for any number.
constexpr int passes = 2;

// Channels of one slot.
class Channels {
 public:
  explicit Channels(int size) : size_(size), full_(static_cast<std::size_t>(size) * size) {}

  // A peer that keeps the rank from taking the step, or -1.
  int blocker(int rank, const Step& step) const {
    for (const StepOperand& operand : ends_of(step)) {
      if (operand.is_peer() && full_[index(rank, step, operand)] == step.sends())
        return operand.peer;
    }
    return -1;
  }

  void take(int rank, const Step& step) {
    for (const StepOperand& operand : ends_of(step)) {
      if (operand.is_peer()) full_[index(rank, step, operand)] = step.sends();
    }
  }

 private:
  static const std::vector<StepOperand>& ends_of(const Step& step) {
    return step.sends() ? step.destinations : step.sources;
  }
  int index(int rank, const Step& step, StepOperand operand) const {
    return step.sends() ? rank * size_ + operand.peer : operand.peer * size_ + rank;
  }

  int size_;
  std::vector<bool> full_;
};

// Vector clocks. Only messages carry knowledge: a free slot proves nothing, as a ring may be deep.
class HappensBefore {
 public:
  HappensBefore(const Proof& proof, const Partners& partners)
      : job_(proof),
        partners_(partners),
        now_(proof.size(), Clock(proof.size())),
        sent_(proof.size()) {
    for (int rank = 0; rank < proof.size(); ++rank)
      sent_[rank].resize(passes * proof.step_count(rank));
  }

  void take(Event event) {
    const auto [rank, step] = event.at;
    Clock& clock = now_[rank];
    clock[rank] = serial(event) + 1;
    if (job_.step(event.at).sends()) {
      sent_[rank][serial(event)] = clock;
      return;
    }
    for (const Position from : partners_[rank][step]) {
      const Clock& heard = sent_[from.rank][serial({from, event.pass})];
      for (int each = 0; each < job_.size(); ++each) {
        clock[each] = std::max(clock[each], heard[each]);
      }
    }
  }

  // Whether the event is sure to be over by the time that the rank has come this far.
  bool knows(int rank, Event event) const { return now_[rank][event.at.rank] > serial(event); }

 private:
  using Clock = std::vector<int>;  // How many steps each rank has taken, at least.

  int serial(Event event) const {
    return event.pass * job_.step_count(event.at.rank) + event.at.step;
  }

  const Proof& job_;
  const Partners& partners_;
  std::vector<Clock> now_;
  std::vector<std::vector<Clock>> sent_;
};

// A loan concerns only the lender's memory, so ranks that are all in place and ranks that are all
// out of place cover any mix.
void check_zero_copy_sends(const Proof& proof, const Partners& partners,
                           std::span<const Event> order, bool in_place) {
  std::vector<std::vector<bool>> zero_copy;
  for (const Schedule& each : proof.schedules)
    zero_copy.push_back(proof.expected.zero_copy(each, in_place));

  // For each piece of memory, the steps of other ranks that read it where it lies.
  constexpr int places = 3;
  std::vector<std::vector<Event>> readers(proof.size() * passes * places * proof.slices());
  const auto readers_of = [&](Event event, BufferKind buffer, int slice) -> std::vector<Event>& {
    if (in_place && buffer == BufferKind::input) buffer = BufferKind::output;
    const int chunk = event.at.rank * passes + (buffer == BufferKind::scratch ? 0 : event.pass);
    return readers[(chunk * places + static_cast<int>(buffer)) * proof.slices() + slice];
  };

  HappensBefore knowledge(proof, partners);
  for (const Event event : order) {
    knowledge.take(event);
    const auto [rank, index] = event.at;
    const Step& step = proof.step(event.at);
    if (step.sends() ? !zero_copy[rank][index] : in_place && copies_input_to_output(step)) continue;
    const BufferKind buffer = (step.sends() ? step.sources : step.destinations).front().buffer;
    for (const int slice : proof.slices_of(step)) {
      std::vector<Event>& lent = readers_of(event, buffer, slice);
      if (step.sends()) {
        for (const Position to : partners[rank][index]) lent.push_back({to, event.pass});
        continue;
      }
      for (const Event reader : lent) {
        if (knowledge.knows(rank, reader)) continue;
        proof.reject(Defect::hazard, event.at,
                     "overwrites slice {} of the {}{}, which {} may still be reading{}", slice,
                     name_of(buffer), in_place ? " in place" : "", proof.describe(reader.at),
                     reader.pass == event.pass ? "" : " in the pass before");
      }
      lent.clear();
    }
  }
}

}  // namespace

// A step that can be taken stays so until it is, since each end of a channel belongs to one rank.
// So if one order reaches the end all do, and more slots only allow more orders.
std::vector<Event> find_order(const Proof& proof) {
  Channels channels(proof.size());
  std::vector<int> taken(proof.size());
  const auto finished = [&](int rank) { return taken[rank] == passes * proof.step_count(rank); };
  const auto next = [&](int rank) {
    return Event{{rank, taken[rank] % proof.step_count(rank)},
                 taken[rank] / proof.step_count(rank)};
  };

  std::vector<Event> order;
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

void check_barrier(const Proof& proof, const Partners& partners, std::span<const Event> order) {
  HappensBefore knowledge(proof, partners);
  for (const Event event : order) {
    if (event.pass == 0) knowledge.take(event);
  }
  for (int rank = 0; rank < proof.size(); ++rank) {
    for (int other = 0; other < proof.size(); ++other) {
      if (other == rank || knowledge.knows(rank, {{other, 0}, 0})) continue;
      throw Rejection(Defect::incomplete_barrier,
                      fmt::format("rank {} may leave before rank {} has come", rank, other));
    }
  }
}

void check_zero_copy_sends(const Proof& proof, const Partners& partners,
                           std::span<const Event> order) {
  for (const bool in_place : {false, true}) check_zero_copy_sends(proof, partners, order, in_place);
}

}  // namespace shoal::detail::verifier
