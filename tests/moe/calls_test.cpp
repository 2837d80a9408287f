// Route, dispatch and combine on real ranks: in every form, with bad arguments, and with a death.
#include <deque>
#include <thread>

#include "moe/cases.hpp"
#include "support/ranks.hpp"

namespace shoal::test {
namespace {

void run_random_cases(const Communicator& world, int count) {
  for (int seed = 0; seed < count; ++seed) {
    MoeRank(MoeCase::random(100 * world.size() + seed, world.size()), world.rank()).run(world);
    // The channels serve other collectives in between.
    std::vector<int> ones(seed * 701, 1);
    world.all_reduce(ones, ones);
    ASSERT_EQ(ones, std::vector(ones.size(), world.size()));
  }
}

TEST(Moe, IsRightForAnyRanksExpertsAndTokens) {
  for (const int size : {1, 2, 3, 5}) {
    on_threads(size, [](const Communicator& world) { run_random_cases(world, 15); });
  }
  on_processes(4, [](const Communicator& world) { run_random_cases(world, 15); });
}

TEST(Moe, MovesManyRowsAndRowsLongerThanAnyMessage) {
  on_processes(2, [](const Communicator& world) {
    MoeRank({.tokens = {150, 41}, .hidden = 1031, .top_k = 4}, world.rank()).run(world);
    MoeRank({.tokens = {2, 1}, .hidden = 140'001, .top_k = 3}, world.rank()).run(world);
  });
}

TEST(Moe, QueuesCallsBehindTheirRoute) {
  on_threads(3, [](const Communicator& world) {
    const Stream stream;
    std::deque<MoeRank> cases;
    std::vector<Handle> handles;
    if (world.rank() == 1) std::this_thread::sleep_for(20ms);
    for (int seed = 0; seed < 6; ++seed) {
      MoeRank& each = cases.emplace_back(MoeCase::random(seed, 3), world.rank());
      if (seed % 2 == 0) {
        each.route(stream.on(world));
        each.dispatch(stream.on(world));
        each.combine(stream.on(world));
      } else {
        handles.push_back(each.route(world.async()));
        handles.push_back(each.dispatch(world.async()));
        handles.push_back(each.combine(world.async()));
      }
    }
    stream.synchronize();
    for (const Handle& handle : handles) handle.wait();
    for (const MoeRank& each : cases) each.check();
  });
}

TEST(Moe, ReusesARoutingForOtherRowsAndAfterOtherRoutes) {
  on_threads(3, [](const Communicator& world) {
    MoeCase spec{.tokens = {5, 9, 2}};
    MoeRank first(spec, world.rank());
    first.run(world);
    MoeRank(MoeCase::random(1, 3), world.rank()).run(world);
    spec.hidden = 77;
    spec.type = DataType::float32;
    MoeRank second(spec, world.rank());
    second.routing = first.routing;
    second.dispatch(world);
    second.combine(world);
    second.check();
    MoeRank third(MoeCase::random(2, 3), world.rank());
    third.routing = first.routing;
    third.run(world);
    // A copy keeps its routing, whatever becomes of the original.
    first.combine(world);
    first.check();
  });
}

TEST(Moe, AddsToItsOutputInPlace) {
  on_threads(2, [](const Communicator& world) {
    Routing routing;
    world.route({std::vector{0, 1}, 1, 2}, {2}, routing);
    const std::vector rows(2, 1.0F + static_cast<float>(world.rank()));
    std::vector out{100.0F};
    world.combine(routing, rows, std::vector{1.0F, 10.0F}, out, 1, out);
    EXPECT_EQ(out[0], 121);
  });
}

// Each rank has one token of two floats, which chooses the rank's own expert. So no row moves.
struct Arguments {
  explicit Arguments(int rank) : ids{rank} {}

  void make_calls(const Communicator& world, const Routing* other = nullptr) {
    Routing routing;
    world.route({ids, 1, top_k, mask}, experts, routing);
    world.dispatch(other != nullptr ? *other : routing, tokens, rows, hidden, quantization);
    world.combine(routing, expert_rows, weights, out, 2);
  }

  std::vector<int> ids;
  std::size_t top_k = 1;
  Input mask;
  Experts experts{3};
  std::size_t hidden = 2;
  std::vector<float> memory = std::vector<float>(8);
  Input tokens{&memory[0], 2, DataType::float32};
  Output rows{&memory[2], 2, DataType::float32};
  Input expert_rows = rows;
  Input weights{&memory[4], 1, DataType::float32};
  Output out{&memory[6], 2, DataType::float32};
  RowQuantization quantization;
};

TEST(Moe, RefusesOneRanksBadArgumentOnAllAndGoesOn) {
  using A = Arguments;
  const struct {
    void (*spoil)(A&);
    const char* words;
  } faults[] = {
      {[](A& a) { a.ids = {3}; }, "on rank 2, token 0 chose expert 3, which is out of range"},
      {[](A& a) { a.ids = {-1}; }, "on rank 2, token 0 chose expert -1"},
      {[](A& a) {
         a.ids = {0, 0};
       },
       "`ids` has 2 elements, but needs 1 x 1"},
      {[](A& a) { a.mask = a.tokens; }, "the mask has 2 elements"},
      {[](A& a) { a.experts.count = 6; }, "rank 2 passed the top 1 of 6 experts, but rank 0"},
      {[](A& a) { a.top_k = 2; }, "rank 2 passed the top 2 of 3 experts"},
      {[](A& a) { a.experts.shared_ranks = 1; }, "with 1 shared on 1 ranks"},
      {[](A& a) { a.hidden = 1; }, "rank 2 passed rows of 1 x float32"},
      {[](A& a) { a.tokens.type = DataType::float16; }, "rank 2 passed rows of 2 x float16"},
      {[](A& a) { a.quantization.format = Quantization::fp8; }, "quantised to fp8, but rank 0"},
      {[](A& a) { a.tokens.count = 4; }, "`tokens` has 4 elements, but needs 1 x 2"},
      {[](A& a) { a.rows.count = 1; }, "`rows` has 1 elements, but needs 1 x 2"},
      {[](A& a) { a.rows.data = nullptr; }, "`rows` is null"},
      {[](A& a) { a.rows.data = &a.memory[1]; }, "the rows and the tokens overlap"},
      {[](A& a) { a.expert_rows.count = 0; }, "`rows` has 0 elements"},
      {[](A& a) { a.weights.type = DataType::int32; }, "`weights` is int32, but must be float32"},
      {[](A& a) { a.out.data = &a.memory[3]; }, "overlap"},
  };
  on_processes(3, [&](const Communicator& world) {
    for (const auto& [spoil, words] : faults) {
      Arguments arguments(world.rank());
      if (world.rank() == 2) spoil(arguments);
      EXPECT_TRUE(throws([&] { arguments.make_calls(world); }, std::nullopt, {words}));
    }
    MoeRank({.tokens = {3, 4, 5}}, world.rank()).run(world);
  });
}

TEST(Moe, RefusesBadExpertsAndTheWrongRouting) {
  on_threads(3, [](const Communicator& world) {
    const auto refuses = [&](Experts experts, const Routing* routing, const char* words) {
      Arguments arguments(world.rank());
      arguments.experts = experts;
      return throws([&] { arguments.make_calls(world, routing); }, std::nullopt, {words});
    };
    EXPECT_TRUE(refuses({0}, nullptr, "there must be 1 to"));
    EXPECT_TRUE(refuses({3, 3}, nullptr, "0 to 2 of the 3 ranks"));
    EXPECT_TRUE(refuses({3, 2, 0}, nullptr, "do not divide among 0 shared experts"));
    Routing routing;
    EXPECT_TRUE(refuses({3}, &routing, "the routing is empty"));
    world.route({std::vector{0}, 1, 1}, {3}, routing);
    EXPECT_TRUE(refuses({3}, world.rank() == 1 ? &routing : nullptr, "the routing of call #"));
    world.subgroup({0, 1, 2}).route({std::vector{0}, 1, 1}, {3}, routing);
    EXPECT_TRUE(refuses({3}, &routing, "belongs to another communicator"));
  });
}

TEST(Moe, RefusesTheRoutingOfAnotherJob) {
  Routing kept;
  on_threads(1, [&](const Communicator& world) { world.route({std::vector{0}, 1, 1}, {3}, kept); });
  on_threads(3, [&](const Communicator& world) {
    const auto call = [&] { Arguments(world.rank()).make_calls(world, &kept); };
    EXPECT_TRUE(throws(call, ErrorCode::invalid_argument, {"another communicator"}));
  });
}

TEST(Moe, ARefusalEndsOnlyItsOwnAsynchronousCall) {
  on_threads(2, [](const Communicator& world) {
    Routing routing;
    const std::vector ids{world.rank() * 9};
    std::vector one{1};
    const Handle refused = world.async().route({ids, 1, 1}, {2}, routing);
    const Handle next = world.async().all_reduce(one, one);
    next.wait();
    EXPECT_EQ(one[0], 2);
    EXPECT_TRUE(throws([&] { refused.wait(); }, ErrorCode::invalid_argument, {"route #1"}));
    EXPECT_EQ(routing.rows(), 0);
  });
}

TEST(Moe, NamesAnotherCallThatAPeerMakesInstead) {
  for (const bool is_plain : {false, true}) {
    on_processes(2, [&](const Communicator& world) {
      MoeRank data({.tokens = {3, 4}}, world.rank());
      data.route(world);
      std::vector<int> numbers(100'000);
      const auto call = [&] {
        if (world.rank() == 0) return data.dispatch(world);
        is_plain ? world.all_reduce(numbers, numbers) : data.combine(world);
      };
      EXPECT_TRUE(
          throws(call, ErrorCode::mismatch, {"dispatch", is_plain ? "all_reduce" : "combine"}));
    });
  }
}

TEST(Moe, SurvivorsNameARankThatDiesAndGoOn) {
  Job(3, [](const Job::Self& self) {
    const Communicator world = self.join();
    MoeRank data({.tokens = {300, 300, 300}, .hidden = 512}, self.rank);
    data.route(world);
    if (self.rank == 1) self.die();
    EXPECT_TRUE(throws([&] { data.combine(world); }, ErrorCode::peer_died, {"rank 1 died"}));
    const Communicator rest = world.shrink();
    MoeRank({.tokens = {3, 4}}, rest.rank()).run(rest);
  }).finish();
}

}  // namespace
}  // namespace shoal::test
