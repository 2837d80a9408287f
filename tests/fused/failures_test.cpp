// Fused calls refuse bad arguments by name, and fail as plain ones do.
#include <unistd.h>

#include <cmath>

#include "fused/cases.hpp"

namespace shoal::test {
namespace {

using Floats32 = std::vector<float>;

TEST(FusedArguments, AreRefusedByNameAndChangeNothing) {
  on_threads(2, [](const Communicator& world) {
    Floats32 two(2);
    Floats32 four(4);
    Floats32 more(4);
    Floats32 six(6);
    std::vector<double> wide(4);
    const std::span all(six);
    const auto refuses = [](const char* words, const std::function<void()>& call) {
      EXPECT_TRUE(throws(call, ErrorCode::invalid_argument, {words}));
    };
    refuses("all_gather_add: the addend has 6 elements, but needs 2 x 2",
            [&] { world.all_gather_add(two, six, four); });
    refuses("the input is float32, but the sum is float64",
            [&] { world.all_gather_add(two, four, wide); });
    refuses("the gather output has 6", [&] { world.all_gather_add(two, four, more, six); });
    refuses("the addend is null",
            [&] { world.all_gather_add(two, Input(nullptr, 4, DataType::float32), four); });
    refuses("the sum and the gather output overlap",
            [&] { world.all_gather_add(two, four, more, more); });
    refuses("must be the same buffer",
            [&] { world.all_gather_add(two, all.first(4), all.last(4)); });
    refuses("this rank's part",
            [&] { world.all_gather_add(all.subspan(1, 2), four, four, all.first(4)); });

    refuses("no whole number of rows of 4",
            [&] { world.all_reduce_add_rms_norm(six, six, four, 0, six); });
    refuses("epsilon is nan", [&] { world.all_reduce_add_rms_norm(four, four, two, NAN, more); });
    refuses("is float64, but must be float16, bfloat16 or float32",
            [&] { world.all_reduce_add_rms_norm(wide, wide, wide, 0, wide); });
    refuses("the output and the weight overlap",
            [&] { world.all_reduce_add_rms_norm(four, four, more, 0, more); });

    refuses("matmul_reduce_scatter: 3 rows do not divide among 2 ranks", [&] {
      world.matmul_reduce_scatter({six, four, 3, 2, 2}, more);
    });
    refuses("the right matrix has 6 elements, but needs 2 x 2", [&] {
      world.matmul_all_reduce({four, six, 2, 2, 2}, more);
    });
    refuses("the bias has 6", [&] {
      world.matmul_all_reduce({four, four, 2, 2, 2, true, six}, more);
    });
    refuses("the output and the left matrix overlap", [&] {
      world.matmul_all_reduce({four, more, 2, 2, 2}, four);
    });
    refuses("was a size negative?", [&] {
      world.all_gather_matmul({four, more, static_cast<std::size_t>(-1), 2, 2}, six);
    });
    const Fusion fusion;
    refuses("no such fusion",
            [&] { world.run({.collective = Collective::send, .fusion = &fusion}); });
    check_all_gather_add(world, 5, {});
  });
}

TEST(FusedArguments, OfAScaledProductAreRefusedByName) {
  const Communicator alone = init_all(1).front();
  const std::vector<std::int8_t> codes(4);
  const std::vector<BFloat16> halves(4);
  std::vector<int> integers(4);
  const Floats32 two(2), three(3), four(4);
  Floats32 out(4);
  const auto refuses = [&](const char* words, Matmul matmul, Input Matmul::*field, Input value) {
    matmul.*field = value;
    EXPECT_TRUE(throws([&] { alone.matmul_all_reduce(matmul, out); }, ErrorCode::invalid_argument,
                       {words}));
  };
  const Matmul floats{four, four, 2, 2, 2}, int8{codes, codes, 2, 2, 2};
  const Matmul mixed{
      .left = four, .right = codes, .rows = 2, .inner = 2, .columns = 2, .antiquant_scale = two};
  refuses("is int32, but must be float16, bfloat16, float32 or int8", floats, &Matmul::left,
          integers);
  refuses("scale needs two int8 matrices", floats, &Matmul::row_scale, two);
  refuses("scale needs two int8 matrices", mixed, &Matmul::column_scale, two);
  refuses("needs a float left matrix and an int8 right one", floats, &Matmul::antiquant_scale, two);
  refuses("needs a float left matrix and an int8 right one", int8, &Matmul::antiquant_offset, two);
  refuses("so it needs an antiquant scale", mixed, &Matmul::antiquant_scale, {});
  refuses("the input is int8, but the right matrix is float32", int8, &Matmul::right, four);
  refuses("the row scale has 3 elements, but needs 1 or 2", int8, &Matmul::row_scale, three);
  refuses("the antiquant offset has 3 elements", mixed, &Matmul::antiquant_offset, three);
  refuses("the row scale is bfloat16, but must be float32", int8, &Matmul::row_scale,
          std::span(halves).first(2));
  refuses("the column scale is int32", int8, &Matmul::column_scale, std::span(integers).first(2));
  refuses("the column scale is null", int8, &Matmul::column_scale, {nullptr, 2, DataType::float32});
  refuses("the bias is int8, but must be int32", int8, &Matmul::bias, std::span(codes).first(2));
  refuses("the bias is int32", mixed, &Matmul::bias, std::span(integers).first(2));
  refuses("the addend must have the output's type, float32", int8, &Matmul::addend, halves);
  refuses("the addend has 3 elements, but needs 2 x 2", floats, &Matmul::addend, three);
  refuses("the output and the addend overlap", floats, &Matmul::addend, out);
  refuses("the output and the row scale overlap", int8, &Matmul::row_scale, std::span(out).last(2));
  const std::vector<std::int8_t> too_long(131072);
  refuses("more than 131071 terms could overflow", {too_long, {}, 1, too_long.size(), 1},
          &Matmul::right, too_long);
  EXPECT_TRUE(throws([&] { alone.matmul_all_reduce(int8, integers); }, ErrorCode::invalid_argument,
                     {"the output is int32, but must be float16"}));
}

TEST(FusedMismatch, OfRowScalesThatOnlyOneRankGathersIsAnError) {
  NEED_ONEDNN();
  on_threads(2, [](const Communicator& world) {
    const std::vector<std::int8_t> codes(4);
    const Floats32 scales(world.rank() == 0 ? 2 : 0);
    Floats32 out(8);
    EXPECT_TRUE(throws(
        [&] {
          world.all_gather_matmul({codes, codes, 2, 2, 2, false, {}, scales}, out);
        },
        ErrorCode::mismatch, {"12 x int8", "4 x int8"}));
  });
}

TEST(FusedMismatch, WithAPlainCallIsNamed) {
  on_threads(2, [](const Communicator& world) {
    const Floats32 part(3);
    Floats32 whole(6);
    EXPECT_TRUE(throws(
        [&] {
          world.rank() == 0 ? world.all_gather(part, whole)
                            : world.all_gather_add(part, whole, whole);
        },
        ErrorCode::mismatch, {"3 x float32 (fused with add)"}));
  });
}

TEST(FusedMismatch, OfTheRowLengthIsNamedThoughTheCountsAgree) {
  on_threads(2, [](const Communicator& world) {
    Floats32 data(60'000);
    const Floats32 weight(world.rank() == 0 ? 300 : 20'000);
    EXPECT_TRUE(throws([&] { world.all_reduce_add_rms_norm(data, data, weight, 0, data); },
                       ErrorCode::mismatch, {"in rows of 300", "in rows of 20000"}));
  });
}

TEST(FusedDeath, SurvivorsNameTheKilledRank) {
  NEED_ONEDNN();
  Job(3, [](const Job::Self& self) {
    const Communicator world = self.join();
    world.barrier();
    if (self.rank == 1) self.die();
    const Floats32 in(90'000);
    Floats32 out(in.size());
    EXPECT_TRUE(throws(
        [&] {
          world.matmul_all_reduce({in, in, 300, 300, 300}, out);
        },
        ErrorCode::peer_died, {"rank 1"}));
  }).finish();
}

TEST(FusedLeaving, IsNoFaultWhileAPeerOnlyComputes) {
  NEED_ONEDNN();
  on_processes(2, [](const Communicator& world) {
    const std::size_t columns = world.rank() == 0 ? 1 : 6000;
    const Floats32 left(std::size_t{1100} * 300, 1);
    const Floats32 right(300 * columns, 2);
    Floats32 out(2200 * columns);
    world.async().all_gather_matmul({left, right, 1100, 300, columns}, out).wait();
    EXPECT_EQ(std::count(out.begin(), out.end(), 600), out.size());
  });
}

[[noreturn]] void multiply_without_onednn() {
  setenv("SHOAL_ONEDNN", "libabsent.so", 1);
  const Communicator alone = init_all(1).front();
  const Floats32 in(1);
  Floats32 out(1);
  try {
    alone.matmul_all_reduce({in, in, 1, 1, 1}, out);
  } catch (const Error& error) {
    std::fputs(error.what(), stderr);
    alone.all_gather_add(in, in, out);
    _exit(error.code() == ErrorCode::unsupported && !has_matmul() ? 0 : 1);
  }
  _exit(2);
}

// In a new program, since this one may have loaded the library already.
TEST(FusedMatmul, SaysSoWithoutOneDnn) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(multiply_without_onednn(), testing::ExitedWithCode(0),
              "matmul_all_reduce needs oneDNN: libabsent.so.*libdnnl");
}

}  // namespace
}  // namespace shoal::test
