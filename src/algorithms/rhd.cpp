// Recursive halving and doubling. The core is the first q ranks, q being the largest power of two
// that fits; rank q + i folds into rank i before the core starts, and is served by it afterwards.
// Core rank i answers for the slices that equal i modulo q.
#include <bit>

#include "algorithms/algorithms.hpp"

namespace shoal::detail {
namespace {

struct Fold {
  Fold(Seat seat, int slices)
      : rank(seat.rank),
        size(seat.size),
        core(static_cast<int>(std::bit_floor(static_cast<unsigned>(seat.size)))),
        slices(slices),
        needed(core < seat.size),
        extra(rank >= core),
        has_extra(rank + core < seat.size),
        twin(peer(rank ^ core)) {}

  Slices all() const { return {0, slices}; }
  Slices congruent(int to, int modulus) const {
    const int first = to % modulus;
    return {first, (slices - first + modulus - 1) / modulus, modulus};
  }

  int rank, size, core, slices;
  bool needed, extra, has_extra;
  End twin;
};

// Leaves each core rank's slices, reduced over all ranks, in `result`.
void halve(ScheduleBuilder& steps, const Fold& fold, End result) {
  if (fold.needed) steps.next_round();
  if (fold.extra) steps.copy(fold.all(), input, fold.twin);
  if (fold.has_extra)
    steps.reduce(fold.all(), {input, fold.twin}, accumulator, /*completes=*/false);

  End held = fold.has_extra ? accumulator : input;
  for (int distance = 1; distance < fold.core; distance *= 2) {
    steps.next_round();
    if (fold.extra) continue;
    const int partner = fold.rank ^ distance;
    const bool last = 2 * distance == fold.core;
    const bool partial = distance > 1 || partner + fold.core < fold.size;
    steps.copy(fold.congruent(partner, 2 * distance), held, peer(partner));
    steps.reduce(fold.congruent(fold.rank, 2 * distance), {held, peer(partner, partial)},
                 last ? result : accumulator, last);
    held = accumulator;
  }
}

// Spreads each core rank's slices from its output to everybody's.
void double_up(ScheduleBuilder& steps, const Fold& fold) {
  for (int distance = fold.core / 2; distance >= 1; distance /= 2) {
    steps.next_round();
    if (fold.extra) continue;
    const int partner = fold.rank ^ distance;
    steps.copy(fold.congruent(fold.rank, 2 * distance), output, peer(partner));
    steps.copy(fold.congruent(partner, 2 * distance), peer(partner), output);
  }
  if (fold.needed) steps.next_round();
  if (fold.has_extra) steps.copy(fold.all(), output, fold.twin);
  if (fold.extra) steps.copy(fold.all(), fold.twin, output);
}

}  // namespace

Schedule rhd_all_reduce(Seat seat) {
  const Fold fold(seat, static_cast<int>(std::bit_floor(static_cast<unsigned>(seat.size))));
  ScheduleBuilder steps(fold.slices);
  halve(steps, fold, output);
  double_up(steps, fold);
  return steps.finish();
}

Schedule rhd_reduce_scatter(Seat seat) {
  const Fold fold(seat, seat.size);
  ScheduleBuilder steps(seat.size);
  halve(steps, fold, fold.has_extra ? scratch : output);
  if (fold.needed) steps.next_round();
  if (fold.has_extra) steps.copy({fold.twin.peer}, scratch, fold.twin);
  if (fold.has_extra) steps.copy({seat.rank}, scratch, output);
  if (fold.extra) steps.copy({seat.rank}, fold.twin, output);
  return steps.finish();
}

Schedule rhd_all_gather(Seat seat) {
  const Fold fold(seat, seat.size);
  ScheduleBuilder steps(seat.size);
  if (fold.needed) steps.next_round();
  if (fold.extra) steps.copy({seat.rank}, input, fold.twin);
  if (fold.has_extra) steps.copy({fold.twin.peer}, fold.twin, output);
  if (!fold.extra) steps.copy({seat.rank}, input, output);
  double_up(steps, fold);
  return steps.finish();
}

// A binomial tree: the ranks that have the data double in each round.
Schedule rhd_broadcast(Seat seat) {
  ScheduleBuilder steps(1);
  const int depth = seat.depth();
  for (int distance = 1; distance < seat.size; distance *= 2) {
    steps.next_round();
    if (depth < distance && depth + distance < seat.size) {
      steps.copy({}, seat.is_root() ? input : output, peer(seat.ahead(distance)));
    } else if (depth >= distance && depth < 2 * distance) {
      steps.copy({}, peer(seat.behind(distance)), output);
    }
  }
  if (seat.is_root()) steps.copy({}, input, output);
  return steps.finish();
}

// A binomial tree toward the root: the ranks that hold a partial result halve in each round.
Schedule rhd_reduce(Seat seat) {
  ScheduleBuilder steps(1);
  const int depth = seat.depth();
  End held = input;
  for (int distance = 1; distance < seat.size; distance *= 2) {
    steps.next_round();
    if (depth % (2 * distance) == distance) {
      steps.copy({}, held, peer(seat.behind(distance)));
    } else if (depth % (2 * distance) == 0 && depth + distance < seat.size) {
      const bool last = 2 * distance >= seat.size;
      const bool partial = distance > 1 && depth + distance + 1 < seat.size;
      steps.reduce({}, {held, peer(seat.ahead(distance), partial)}, last ? output : accumulator,
                   last);
      held = accumulator;
    }
  }
  return steps.finish();
}

}  // namespace shoal::detail
