#include <gtest/gtest.h>

#include "shoal/chip.hpp"
#include "shoal/cuda.hpp"
#include "shoal/explain.hpp"
#include "shoal/infer.hpp"
#include "shoal/layout.hpp"
#include "shoal/redistribution.hpp"
#include "shoal/sharded.hpp"
#include "shoal/shoal.hpp"

namespace shoal {
namespace {

// A program that was compiled against other layouts must not load this library.
TEST(Abi, PublicTypesHaveTheSizesOfThisSoname) {
#if !defined(__GLIBCXX__) || !defined(__LP64__)
  GTEST_SKIP() << "the sizes are those of libstdc++ on a 64-bit machine";
#endif
  SCOPED_TRACE(
      "If a size has changed since the last release, raise SOVERSION in src/CMakeLists.txt.");
  EXPECT_EQ(SHOAL_SOVERSION, 1);
  EXPECT_EQ(sizeof(Input), 24);
  EXPECT_EQ(sizeof(Output), 24);
  EXPECT_EQ(sizeof(Parts), 32);
  EXPECT_EQ(sizeof(Call), 160);
  EXPECT_EQ(sizeof(OwnedCall), 168);
  EXPECT_EQ(sizeof(Batch), 24);
  EXPECT_EQ(sizeof(Fusion), 256);
  EXPECT_EQ(sizeof(Matmul), 224);
  EXPECT_EQ(sizeof(Options), 168);
  EXPECT_EQ(sizeof(Options::Choice), 72);
  EXPECT_EQ(sizeof(Communicator), 16);
  EXPECT_EQ(sizeof(AsyncCalls), 16);
  EXPECT_EQ(sizeof(Handle), 32);
  EXPECT_EQ(sizeof(Stream), 16);
  EXPECT_EQ(sizeof(StreamCalls), 32);
  EXPECT_EQ(sizeof(Event), 40);
  EXPECT_EQ(sizeof(Error), 24);
  EXPECT_EQ(sizeof(RootInfo), 512);
  EXPECT_EQ(sizeof(RankTable), 48);
  EXPECT_EQ(sizeof(Chip), 64);
  EXPECT_EQ(sizeof(Straggler), 56);
  EXPECT_EQ(sizeof(Experts), 16);
  EXPECT_EQ(sizeof(ExpertChoices), 64);
  EXPECT_EQ(sizeof(Routing), 16);
  EXPECT_EQ(sizeof(RowOrigin), 12);
  EXPECT_EQ(sizeof(RowQuantization), 56);
  EXPECT_EQ(sizeof(ExplainRequest), 136);
  EXPECT_EQ(sizeof(Explanation), 224);
  EXPECT_EQ(sizeof(Explanation::Candidate), 144);
  EXPECT_EQ(sizeof(Explanation::Step), 96);
  EXPECT_EQ(sizeof(Explanation::Lane), 104);
  EXPECT_EQ(sizeof(Explanation::Level), 80);
  EXPECT_EQ(sizeof(Mesh), 16);
  EXPECT_EQ(sizeof(Sharding), 72);
  EXPECT_EQ(sizeof(Layout), 16);
  EXPECT_EQ(sizeof(TensorSpec), 48);
  EXPECT_EQ(sizeof(OperatorPlan), 216);
  EXPECT_EQ(sizeof(Redistribution), 120);
  EXPECT_EQ(sizeof(DistTensor), 72);
  EXPECT_EQ(sizeof(MeshCommunicator), 72);
  EXPECT_EQ(sizeof(TopkOptions), 8);
  EXPECT_EQ(sizeof(TopkResult), 144);
  EXPECT_EQ(sizeof(LayerNormOptions), 168);
  EXPECT_EQ(sizeof(cuda::Options), 1);
  EXPECT_EQ(sizeof(cuda::Device), 32);
  EXPECT_EQ(sizeof(cuda::Work), 32);
  EXPECT_EQ(sizeof(cuda::Communicator), 16);
}

}  // namespace
}  // namespace shoal
