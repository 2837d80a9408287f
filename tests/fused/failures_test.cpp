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
