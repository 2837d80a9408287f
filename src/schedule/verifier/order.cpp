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
    for (const End& end : ends_of(step)) {
      if (end.is_peer() && full_[index(rank, step, end)] == step.sends()) return end.peer;
    }
    return -1;
  }

  void take(int rank, const Step& step) {
    for (const End& end : ends_of(step)) {
      if (end.is_peer()) full_[index(rank, step, end)] = step.sends();
    }
  }

 private:
  static const std::vector<End>& ends_of(const Step& step) {
    return step.sends() ? step.destinations : step.sources;
  }
  int index(int rank, const Step& step, End end) const {
    return step.sends() ? rank * size_ + end.peer : end.peer * size_ + rank;
  }

  int size_;
  std::vector<bool> full_;
};

// Vector clocks. Only messages carry knowledge: a free slot proves nothing, as a ring may be deep.
class Knowledge {
 public:
  Knowledge(const Job& job, const Partners& partners)
      : job_(job), partners_(partners), now_(job.size(), Clock(job.size())), sent_(job.size()) {
    for (int rank = 0; rank < job.size(); ++rank) sent_[rank].resize(passes * job.step_count(rank));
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

  const Job& job_;
  const Partners& partners_;
  std::vector<Clock> now_;
  std::vector<std::vector<Clock>> sent_;
};

// A loan concerns only the lender's memory, so ranks that are all in place and ranks that are all
// out of place cover any mix.
void check_loans(const Job& job, const Partners& partners, std::span<const Event> order,
                 bool in_place) {
  std::vector<std::vector<bool>> lendable;
  for (const Schedule& each : job.schedules) lendable.push_back(job.claim.lendable(each, in_place));

  // For each piece of memory, the steps of other ranks that read it where it lies.
  constexpr int places = 3;
  std::vector<std::vector<Event>> readers(job.size() * passes * places * job.slices());
  const auto readers_of = [&](Event event, Place place, int slice) -> std::vector<Event>& {
    if (in_place && place == Place::input) place = Place::output;
    const int chunk = event.at.rank * passes + (place == Place::scratch ? 0 : event.pass);
    return readers[(chunk * places + static_cast<int>(place)) * job.slices() + slice];
  };

  Knowledge knowledge(job, partners);
  for (const Event event : order) {
    knowledge.take(event);
    const auto [rank, index] = event.at;
    const Step& step = job.step(event.at);
    if (step.sends() ? !lendable[rank][index] : in_place && copies_input_to_output(step)) continue;
    const Place place = (step.sends() ? step.sources : step.destinations).front().place;
    for (const int slice : job.slices_of(step)) {
      std::vector<Event>& lent = readers_of(event, place, slice);
      if (step.sends()) {
        for (const Position to : partners[rank][index]) lent.push_back({to, event.pass});
        continue;
      }
      for (const Event reader : lent) {
        if (knowledge.knows(rank, reader)) continue;
        job.reject(Fault::hazard, event.at,
                   "overwrites slice {} of the {}{}, which {} may still be reading{}", slice,
                   name_of(place), in_place ? " in place" : "", job.describe(reader.at),
                   reader.pass == event.pass ? "" : " in the pass before");
      }
      lent.clear();
    }
  }
}

}  // namespace

// A step that can be taken stays so until it is, since each end of a channel belongs to one rank.
// So if one order reaches the end all do, and more slots only allow more orders.
std::vector<Event> find_order(const Job& job) {
  Channels channels(job.size());
  std::vector<int> taken(job.size());
  const auto finished = [&](int rank) { return taken[rank] == passes * job.step_count(rank); };
  const auto next = [&](int rank) {
    return Event{{rank, taken[rank] % job.step_count(rank)}, taken[rank] / job.step_count(rank)};
  };

  std::vector<Event> order;
  for (bool moved = true; moved;) {
    moved = false;
    for (int rank = 0; rank < job.size(); ++rank) {
      while (!finished(rank) && channels.blocker(rank, job.step(next(rank).at)) < 0) {
        channels.take(rank, job.step(next(rank).at));
        order.push_back(next(rank));
        ++taken[rank];
        moved = true;
      }
    }
  }

  for (int rank = 0; rank < job.size(); ++rank) {
    if (finished(rank)) continue;
    const Step& step = job.step(next(rank).at);
    job.reject(Fault::deadlock, next(rank).at, "waits for ever to {} rank {}",
               step.sends() ? "send to" : "hear from", channels.blocker(rank, step));
  }
  return order;
}

void check_barrier(const Job& job, const Partners& partners, std::span<const Event> order) {
  Knowledge knowledge(job, partners);
  for (const Event event : order) {
    if (event.pass == 0) knowledge.take(event);
  }
  for (int rank = 0; rank < job.size(); ++rank) {
    for (int other = 0; other < job.size(); ++other) {
      if (other == rank || knowledge.knows(rank, {{other, 0}, 0})) continue;
      throw Rejection(Fault::incomplete_barrier,
                      fmt::format("rank {} may leave before rank {} has come", rank, other));
    }
  }
}

void check_loans(const Job& job, const Partners& partners, std::span<const Event> order) {
  for (const bool in_place : {false, true}) check_loans(job, partners, order, in_place);
}

}  // namespace shoal::detail::verifier
