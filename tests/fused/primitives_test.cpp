// Which of oneDNN's primitives a product uses on each kind of processor, as a mock plays them.
#include <dlfcn.h>
#include <unistd.h>

#include "fused/mock_onednn.hpp"
#include "fused/scaled_cases.hpp"

namespace shoal::test {
namespace {

using Mock = MockOneDnn;
// Values of `dnnl_cpu_isa_t`.
constexpr unsigned avx512_isa = 0x27, amx_isa = 0x1fef;

// In a new program, since this one may have loaded the real library already.
void with_mock(unsigned isa, const char* implementation,
               const std::function<void(const Communicator&, Mock&)>& body) {
  const auto run = [&] {
    setenv("SHOAL_ONEDNN", MOCK_ONEDNN, 1);
    auto& mock = *static_cast<Mock*>(dlsym(dlopen(MOCK_ONEDNN, RTLD_NOW), "mock_onednn"));
    mock.isa = isa;
    mock.implementation = implementation;
    body(init_all(1).front(), mock);
    // A death test's own failures are not printed.
    const testing::TestResult& result =
        *testing::UnitTest::GetInstance()->current_test_info()->result();
    for (int i = 0; i < result.total_part_count(); ++i) std::cerr << result.GetTestPartResult(i);
    _exit(result.Failed() ? 1 : 0);
  };
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(run(), testing::ExitedWithCode(0), "");
}

void check_every_type(const Communicator& alone, Sizes sizes) {
  for (const DataType type : {DataType::float16, DataType::bfloat16, DataType::float32}) {
    for (const bool is_transposed : {false, true}) {
      check_matmul(alone, Collective::all_reduce, sizes, {type, false, is_transposed});
    }
  }
  for (std::uint64_t seed = 0; seed < 8; ++seed) {
    check_scaled_matmul(alone, Collective::all_gather, Int8Side::right, sizes, seed);
  }
  check_scaled_matmul(alone, Collective::all_gather, Int8Side::both, sizes, 1);
  check_int8_extremes(alone, 5, sizes.inner);
}

TEST(MatmulPrimitives, TakeEveryTypeWhereTheProcessorDoes) {
  with_mock(amx_isa, "brg_matmul:avx10_1_512_amx", [](const Communicator& alone, Mock& mock) {
    check_every_type(alone, {27, 64, 19});
    for (const int type : {Mock::f16, Mock::bf16, Mock::f32, Mock::u8}) {
      EXPECT_GE(mock.executed[type], 2) << type;
    }
    EXPECT_EQ(mock.rounded, 2);
    // Sums of several tiles must not be rounded in between.
    check_matmul(alone, Collective::all_reduce, {9, 16416, 2}, {DataType::bfloat16});
    EXPECT_EQ(mock.rounded, 2);
    check_int8_extremes(alone, 5, 2112);
  });
}

TEST(MatmulPrimitives, AreMadeOnceForEachShape) {
  with_mock(amx_isa, "brg_matmul:avx10_1_512_amx", [](const Communicator& alone, Mock& mock) {
    const auto multiply = [&](std::size_t rows) {
      check_matmul(alone, Collective::all_reduce, {rows, 32, 3}, {DataType::bfloat16});
    };
    for (const std::size_t rows : {20, 21, 20, 21}) multiply(rows);
    EXPECT_EQ(mock.created, 2);
    // Only those that were used last are kept.
    for (std::size_t rows = 22; rows < 122; ++rows) multiply(rows), multiply(20);
    EXPECT_EQ(mock.created, 102);
    multiply(21);
    EXPECT_EQ(mock.created, 103);
  });
}

TEST(MatmulPrimitives, AreNotNeededForAShapeThatOneDnnRefuses) {
  with_mock(amx_isa, "brg_matmul:avx10_1_512", [](const Communicator& alone, Mock& mock) {
    mock.refused_inner = 37;
    check_every_type(alone, {27, 37, 19});
    EXPECT_EQ(mock.created, 0);
  });
}

TEST(MatmulPrimitives, OfAmxGetRaggedRowsOnlyWithATransposedMatrix) {
  with_mock(amx_isa, "brg_matmul:avx10_1_512_amx", [](const Communicator& alone, Mock& mock) {
    for (const bool is_transposed : {false, true}) {
      check_matmul(alone, Collective::all_reduce, {27, 36, 19},
                   {DataType::bfloat16, false, is_transposed});
      EXPECT_EQ(mock.executed[Mock::bf16], is_transposed ? 1 : 0);
    }
  });
}

TEST(MatmulPrimitives, AreNeverReferenceImplementations) {
  with_mock(amx_isa, "ref:any", [](const Communicator& alone, Mock& mock) {
    check_every_type(alone, {27, 64, 19});
    check_int8_extremes(alone, 5, 2112);
    EXPECT_EQ(mock.created, 0);
  });
}

TEST(MatmulPrimitives, NeitherEmulateBfloat16NorSaturate) {
  with_mock(avx512_isa, "gemm:jit", [](const Communicator& alone, Mock& mock) {
    check_every_type(alone, {27, 64, 19});
    check_int8_extremes(alone, 5, 2112);
    EXPECT_EQ(mock.executed[Mock::bf16], 0);
    EXPECT_GT(mock.executed[Mock::u8], 0);
  });
}

}  // namespace
}  // namespace shoal::test
