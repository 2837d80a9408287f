#include "layout/reshaping.hpp"

#include <array>

#include "layout/pieces.hpp"
#include "layout/text.hpp"

namespace shoal::layouts {
namespace {

constexpr std::int64_t max_runs = 1 << 14;

// A dimension as runs of indices that one shard holds. Neighbouring runs have different shards.
struct Runs {
  struct Run {
    bool operator==(const Run&) const = default;
    std::int64_t stop;
    int shard;
  };

  std::int64_t length() const { return runs.empty() ? 0 : runs.back().stop; }
  int shard_at(std::int64_t index) const {
    return std::ranges::upper_bound(runs, index, {}, &Run::stop)->shard;
  }
  void extend_to(std::int64_t stop, int shard) {
    if (stop == length()) return;
    if (!runs.empty() && runs.back().shard == shard) runs.pop_back();
    runs.push_back({stop, shard});
  }

  Axes axes;
  std::vector<Run> runs{};
};

Runs runs_of(const TensorSpec& tensor, int dimension) {
  const Pieces pieces = Pieces::of(tensor, dimension);
  Runs found{tensor.layout.dimensions()[dimension].axes};
  for (int index = 0; index < pieces.count(); ++index) {
    found.extend_to(pieces.piece(index).stop, index % pieces.shards);
  }
  return found;
}

Sharding sharding_of(const Mesh& mesh, const Runs& dimension) {
  if (dimension.axes.empty()) return {};
  Pieces pieces{shard_count(mesh, dimension.axes), {0}};
  const auto skip_to = [&](int shard) {
    const std::int64_t start = pieces.bounds.back();
    while (pieces.count() % pieces.shards != shard) pieces.bounds.push_back(start);
  };
  for (const auto& [stop, shard] : dimension.runs) {
    skip_to(shard);
    pieces.bounds.push_back(stop);
  }
  skip_to(0);
  return pieces.sharding(mesh, dimension.axes);
}

std::optional<Runs> product(const Mesh& mesh, const Runs& major, const Runs& minor) {
  Runs found{major.axes};
  for (const int axis : minor.axes) found.axes.push_back(axis);
  const int shards = shard_count(mesh, minor.axes);
  if (minor.runs.size() == 1) {
    for (const auto& [stop, shard] : major.runs) {
      found.extend_to(stop * minor.length(), shard * shards + minor.runs[0].shard);
    }
    return found;
  }
  if (major.length() > max_runs / count_of(minor.runs)) return std::nullopt;
  for (std::int64_t row = 0; row < major.length(); ++row) {
    for (const auto& [stop, shard] : minor.runs) {
      found.extend_to(row * minor.length() + stop, major.shard_at(row) * shards + shard);
    }
  }
  return found;
}

// The major factor of this length and the minor one, if they can share out the axes.
std::optional<std::pair<Runs, Runs>> factors(const Mesh& mesh, const Runs& whole,
                                             std::int64_t rows) {
  const std::int64_t width = whole.length() / rows;
  for (int taken = rows > 1 || width == 1 ? count_of(whole.axes) : 0; taken >= 0; --taken) {
    Runs major{Axes(whole.axes.begin(), whole.axes.begin() + taken)};
    Runs minor{Axes(whole.axes.begin() + taken, whole.axes.end())};
    const int shards = shard_count(mesh, minor.axes);
    // These are the first column and the first row.
    for (const auto& [stop, shard] : whole.runs) {
      major.extend_to(divide_up(stop, width), shard / shards);
      minor.extend_to(std::min(stop, width), shard % shards);
    }
    const std::optional<Runs> again = product(mesh, major, minor);
    if (again && again->runs == whole.runs) return std::pair(major, minor);
  }
  return std::nullopt;
}

std::optional<Layout> layout_after_reshape(const TensorSpec& input, const Extents& shape) {
  if (element_count(shape) == 0) return std::nullopt;
  const Mesh& mesh = input.layout.mesh();
  std::vector<Sharding> dimensions;
  Runs rest{{}, {{1, 0}}};
  int next = 0;
  for (const std::int64_t length : shape) {
    const bool is_last = dimensions.size() + 1 == shape.size();
    while (next < count_of(input.shape) && (is_last || rest.length() % length != 0)) {
      const std::optional<Runs> longer = product(mesh, rest, runs_of(input, next++));
      if (!longer) return std::nullopt;
      rest = *longer;
    }
    const auto parts = factors(mesh, rest, length);
    if (!parts) return std::nullopt;
    dimensions.push_back(sharding_of(mesh, parts->first));
    rest = parts->second;
  }
  if (!rest.axes.empty()) return std::nullopt;
  return Layout(mesh, std::move(dimensions), input.layout.partial_axes(),
                input.layout.partial_op());
}

}  // namespace

void keep_reshape_local(OperatorPlan& plan) {
  constexpr std::array<std::string_view, 4> reshapes = {"reshape", "view", "flatten", "unflatten"};
  if (plan.collectives.empty() || std::ranges::count(reshapes, plan.op) == 0) return;
  if (plan.inputs.size() != 1 || plan.outputs.size() != 1) return;
  const TensorSpec input = plan.inputs[0].from;
  TensorSpec& output = plan.outputs[0];
  // A vector would get a segment for each row, and slow down every later plan.
  if (input.shape.size() < 2 || output.shape.size() < 2) return;
  if (element_count(input.shape) != element_count(output.shape)) return;
  const std::optional<Layout> layout = layout_after_reshape(input, output.shape);
  if (!layout) return;
  plan.inputs[0] = plan_redistribution(input, input.layout);
  output.layout = *layout;
  plan.collectives.clear();
  plan.bytes_received = 0;
}

}  // namespace shoal::layouts
