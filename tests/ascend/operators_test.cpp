// The aclnn operators. tests/fused checks their arithmetic, so the values here are small and exact.
#include <aclnn/opdev/fp16_t.h>
#include <aclnnop/aclnn_all_gather_add.h>
#include <aclnnop/aclnn_all_gather_matmul.h>
#include <aclnnop/aclnn_matmul_all_reduce.h>
#include <aclnnop/aclnn_matmul_reduce_scatter.h>

#include "ascend/rig.hpp"

namespace shoal::test {
namespace {

using Shape = std::vector<std::int64_t>;
using Halves = std::vector<op::fp16_t>;
constexpr int wrong = ACLNN_ERR_PARAM_INVALID;

// Small integers that differ with the seed.
Halves halves(int seed, std::size_t count) {
  Halves values(count);
  for (std::size_t index = 0; index < count; ++index) {
    values[index] = static_cast<int>((index * index + 3 * seed + index / 7) % 7) - 3;
  }
  return values;
}

// A float16 tensor, one element into its storage.
struct HalfTensor {
  explicit HalfTensor(const Shape& shape, int seed = 0, const Shape& strides = {},
                      aclDataType type = ACL_FLOAT16)
      : count(std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies())),
        storage([&] {
          Halves values = halves(seed, count);
          values.insert(values.begin(), 99);
          return values;
        }()) {
    const std::int64_t stored = count + 1;
    handle = aclCreateTensor(shape.data(), shape.size(), type,
                             strides.empty() ? nullptr : strides.data(), 1, ACL_FORMAT_ND, &stored,
                             1, storage);
  }
  ~HalfTensor() { aclDestroyTensor(handle); }
  operator const aclTensor*() const { return handle; }
  Halves read() const {
    const Halves all = storage.read();
    return {all.begin() + 1, all.end()};
  }

  std::int64_t count;
  OnDevice<op::fp16_t> storage;
  aclTensor* handle;
};

// The results of an operator's first phase.
struct Phases {
  void finish(aclnnStatus (*second)(void*, std::uint64_t, aclOpExecutor*, aclrtStream),
              const Npu& npu) const {
    ok(second(nullptr, workspace, executor, npu.stream));
    npu.synchronize();
  }
  std::uint64_t workspace = 99;
  aclOpExecutor* executor = nullptr;
};

Halves gathered_halves(int ranks, std::size_t count) {
  Halves all;
  for (int rank = 0; rank < ranks; ++rank) {
    const Halves part = halves(rank, count);
    all.insert(all.end(), part.begin(), part.end());
  }
  return all;
}

void check_all_gather_add(const Npu& npu, Shape shape, bool keeps_gather) {
  const HalfTensor a(shape, npu.rank);
  shape[0] *= npu.size;
  const HalfTensor b(shape, 5 + npu.rank);
  const HalfTensor c(shape);
  const HalfTensor gather(shape, 2);
  Phases phases;
  ok(aclnnAllGatherAddGetWorkspaceSize(a, b, name_of(npu.comm).data(), npu.size, c,
                                       keeps_gather ? gather.handle : nullptr, &phases.workspace,
                                       &phases.executor));
  ok(aclDestroyTensor(a));
  refused(aclnnAllGatherAdd(nullptr, 0, phases.executor, npu.comm), wrong, {"stream"});
  phases.finish(aclnnAllGatherAdd, npu);
  Halves expected = gathered_halves(npu.size, a.count);
  EXPECT_TRUE(gather.read() == (keeps_gather ? expected : halves(2, gather.count)));
  const Halves addend = b.read();
  for (std::size_t index = 0; index < expected.size(); ++index) expected[index] += addend[index];
  EXPECT_TRUE(c.read() == expected);
  refused(aclnnAllGatherAdd(nullptr, 0, phases.executor, npu.stream), wrong, {"executor"});
}

TEST(Aclnn, AllGatherAddTakesAnyShapeAndNumberOfRanks) {
  for (const int size : {1, 3}) {
    Npus(size).on_threads([](const Npu& npu) {
      for (const Shape& shape : {Shape{5}, Shape{0, 4}, Shape{3, 7, 11}}) {
        for (const bool keeps_gather : {false, true})
          check_all_gather_add(npu, shape, keeps_gather);
      }
    });
  }
}

// Of matrices with 5 and 4 columns. `right` holds its transpose if asked.
Halves product_of(const Halves& left, const Halves& right, bool transposed, const Halves& bias) {
  Halves product(left.size() / 5 * 4);
  for (std::size_t index = 0; index < product.size(); ++index) {
    const std::size_t column = index % 4;
    double total = bias[column];
    for (std::size_t inner = 0; inner < 5; ++inner) {
      total +=
          left[index / 4 * 5 + inner] * right[transposed ? column * 5 + inner : inner * 4 + column];
    }
    product[index] = total;
  }
  return product;
}

void check_products(const Npu& npu, bool transposed) {
  const std::string name = name_of(npu.comm);
  const HalfTensor x1({6, 5}, npu.rank);
  const HalfTensor x2({5, 4}, 4, transposed ? Shape{1, 5} : Shape{4, 1});
  const HalfTensor bias({4}, 2);
  const aclTensor* const given = transposed ? nullptr : bias.handle;
  const Halves added = transposed ? Halves(4) : bias.read();
  const HalfTensor gather({18, 5});
  const HalfTensor tall({18, 4});
  Phases phases;
  ok(aclnnAllGatherMatmulGetWorkspaceSize(x1, x2, given, name.c_str(), 0, 0, 1, tall, gather,
                                          &phases.workspace, &phases.executor));
  refused(aclnnMatmulAllReduce(nullptr, 0, phases.executor, npu.stream), wrong,
          {"AllGatherMatmul"});
  phases.finish(aclnnAllGatherMatmul, npu);
  const Halves products = product_of(gathered_halves(3, 30), x2.read(), transposed, added);
  EXPECT_TRUE(gather.read() == gathered_halves(3, 30) && tall.read() == products);

  Halves total(24);
  for (std::size_t index = 0; index < products.size(); ++index)
    total[index % 24] += products[index];
  const HalfTensor part({2, 4});
  ok(aclnnMatmulReduceScatterGetWorkspaceSize(x1, x2, given, name.c_str(), "sum", 0, 1, part,
                                              &phases.workspace, &phases.executor));
  phases.finish(aclnnMatmulReduceScatter, npu);
  EXPECT_TRUE(part.read() ==
              Halves(total.begin() + 8 * npu.rank, total.begin() + 8 * npu.rank + 8));
  const HalfTensor batch({2, 3, 5}, npu.rank);
  const HalfTensor whole({2, 3, 4});
  ok(aclnnMatmulAllReduceGetWorkspaceSize(batch, x2, given, name.c_str(), "sum", 0, 1, whole,
                                          &phases.workspace, &phases.executor));
  phases.finish(aclnnMatmulAllReduce, npu);
  EXPECT_TRUE(whole.read() == total);
}

TEST(Aclnn, MatrixProductsTakeABiasAndATransposedView) {
  if (!has_matmul()) GTEST_SKIP() << "oneDNN cannot be loaded";
  Npus(3).on_threads([](const Npu& npu) {
    for (const bool transposed : {false, true}) check_products(npu, transposed);
  });
}

TEST(Aclnn, TheFirstPhaseRefusesWhatIsWrong) {
  const Npus npus(2);
  std::string name = name_of(npus[0].comm);
  const HalfTensor a({2, 4});
  const HalfTensor b({4, 4});
  const HalfTensor c({4, 4});
  Phases phases;
  const auto add = [&](const aclTensor* x, const aclTensor* y, const aclTensor* z, char* group,
                       std::int64_t ranks = 2) {
    return aclnnAllGatherAddGetWorkspaceSize(x, y, group, ranks, z, nullptr, &phases.workspace,
                                             &phases.executor);
  };
  char* const group = name.data();
  for (const int code :
       {add(nullptr, b, c, group), add(a, nullptr, c, group), add(a, b, nullptr, group),
        add(a, b, c, nullptr), aclnnAllGatherAdd(nullptr, 0, nullptr, nullptr),
        aclnnAllGatherAddGetWorkspaceSize(a, b, group, 2, c, nullptr, nullptr, nullptr)}) {
    refused(code, ACLNN_ERR_PARAM_NULLPTR, {"null"});
  }
  refused(add(a, a, c, group), wrong, {"b has the shape [2, 4]", "[4, 4]"});
  refused(add(HalfTensor({2, 4}, 0, {}, ACL_INT16), b, c, group), wrong, {"a is int16"});
  refused(add(a, b, HalfTensor({4, 4}, 0, {}, ACL_BF16), group), wrong, {"cOut is bfloat16"});
  refused(add(a, HalfTensor({4, 4}, 0, {1, 4}), c, group), wrong, {"contiguous"});
  refused(add(a, b, c, group, 3), wrong, {"rankSize"});
  refused(add(a, b, c, std::string("nobody").data()), wrong, {"nobody"});
  refused(add(static_cast<aclTensor*>(npus[0].stream), b, c, group), wrong, {"not a valid tensor"});
  const HalfTensor overlong({4, 4}, 0, {}, ACL_FLOAT);
  refused(add(HalfTensor({2, 4}, 0, {}, ACL_FLOAT), overlong, overlong, group), wrong,
          {"allocation"});
  const auto reduce = [&](const aclTensor* x2, const char* op) {
    return aclnnMatmulReduceScatterGetWorkspaceSize(b, x2, nullptr, group, op, 0, 1, a,
                                                    &phases.workspace, &phases.executor);
  };
  refused(reduce(c, "max"), wrong, {"sum"});
  refused(reduce(a, "sum"), wrong, {"x2 has the shape"});
  EXPECT_EQ(phases.executor, nullptr);

  const std::int64_t negative = -1;
  EXPECT_EQ(
      aclCreateTensor(&negative, 1, ACL_FLOAT, nullptr, 0, ACL_FORMAT_ND, nullptr, 0, nullptr),
      nullptr);
  EXPECT_TRUE(contains(aclGetRecentErrMsg(), {"aclCreateTensor", "[-1]"}));
  EXPECT_EQ(HalfTensor({1}, 0, {}, static_cast<aclDataType>(5)).handle, nullptr);
}

TEST(Chips, KeepAllGatherAddToItsOneCase) {
  const auto plan = [](int ranks, std::int64_t rows, aclDataType type) {
    const Npus npus(ranks);
    const HalfTensor whole({rows * ranks, 256}, 0, {}, type);
    Phases phases;
    return aclnnAllGatherAddGetWorkspaceSize(HalfTensor({rows, 256}, 0, {}, type), whole,
                                             name_of(npus[0].comm).data(), ranks, whole, nullptr,
                                             &phases.workspace, &phases.executor);
  };
  {
    const Variable chip("SHOAL_SOC", "Ascend950");
    refused(plan(2, 240, ACL_FLOAT16), wrong, {"Ascend950", "no AllGatherAdd"});
  }
  const Variable chip("SHOAL_SOC", "Ascend910_93");
  refused(plan(1, 240, ACL_FLOAT16), wrong, {"2 ranks"});
  refused(plan(2, 8, ACL_FLOAT16), wrong, {"[240, 256]"});
  refused(plan(2, 240, ACL_BF16), wrong, {"float16"});
  Npus(2).on_threads([](const Npu& npu) { check_all_gather_add(npu, {240, 256}, true); });
}

TEST(Fp16, ConvertsAsTheLibraryDoesAndComputesInItsOwnPrecision) {
  static_assert(sizeof(op::fp16_t) == 2);
  for (unsigned bits = 0; bits <= 0xFFFF; ++bits) {
    Float16 theirs;
    op::fp16_t ours;
    theirs.bits = ours.val = bits;
    const auto value = static_cast<float>(theirs);
    ASSERT_TRUE(std::isnan(value) ? std::isnan(ours) : ours == value) << bits;
    if (!std::isfinite(value)) continue;
    ++theirs.bits;
    const float tie = value / 2 + static_cast<float>(theirs) / 2;
    for (const float near : {value, tie, std::nextafter(tie, 0.0F), std::nextafter(tie, 2 * tie)}) {
      ASSERT_EQ(op::fp16_t(near).val, Float16(near).bits) << near;
    }
  }
  const op::fp16_t large = 2048;
  const op::fp16_t one = 1.0;
  EXPECT_TRUE(large + one == 2048 && large + 1.0F == 2049 && large - one == 2047);
  EXPECT_TRUE(-one < one && large / large == one && std::isinf(large * large));
  EXPECT_TRUE(op::fp16_t(65519) == 65504 && std::isinf(op::fp16_t(65520)));
}

}  // namespace
}  // namespace shoal::test
