// The aclnn operators of a mixture of experts. tests/moe checks the calls behind them, so these
// cases are small enough to work out by hand.
#include <aclnn/opdev/fp16_t.h>
#include <aclnnop/aclnn_moe_distribute_combine_v2.h>
#include <aclnnop/aclnn_moe_distribute_dispatch_v2.h>

#include "ascend/rig.hpp"

namespace shoal::test {
namespace {

template <class T, aclDataType type>
struct DeviceTensor : OnDevice<T> {
  DeviceTensor(const std::vector<T>& values, const std::vector<std::int64_t>& shape)
      : OnDevice<T>(values),
        handle(aclCreateTensor(shape.data(), shape.size(), type, nullptr, 0, ACL_FORMAT_ND, nullptr,
                               0, this->at(0))) {}
  ~DeviceTensor() { aclDestroyTensor(handle); }

  aclTensor* handle;
};

using Fp16 = std::vector<op::fp16_t>;
using Fp16Tensor = DeviceTensor<op::fp16_t, ACL_FLOAT16>;
using FloatTensor = DeviceTensor<float, ACL_FLOAT>;
using IntTensor = DeviceTensor<std::int32_t, ACL_INT32>;

// Rank 0 has the shared expert, and ranks 1 and 2 two experts each. Token t of rank r is
// {v, -v / 4} with v = 40 r + 4 t + 4. Rank 2's second token is masked.
struct MoeLayer {
  explicit MoeLayer(const Npu& npu)
      : npu(npu),
        x({40 * npu.rank + 4, -10 * npu.rank - 1, 40 * npu.rank + 8, -10 * npu.rank - 2}, {2, 2}),
        ids(npu.rank == 1 ? Ints{3, 1, 2, 3} : Ints{0, 2, 1, 0}, {2, 2}),
        mask({1, static_cast<std::uint8_t>(npu.rank != 2)}, {2}) {}

  aclnnStatus plan_dispatch(const aclTensor* rows) {
    return aclnnMoeDistributeDispatchV2GetWorkspaceSize(
        x.handle, ids.handle, smoothing, mask.handle, nullptr, name_of(npu.comm).data(), 3, rank,
        experts, "", 0, 0, 0, 1, 1, quant_mode, global_tokens, counts_type, "", rows, scales.handle,
        nullptr, by_expert.handle, by_source.handle, nullptr, nullptr, &workspace, &executor);
  }
  void dispatch(const aclTensor* rows) {
    ok(plan_dispatch(rows));
    ok(aclnnMoeDistributeDispatchV2(nullptr, workspace, executor, npu.stream));
  }

  const Npu& npu;
  Fp16Tensor x;
  IntTensor ids;
  DeviceTensor<std::uint8_t, ACL_BOOL> mask;
  Fp16Tensor expanded{Fp16(24, 7), {12, 2}};
  FloatTensor scales{std::vector(12, 0.0F), {12}};
  DeviceTensor<std::int64_t, ACL_INT64> by_expert{{-1, -1}, {2}};
  IntTensor by_source{Ints(6, -1), {6}};
  const aclTensor* smoothing = nullptr;
  std::int64_t rank = npu.rank;
  std::int64_t experts = 4;
  std::int64_t quant_mode = 0;
  std::int64_t global_tokens = 6;
  std::int64_t counts_type = 1;
  std::uint64_t workspace = 0;
  aclOpExecutor* executor = nullptr;
};

// The first element of each of a rank's rows.
const std::array<Ints, 3> first_elements{
    {{4, 8, 44, 48, 84}, {4, 8, 84, 8, 44}, {4, 48, 84, 44, 48}}};

TEST(AclnnMoe, DispatchesAndCombinesOnAStream) {
  Npus(3).on_threads([](const Npu& npu) {
    MoeLayer layer(npu);
    const FloatTensor weights({0.5F, 2, 4, 1}, {2, 2});
    const Fp16Tensor addend({1, 1, 1, 1}, {1, 2, 2});
    const Fp16Tensor out(Fp16(4), {2, 2});
    layer.dispatch(layer.expanded.handle);
    ok(aclnnMoeDistributeCombineV2GetWorkspaceSize(
        layer.expanded.handle, layer.ids.handle, nullptr, layer.by_source.handle, weights.handle,
        nullptr, layer.mask.handle, nullptr, nullptr, nullptr, nullptr, addend.handle,
        name_of(npu.comm).data(), 3, npu.rank, 4, "", 1, 0, 0, 1, 1, 0, 0, 0, 0, "", out.handle,
        &layer.workspace, &layer.executor));
    ok(aclnnMoeDistributeCombineV2(nullptr, layer.workspace, layer.executor, npu.stream));
    npu.synchronize();

    Fp16 rows;
    for (const int value : first_elements.at(npu.rank))
      rows.insert(rows.end(), {value, -value / 4});
    rows.resize(24, 7);
    EXPECT_TRUE(layer.expanded.read() == rows);
    const std::array<std::vector<std::int64_t>, 3> by_expert{{{5, -1}, {3, 2}, {3, 2}}};
    EXPECT_EQ(layer.by_expert.read(), by_expert.at(npu.rank));
    const std::array<Ints, 3> by_source{
        {{2, 4, 5, -1, -1, -1}, {2, 2, 3, 4, 5, 5}, {1, 2, 3, 3, 5, 5}}};
    EXPECT_EQ(layer.by_source.read(), by_source.at(npu.rank));
    // The experts change nothing, so a token is scaled by its weights and the shared expert's 1.
    const Fp16 x = layer.x.read();
    const float second = npu.rank == 2 ? 0 : 6;
    const Fp16 sums{3.5F * float{x[0]} + 1, 3.5F * float{x[1]} + 1, second * float{x[2]} + 1,
                    second * float{x[3]} + 1};
    EXPECT_TRUE(out.read() == sums);
  });
}

TEST(AclnnMoe, QuantisesWithEachExpertsScalesAndSumsItsCounts) {
  Npus(3).on_threads([](const Npu& npu) {
    MoeLayer layer(npu);
    const DeviceTensor<std::int8_t, ACL_INT8> codes(std::vector<std::int8_t>(24), {12, 2});
    const FloatTensor smoothing({1, 1, 2, 2, 4, 4, 8, 8, 16, 16}, {5, 2});
    layer.smoothing = smoothing.handle;
    layer.quant_mode = 2;
    layer.counts_type = 0;
    layer.dispatch(codes.handle);
    npu.synchronize();
    std::vector<std::int8_t> expected(24);
    std::vector<float> scales(12);
    for (std::size_t row = 0; row < 5; ++row) {
      const int factor = npu.rank == 0 ? 1 : (npu.rank == 1 ? 2 : 8) * (row < 3 ? 1 : 2);
      scales[row] = static_cast<float>(first_elements.at(npu.rank)[row] * factor) / 127;
      expected[2 * row] = 127;
      expected[2 * row + 1] = -32;
    }
    EXPECT_EQ(codes.read(), expected);
    EXPECT_EQ(layer.scales.read(), scales);
    EXPECT_EQ(layer.by_expert.read()[1], npu.rank == 0 ? -1 : 5);
  });
}

TEST(AclnnMoe, ReportsOneRanksShortOutputOnEveryRank) {
  Npus(3).on_threads([](const Npu& npu) {
    MoeLayer layer(npu);
    const Fp16Tensor too_short(Fp16(8), {4, 2});
    layer.dispatch(npu.rank == 1 ? too_short.handle : layer.expanded.handle);
    refused(aclrtSynchronizeStream(npu.stream), ACL_ERROR_INVALID_PARAM, {"on rank 1", "5 x 2"});
  });
}

TEST(AclnnMoe, NamesABadArgumentAndAChipsLimit) {
  const auto refuses = [](const Npu& npu, std::int64_t MoeLayer::*argument, int value,
                          Words words) {
    MoeLayer layer(npu);
    layer.*argument = value;
    refused(layer.plan_dispatch(layer.expanded.handle), ACLNN_ERR_PARAM_INVALID, words);
  };
  {
    const Npus npus(3);
    refuses(npus[0], &MoeLayer::rank, 1, {"epRankId is 1"});
    refuses(npus[0], &MoeLayer::experts, 5, {"moeExpertNum is 5"});
    refuses(npus[0], &MoeLayer::quant_mode, 1, {"quantMode is 1"});
    refuses(npus[0], &MoeLayer::quant_mode, 2, {"expandX is float16, but must be int8"});
    refuses(npus[0], &MoeLayer::global_tokens, 3, {"globalBs is 3"});
    refused(MoeLayer(npus[0]).plan_dispatch(nullptr), ACLNN_ERR_PARAM_NULLPTR, {"expandX"});
  }
  for (const auto& [chip, words] : {std::pair("Ascend910B", "at most 0 shared experts"),
                                    std::pair("Ascend910_93", "hidden sizes from 1024")}) {
    const Variable named("SHOAL_SOC", chip);
    const Npus npus(3);
    refuses(npus[0], &MoeLayer::experts, 4, {chip, words});
    refuses(npus[0], &MoeLayer::experts, 2048, {chip, "at most 1024 experts"});
  }
}

}  // namespace
}  // namespace shoal::test
