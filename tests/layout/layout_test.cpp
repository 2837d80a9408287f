// Meshes and layouts: how they cut a tensor, their text, their errors and their pictures.
#include <algorithm>

#include "layout/samples.hpp"

namespace shoal::test {
namespace {

testing::AssertionResult refuses(const std::function<void()>& action, Words words) {
  return throws(action, ErrorCode::invalid_argument, words);
}

Extents shard_lengths(const char* mesh_text, const char* layout, std::int64_t length) {
  const Mesh mesh = Mesh::parse(mesh_text);
  const TensorSpec tensor{{length}, mesh.layout(layout)};
  Extents lengths;
  for (int rank = 0; rank < mesh.size(); ++rank) lengths.push_back(tensor.local_shape(rank)[0]);
  return lengths;
}

TEST(Layouts, ChunksAreCutAxisAfterAxis) {
  EXPECT_EQ(shard_lengths("x=4", "x", 10), (Extents{3, 3, 3, 1}));
  EXPECT_EQ(shard_lengths("x=4", "x", 5), (Extents{2, 2, 1, 0}));
  EXPECT_EQ(shard_lengths("x=2, y=2", "x+y", 10), (Extents{3, 2, 3, 2}));
  EXPECT_EQ(shard_lengths("x=2, y=2", "y+x", 10), (Extents{3, 3, 2, 2}));
  EXPECT_EQ(shard_lengths("x=3; ranks(2 0 1)", "x cuts(1 3)", 10), (Extents{2, 7, 1}));
  const TensorSpec fused{{10}, Mesh::parse("x=2").layout("x segments(4 3 3)")};
  EXPECT_EQ(fused.intervals(0, 1), (std::vector<Interval>{{2, 4}, {6, 7}, {9, 10}}));
}

TEST(Layouts, AMeshKnowsItsRanksPlacesAndGroups) {
  const Mesh mesh({2, 3}, {"dp", "tp"}, {7, 1, 4, 0, 9, 2});
  EXPECT_EQ(mesh.coordinate(9), (std::vector{1, 1}));
  EXPECT_EQ(mesh.group(9, std::vector{0}), (std::vector{1, 9}));
  EXPECT_EQ(mesh.group(9, std::vector{1, 0}), (std::vector{7, 0, 1, 9, 4, 2}));
  EXPECT_EQ(Mesh::parse(to_string(mesh)), mesh);
  EXPECT_NE(Mesh({2, 3}, {"dp", "tp"}), mesh);
  EXPECT_TRUE(refuses([&] { mesh.coordinate(3); }, {"rank 3 is not in the mesh"}));
}

TEST(Layouts, TextParsesBackAndShardsCoverTheTensorEvenly) {
  LayoutRandom random(1);
  for (const Mesh& mesh : sample_meshes()) {
    for (int round = 0; round < 100; ++round) {
      const Extents shape = random.shape(random.below(4));
      const TensorSpec tensor{shape, random.layout(mesh, shape, {Reduce::sum, Reduce::max})};
      SCOPED_TRACE(to_string(tensor));
      const Layout again = Mesh::parse(to_string(mesh)).layout(to_string(tensor.layout));
      EXPECT_TRUE(again == tensor.layout && again.hash() == tensor.layout.hash());
      std::vector<int> holders(count_in(shape));
      for (const int rank : mesh.ranks()) {
        for (const std::int64_t position : positions_of(tensor, rank)) ++holders[position];
      }
      int replicas = mesh.size();
      for (const Sharding& sharding : again.dimensions()) {
        for (const int axis : sharding.axes) replicas /= mesh.shape()[axis];
      }
      EXPECT_EQ(holders, std::vector<int>(holders.size(), replicas));
      EXPECT_TRUE(contains(draw_text({example_shape(again), again}), {to_string(again)}));
    }
  }
}

TEST(Layouts, BadMeshesAndLayoutsAreRefusedWithTheCause) {
  const std::pair<const char*, const char*> meshes[] = {
      {"", "expected a name"},
      {"x=0", "size 0"},
      {"x=2, x=2", "repeated"},
      {"x=2; ranks(1 1)", "rank 1 twice"},
      {"x=2; ranks(1)", "needs 2 ranks"},
      {"x=60000, y=60000", "at most"},
      {"x=2 y=2", "expected the end"},
      {"x=99999999999999999999", "smaller number"}};
  for (const auto& each : meshes)
    EXPECT_TRUE(refuses([&] { Mesh::parse(each.first); }, {each.second}));
  EXPECT_TRUE(refuses([] { Mesh({2}, {"a b"}); }, {"cannot name"}));
  EXPECT_TRUE(refuses([] { Mesh({2, 2}, {"a"}); }, {"as many names"}));

  const Mesh mesh = Mesh::parse("x=2, y=3");
  const std::pair<const char*, const char*> layouts[] = {
      {"z", "unknown mesh axis \"z\""},      {"x+x", "\"x\" is repeated"},
      {"x; sum(x)", "\"x\" is repeated"},    {"x, y", "has 2 dimensions"},
      {"x,", "expected a mesh axis"},        {"y cuts(3)", "takes 2 cuts"},
      {"y cuts(5 3)", "must ascend"},        {"x cuts(9)", "cuts reach 9"},
      {"x segments(3 3)", "reach 6"},        {"x segments(4 4) cuts(5 6)", "within its segment"},
      {"-; avg(x)", "sum, prod, min or max"}};
  for (const auto& each : layouts) {
    EXPECT_TRUE(refuses([&] { TensorSpec{{8}, mesh.layout(each.first)}.check(); }, {each.second}));
  }
  EXPECT_TRUE(refuses([&] { TensorSpec{{-1}, mesh.layout("x")}.check(); }, {"negative"}));
  EXPECT_TRUE(refuses(
      [&] {
        TensorSpec{{1L << 40, 1L << 40}, mesh.layout("x, -")}.check();
      },
      {"too large"}));
}

TEST(Layouts, ADrawingShowsWhoHoldsEachBlock) {
  const Mesh mesh = Mesh::parse("x=2, y=2, z=2");
  const TensorSpec tensor{{3, 10}, mesh.layout("x, z")};
  EXPECT_EQ(draw_text(tensor),
            "float32 3x10 [x, z] on x=2, y=2, z=2\n"
            "dim 0 \\ 1   0:5   5:10\n"
            "          +-----+------+\n"
            "      0:2 | 0,2 | 1,3  |\n"
            "          +-----+------+\n"
            "      2:3 | 4,6 | 5,7  |\n"
            "          +-----+------+\n");
  const std::string title = "a<b";
  EXPECT_TRUE(contains(draw_svg({&tensor, 1}, {&title, 1}), {"<svg", "a&lt;b", ">5,7<", ">5:10<"}));
}

TEST(Layouts, ATitleOfAnyBytesGivesAWellFormedPicture) {
  const TensorSpec tensor{{4}, Mesh::parse("x=2").layout("x")};
  const std::pair<std::string, std::string> titles[] = {
      {"<\"&>", "&lt;&quot;&amp;&gt;"},
      {"\u00b5 \u2026 \U0001f41f", "\u00b5 \u2026 \U0001f41f"},
      {"\x01 \xff \xe2\x80 \x80", "? ? ?? ?"},
      {"\xc0\xbc \xed\xa0\x80", "?? ???"}};
  for (const auto& [title, written] : titles) {
    EXPECT_NE(draw_svg({&tensor, 1}, {&title, 1}).find(">" + written + ": "), std::string::npos)
        << written;
  }
}
}  // namespace
}  // namespace shoal::test
