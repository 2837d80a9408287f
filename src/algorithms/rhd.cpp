// Recursive halving and doubling. The core is the first q ranks, q being the largest power of two
// that fits; rank q + i folds into rank i before the core starts, and is served by it afterwards.
// Core rank i reduces the slices that equal i modulo q.
#include <bit>

#include "algorithms/algorithms.hpp"

namespace shoal::detail {
namespace {

int core_of(int size) { return static_cast<int>(std::bit_floor(static_cast<unsigned>(size))); }

struct Fold {
  Fold(RankInfo info, int slices) : rank(info.rank), size(info.size), slices(slices) {}

  Slices all() const { return {0, slices}; }
  Slices congruent(int to, int modulus) const {
    const int first = to % modulus;
    return {first, (slices - first + modulus - 1) / modulus, modulus};
  }

  int rank, size, slices;
  int core = core_of(size);
  bool needed = core < size;
  bool extra = rank >= core;
  bool has_extra = rank + core < size;
  StepOperand twin = peer(rank ^ core);
};

// Leaves each core rank's slices, reduced over all ranks, in `result`.
void halve(ScheduleBuilder& steps, const Fold& fold, StepOperand result) {
  if (fold.needed) steps.next_round();
  if (fold.extra) steps.copy(fold.all(), input, fold.twin);
  if (fold.has_extra)
    steps.reduce(fold.all(), {input, fold.twin}, accumulator, /*completes=*/false);

  StepOperand held = fold.has_extra ? accumulator : input;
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

Schedule rhd_all_reduce(RankInfo info) {
  const Fold fold(info, core_of(info.size));
  ScheduleBuilder steps(fold.slices);
  halve(steps, fold, output);
  double_up(steps, fold);
  return steps.finish();
}

Schedule rhd_reduce_scatter(RankInfo info) {
  const Fold fold(info, info.size);
  ScheduleBuilder steps(info.size);
  halve(steps, fold, fold.has_extra ? scratch : output);
  if (fold.needed) steps.next_round();
  if (fold.has_extra) steps.copy({fold.twin.peer}, scratch, fold.twin);
  if (fold.has_extra) steps.copy({info.rank}, scratch, output);
  if (fold.extra) steps.copy({info.rank}, fold.twin, output);
  return steps.finish();
}

Schedule rhd_all_gather(RankInfo info) {
  const Fold fold(info, info.size);
  ScheduleBuilder steps(info.size);
  if (fold.needed) steps.next_round();
  if (fold.extra) steps.copy({info.rank}, input, fold.twin);
  if (fold.has_extra) steps.copy({fold.twin.peer}, fold.twin, output);
  if (!fold.extra) steps.copy({info.rank}, input, output);
  double_up(steps, fold);
  return steps.finish();
}

// A binomial tree: the ranks that have the data double in each round.
Schedule rhd_broadcast(RankInfo info) {
  ScheduleBuilder steps(1);
  const int depth = info.depth();
  for (int distance = 1; distance < info.size; distance *= 2) {
    steps.next_round();
    if (depth < distance && depth + distance < info.size) {
      steps.copy({}, info.is_root() ? input : output, peer(info.ahead(distance)));
    } else if (depth >= distance && depth < 2 * distance) {
      steps.copy({}, peer(info.behind(distance)), output);
    }
  }
  if (info.is_root()) steps.copy({}, input, output);
  return steps.finish();
}

// A binomial tree toward the root: the ranks that hold a partial result halve in each round.
Schedule rhd_reduce(RankInfo info) {
  ScheduleBuilder steps(1);
  const int depth = info.depth();
  StepOperand held = input;
  for (int distance = 1; distance < info.size; distance *= 2) {
    steps.next_round();
    if (depth % (2 * distance) == distance) {
      steps.copy({}, held, peer(info.behind(distance)));
    } else if (depth % (2 * distance) == 0 && depth + distance < info.size) {
      const bool last = 2 * distance >= info.size;
      const bool partial = distance > 1 && depth + distance + 1 < info.size;
      steps.reduce({}, {held, peer(info.ahead(distance), partial)}, last ? output : accumulator,
                   last);
      held = accumulator;
    }
  }
  return steps.finish();
}

}  // namespace shoal::detail
