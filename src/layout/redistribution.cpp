// Plans the steps between two layouts: a reduction if values are partial, then one transfer.
#include "shoal/redistribution.hpp"

#include "layout/step_transfers.hpp"
#include "layout/text.hpp"

namespace shoal {

using namespace layouts;

namespace {

using Step = Redistribution::Step;

// The mesh axes across which some rank must fetch indices of this dimension.
Axes crossed_axes(const TensorSpec& from, const TensorSpec& to, int dimension) {
  const Mesh& mesh = from.layout.mesh();
  const Sharding& source = from.layout.dimensions()[dimension];
  const Sharding& target = to.layout.dimensions()[dimension];
  if (source == target || source.axes.empty()) return {};
  const Pieces held = Pieces::of(from, dimension);
  const Pieces wanted = Pieces::of(to, dimension);
  Coordinate sender(mesh.shape().size());
  Coordinate receiver(mesh.shape().size(), -1);  // Any, on the axes that the target leaves open.
  std::vector<int> crossed(mesh.shape().size());
  for (int i = 0, j = 0; i < held.count() && j < wanted.count();) {
    const Interval a = held.piece(i);
    const Interval b = wanted.piece(j);
    if (std::max(a.start, b.start) < std::min(a.stop, b.stop)) {
      move_to_shard(mesh, source.axes, i % held.shards, sender);
      move_to_shard(mesh, target.axes, j % wanted.shards, receiver);
      for (const int axis : source.axes) crossed[axis] += sender[axis] != receiver[axis] ? 1 : 0;
    }
    ++(a.stop <= b.stop ? i : j);
  }
  Axes axes = nontrivial_axes(mesh, source.axes);
  std::erase_if(axes, [&](int axis) { return crossed[axis] == 0; });
  return axes;
}

Axes crossed_axes(const TensorSpec& from, const TensorSpec& to) {
  Axes axes;
  for (int dimension = 0; dimension < count_of(from.shape); ++dimension) {
    for (const int axis : crossed_axes(from, to, dimension)) axes.push_back(axis);
  }
  return axes;
}

bool anyone_receives(const Step& step) {
  const StepTransfers traffic(step);
  return std::ranges::any_of(step.from.layout.mesh().ranks(),
                             [&](int rank) { return traffic.bytes_received(rank) > 0; });
}

// Adds the step that moves elements without reducing them, if one is needed. `to` must be partial
// over every axis of size above 1 that `from` is partial over.
void add_transfer(const TensorSpec& from, const TensorSpec& to, std::vector<Step>& steps) {
  const Axes filled = newly_partial_axes(from.layout, to.layout);
  Step step{from, to, Collective::all_to_all_v, crossed_axes(from, to), !filled.empty()};
  if (!step.fills && step.axes.empty() && crossed_axes(step.to, step.from).empty()) return;
  // A shard padded with the identity is a partial value, so those axes need no communication.
  step.axes = without(step.axes, filled);
  if (step.axes.empty() || !anyone_receives(step)) {
    step.axes.clear();
    step.collective.reset();
  } else {
    const bool gathers = among(step.axes, sharded_axes(to.layout)).empty();
    if (StepTransfers(step).is_even()) {
      step.collective = gathers ? Collective::all_gather : Collective::all_to_all;
    } else if (gathers) {
      step.collective = Collective::all_gather_v;
    }
  }
  steps.push_back(std::move(step));
}

// The shardings of `from`, each replaced by that of `to` where that only cuts it finer.
std::vector<Sharding> finest_shardings(const TensorSpec& from, const TensorSpec& to) {
  std::vector<Sharding> shardings = from.layout.dimensions();
  const Axes taken = sharded_axes(from.layout);
  for (int dimension = 0; dimension < count_of(shardings); ++dimension) {
    const Axes& own = from.layout.dimensions()[dimension].axes;
    const Sharding& target = to.layout.dimensions()[dimension];
    const bool only_adds = among(taken, own) == among(taken, target.axes);
    if (only_adds && crossed_axes(from, to, dimension).empty()) shardings[dimension] = target;
  }
  return shardings;
}

// Adds `axis` to the dimension that the target has it on, or else to the one with longest shards.
void scatter_over(int axis, const TensorSpec& to, std::vector<Sharding>& shardings) {
  const Mesh& mesh = to.layout.mesh();
  int chosen = 0;
  std::int64_t best = -1;
  for (int dimension = 0; dimension < count_of(shardings); ++dimension) {
    const std::int64_t score =
        has(to.layout.dimensions()[dimension].axes, axis)
            ? max_elements + 1
            : Pieces::of(mesh, shardings[dimension], to.shape[dimension]).longest();
    if (score > best) chosen = dimension;
    best = std::max(best, score);
  }
  Sharding& sharding = shardings[chosen];
  const Pieces pieces = Pieces::of(mesh, sharding, to.shape[chosen]).refined(mesh.shape()[axis]);
  sharding.axes.push_back(axis);
  sharding = pieces.sharding(mesh, sharding.axes);
}

// Returns the tensor as it is after the reduction.
TensorSpec add_reduction(const TensorSpec& from, const TensorSpec& to, std::vector<Step>& steps) {
  const Mesh& mesh = from.layout.mesh();
  const Reduce op = from.layout.partial_op();
  const Axes partial = nontrivial_axes(mesh, from.layout.partial_axes());
  const Axes kept =
      op == to.layout.partial_op() ? among(partial, to.layout.partial_axes()) : Axes();
  const Axes reduced = without(partial, kept);
  if (reduced.empty()) return from;
  const auto as = [&](const std::vector<Sharding>& shardings, const Axes& partial_axes) {
    return TensorSpec{from.shape, Layout(mesh, shardings, partial_axes, op), from.type};
  };
  if (element_count(from.shape) == 0) return as(from.layout.dimensions(), kept);

  std::vector<Sharding> shardings = finest_shardings(from, to);
  TensorSpec after = as(shardings, kept);
  const Axes unplaced = without(reduced, sharded_axes(after.layout));
  if (unplaced == reduced && shardings == to.layout.dimensions()) {
    const TensorSpec sliced = as(shardings, partial);
    add_transfer(from, sliced, steps);
    steps.push_back({sliced, after, Collective::all_reduce, reduced});
    return after;
  }
  for (const int axis : unplaced) scatter_over(axis, to, shardings);
  after = as(shardings, kept);
  Step step{from, after, Collective::reduce_scatter_v, among(sharded_axes(after.layout), reduced)};
  if (StepTransfers(step).is_even()) step.collective = Collective::reduce_scatter;
  steps.push_back(std::move(step));
  return after;
}

}  // namespace

Redistribution plan_redistribution(const TensorSpec& from, const Layout& to) {
  Redistribution plan{from, {from.shape, to, from.type}};
  from.check();
  if (from.layout == to) return plan;
  plan.to.check();
  if (from.layout.mesh() != to.mesh()) {
    refuse("cannot redistribute from the mesh {} to another, {}.", to_string(from.layout.mesh()),
           to_string(to.mesh()));
  }
  add_transfer(add_reduction(from, plan.to, plan.steps), plan.to, plan.steps);
  return plan;
}

std::vector<Redistribution::Transfer> Redistribution::Step::transfers(int rank) const {
  const StepTransfers traffic(*this);
  std::vector<Transfer> all;
  for (const int peer : from.layout.mesh().group(rank, axes)) {
    all.push_back(traffic.transfer(rank, peer));
  }
  return all;
}

std::int64_t Redistribution::Step::bytes_received(int rank) const {
  return StepTransfers(*this).bytes_received(rank);
}

std::int64_t Redistribution::bytes_received(int rank) const {
  from.layout.mesh().coordinate(rank);  // Throws for a rank outside the mesh, even with no steps.
  std::int64_t bytes = 0;
  for (const Step& step : steps) bytes += step.bytes_received(rank);
  return bytes;
}

std::int64_t Redistribution::bytes_received() const {
  Extents bytes(from.layout.mesh().size());
  add_bytes_received(*this, bytes);
  return std::ranges::max(bytes);
}

}  // namespace shoal
