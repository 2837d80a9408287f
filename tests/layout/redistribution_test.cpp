// Redistribution between any two layouts on real ranks, against the whole tensor.
#include <algorithm>
#include <cmath>

#include "layout/samples.hpp"

namespace shoal::test {
namespace {

// Small integers of both signs that differ by position and by partial term, so results are exact.
std::vector<double> term_of(const Extents& shape, const Layout& layout, int rank) {
  const std::vector<int> terms = layout.mesh().group(rank, layout.partial_axes());
  LayoutRandom random(std::find(terms.begin(), terms.end(), rank) - terms.begin());
  std::vector<double> values(count_in(shape));
  const bool product = layout.partial_op() == Reduce::prod;
  for (double& value : values)
    value = product ? random.among<int>({-1, 1, 2}) : random.below(31) - 15;
  return values;
}

double reduced(Reduce op, double a, double b) {
  if (op == Reduce::sum) return a + b;
  return op == Reduce::prod ? a * b : op == Reduce::min ? std::min(a, b) : std::max(a, b);
}

// Reduces `values(member)` over the terms that make up this rank's partial values.
std::vector<double> true_values(const Layout& layout, int rank,
                                const std::function<std::vector<double>(int)>& values) {
  const std::vector<int> terms = layout.mesh().group(rank, layout.partial_axes());
  std::vector<double> total = values(terms[0]);
  for (std::size_t term = 1; term < terms.size(); ++term) {
    const std::vector<double> next = values(terms[term]);
    for (std::size_t i = 0; i < total.size(); ++i)
      total[i] = reduced(layout.partial_op(), total[i], next.at(i));
  }
  return total;
}

std::int64_t count_lacking(const Redistribution& plan, int rank) {
  const std::vector<std::int64_t> held = positions_of(plan.from, rank);
  const std::vector<std::int64_t> wanted = positions_of(plan.to, rank);
  return std::count_if(wanted.begin(), wanted.end(), [&](std::int64_t position) {
    return !std::binary_search(held.begin(), held.end(), position);
  });
}

void check_redistribution(const Mesh& mesh, std::uint64_t seed, int rounds) {
  const std::vector<Reduce> ops = {Reduce::sum, Reduce::sum, Reduce::max, Reduce::min,
                                   Reduce::prod};
  std::vector<std::vector<double>> results(mesh.size());
  on_threads(mesh.size(), [&](const Communicator& world) {
    MeshCommunicator ranks(world, mesh);
    const int rank = world.rank();
    LayoutRandom random(seed);
    for (int round = 0; round < rounds; ++round) {
      const Extents shape = random.shape(random.below(4));
      const auto some_ops = [&] { return random.below(2) == 0 ? ops : std::vector<Reduce>(); };
      const TensorSpec from{
          shape, random.layout(mesh, shape, some_ops()),
          random.among<DataType>({DataType::int32, DataType::float16, DataType::float64})};
      const Redistribution plan = plan_redistribution(from, random.layout(mesh, shape, some_ops()));
      SCOPED_TRACE(to_string(mesh) + ": " + to_string(from) + " to " + to_string(plan.to.layout));
      const Encoded local(part_of(term_of(shape, from.layout, rank), from, rank), from.type);
      const std::int64_t before = ranks.bytes_received();
      const DistTensor moved =
          ranks.redistribute(ranks.borrow(local.input(), shape, from.layout), plan.to.layout);
      results[rank] = decoded(moved.local());
      world.barrier();
      const std::vector<double> whole = true_values(
          from.layout, rank, [&](int member) { return term_of(shape, from.layout, member); });
      EXPECT_EQ(true_values(moved.layout(), rank, [&](int member) { return results[member]; }),
                part_of(whole, plan.to, rank));
      EXPECT_EQ(ranks.bytes_received() - before, plan.bytes_received(rank));
      if (from.layout.partial_axes().empty() && plan.to.layout.partial_axes().empty()) {
        EXPECT_EQ(ranks.bytes_received() - before, count_lacking(plan, rank) * size_of(from.type));
      }
      world.barrier();
    }
  });
}

TEST(Redistribution, AnyLayoutReachesAnyOtherWithOnlyWhatEachRankLacks) {
  for (const Mesh& mesh : sample_meshes()) check_redistribution(mesh, 7, 60 * mesh.size());
}

TEST(Redistribution, FamiliarPatternsAreNamedCollectives) {
  const Mesh mesh = Mesh::parse("x=2, y=4");
  struct Case {
    const char* from;
    const char* to;
    const char* steps;
    std::int64_t elements;
  };
  const Case cases[] = {
      {"y, -", "y cuts(2 4 6), -", "", 0},
      {"-, -", "x, y", "local", 0},
      {"x, -", "x+y, -", "local", 0},
      {"y, -", "-, -; sum(y)", "local", 0},
      {"x, y", "x, -", "all_gather(y)", 48},
      {"x+y, -", "x, -", "all_gather(y)", 48},
      {"y cuts(1 1 5), -", "-, -", "all_gather_v(y)", 128},
      {"y, -", "-, y", "all_to_all(y)", 24},
      {"x+y, -", "y+x, -", "all_to_all_v(xy)", 16},
      {"-, -; sum(y)", "-, y", "reduce_scatter(y)", 96},
      {"-, -; sum(y)", "x+y, -", "reduce_scatter(y)", 48},
      {"-, -; max(y)", "y cuts(1 1 5), -", "reduce_scatter_v(y)", 192},
      {"-, -; sum(x+y)", "-, -; sum(x)", "all_reduce(y)", 192},
      {"-, -; sum(y)", "x, -", "local all_reduce(y)", 96},
      {"x, -; sum(y)", "-, y", "reduce_scatter(y) all_gather(x)", 64},
  };
  for (const Case& each : cases) {
    const Redistribution plan =
        plan_redistribution({{8, 16}, mesh.layout(each.from)}, mesh.layout(each.to));
    std::string steps;
    for (const Redistribution::Step& step : plan.steps) {
      steps += steps.empty() ? "" : " ";
      steps += step.collective ? std::string(to_string(*step.collective)) + "(" : "local";
      for (const int axis : step.axes) steps += mesh.names()[axis];
      steps += step.collective ? ")" : "";
    }
    EXPECT_EQ(steps, each.steps) << each.from << " to " << each.to;
    EXPECT_EQ(plan.bytes_received(), 4 * each.elements) << each.from << " to " << each.to;
  }
}

TEST(Redistribution, AMeshMayUseSomeOfTheRanks) {
  on_processes(3, [](const Communicator& world) {
    const Mesh mesh = Mesh::parse("x=2; ranks(2 0)");
    if (world.rank() == 1) {
      EXPECT_TRUE(
          throws([&] { MeshCommunicator(world, mesh); }, {}, {"rank 1 is not in the mesh"}));
      return;
    }
    MeshCommunicator ranks(world, mesh);
    const std::vector<int> own = {world.rank(), 10 + world.rank()};
    EXPECT_TRUE(throws(
        [&] {
          ranks.borrow(own, {2, 4}, mesh.layout("-, x"));
        },
        {}, {"is 2 x int32", "4 x int32"}));
    EXPECT_TRUE(throws([&] { ranks.borrow(own, {4}, Mesh::parse("x=2").layout("x")); }, {},
                       {"on the mesh"}));
    const DistTensor whole = ranks.full(ranks.borrow(own, {2, 2}, mesh.layout("-, x")));
    EXPECT_EQ(decoded(whole.local()), (std::vector<double>{2, 0, 12, 10}));
    EXPECT_TRUE(throws([&] { whole.local_as<float>(); }, {}, {"holds int32, not float32"}));
  });
}

}  // namespace
}  // namespace shoal::test
