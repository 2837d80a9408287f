// A bad argument throws before anything is sent, and changes nothing.
#include <limits>
#include <numeric>
#include <span>

#include "support/ranks.hpp"

namespace shoal::test {
namespace {

using Sizes = std::vector<std::size_t>;
constexpr std::size_t huge = std::numeric_limits<std::size_t>::max();

#define EXPECT_REFUSED(call, ...) \
  EXPECT_TRUE(throws([&] { call; }, ErrorCode::invalid_argument, {__VA_ARGS__}))

// Only rank 0 makes bad calls. If one were counted or sent, the calls that follow would fail.
class BadArguments : public testing::Test {
 protected:
  BadArguments() { std::iota(data_.begin(), data_.end(), 0.0F); }

  void TearDown() override {
    for (std::size_t index = 0; index < data_.size(); ++index) ASSERT_EQ(data_[index], index);
    EXPECT_FALSE(world.error());
    in_parallel(2, [&](int rank) { check_works(ranks_[rank]); });
  }

  std::span<float> at(std::size_t offset, std::size_t count) {
    return std::span(data_).subspan(offset, count);
  }

  std::vector<float> data_ = std::vector<float>(100);
  const std::vector<Communicator> ranks_ = init_all(2, {.timeout = 5s});
  const Communicator& world = ranks_[0];
};

TEST_F(BadArguments, OverlapsOtherThanInPlaceAreRefused) {
  const Sizes counts = {4, 4};
  EXPECT_REFUSED(world.all_reduce(at(0, 8), at(1, 8)), "all_reduce", "overlap");
  EXPECT_REFUSED(world.all_reduce(at(7, 8), at(0, 8)), "overlap");
  EXPECT_REFUSED(world.reduce(at(0, 8), at(4, 8), 0), "overlap");
  EXPECT_REFUSED(world.broadcast(at(0, 8), at(4, 8), 0), "overlap");
  EXPECT_REFUSED(world.all_gather(at(4, 4), at(0, 8)), "overlap");
  EXPECT_REFUSED(world.all_gather(at(1, 4), at(0, 8)), "overlap");
  EXPECT_REFUSED(world.reduce_scatter(at(0, 8), at(4, 4)), "overlap");
  EXPECT_REFUSED(world.gather(at(4, 4), at(0, 8), 0), "overlap");
  EXPECT_REFUSED(world.scatter(at(0, 8), at(4, 4), 0), "overlap");
  EXPECT_REFUSED(world.all_to_all(at(0, 8), at(4, 8)), "overlap");
  EXPECT_REFUSED(world.all_gather_v(at(4, 4), at(0, 8), counts), "overlap");
  EXPECT_REFUSED(world.reduce_scatter_v(at(0, 8), counts, at(2, 4)), "overlap");
  EXPECT_REFUSED(world.all_to_all_v(at(0, 8), counts, at(1, 8), counts), "overlap");
  EXPECT_REFUSED(world.all_to_all_v(at(0, 10), counts, at(0, 10), Sizes({4, 6})));
}

TEST_F(BadArguments, BuffersThatDoNotFitEachOtherAreRefused) {
  std::vector<int> integers(8);
  EXPECT_REFUSED(world.all_reduce(at(0, 8), at(50, 9)), "8", "9");
  EXPECT_REFUSED(world.all_reduce(at(0, 8), integers), "float32", "int32");
  EXPECT_REFUSED(world.all_gather(at(0, 4), integers), "float32", "int32");
  EXPECT_REFUSED(world.reduce(at(0, 8), at(50, 7), 0), "7");
  EXPECT_REFUSED(world.broadcast(at(0, 8), at(50, 7), 0), "7");
  EXPECT_REFUSED(world.all_gather(at(0, 4), at(50, 7)), "7");
  EXPECT_REFUSED(world.reduce_scatter(at(0, 9), at(50, 4)), "9");
  EXPECT_REFUSED(world.gather(at(0, 4), at(50, 7), 0), "7");
  EXPECT_REFUSED(world.scatter(at(0, 7), at(50, 4), 0), "7");
  EXPECT_REFUSED(world.all_to_all(at(0, 7), at(50, 7)), "7");
  EXPECT_REFUSED(world.all_to_all(at(0, 8), at(50, 6)), "6");
}

TEST_F(BadArguments, NullPointersAndImpossibleCountsAreRefused) {
  const Output null(nullptr, 8, DataType::float32);
  const Output endless(data_.data(), huge / 4 + 2, DataType::float32);
  EXPECT_REFUSED(world.all_reduce(null, at(0, 8)), "null");
  EXPECT_REFUSED(world.all_reduce(at(0, 8), null), "null");
  EXPECT_REFUSED(world.send(null, 1), "null");
  EXPECT_REFUSED(world.recv(null, 1), "null");
  EXPECT_REFUSED(world.all_reduce(endless, endless));
  EXPECT_REFUSED(world.send(endless, 1));
  EXPECT_REFUSED(world.all_gather(Input(&data_[50], huge / 2 + 3, DataType::float32), at(0, 4)));
}

TEST_F(BadArguments, OperatorsThatATypeLacksAreRefused) {
  std::array<bool, 4> flags{};
  const Output unknown(data_.data(), 4, static_cast<DataType>(data_type_count));
  EXPECT_REFUSED(world.all_reduce(at(0, 4), at(0, 4), Reduce::bit_xor), "bit_xor", "float32");
  EXPECT_REFUSED(world.reduce_scatter(at(0, 4), at(8, 2), Reduce::bit_or), "bit_or", "float32");
  EXPECT_REFUSED(world.all_reduce(flags, flags, Reduce::avg), "avg", "bool");
  EXPECT_REFUSED(world.all_reduce(flags, flags, static_cast<Reduce>(reduce_count)));
  EXPECT_REFUSED(world.broadcast(unknown, 0));
  EXPECT_REFUSED(world.run(Call{.collective = static_cast<Collective>(collective_count)}));
}

TEST_F(BadArguments, RanksOutsideTheGroupAreRefused) {
  EXPECT_REFUSED(world.broadcast(at(0, 4), 2), "2");
  EXPECT_REFUSED(world.reduce(at(0, 4), at(0, 4), -1), "-1");
  EXPECT_REFUSED(world.gather(at(0, 4), at(8, 8), 5), "5");
  EXPECT_REFUSED(world.scatter(at(8, 8), at(0, 4), 5), "5");
  EXPECT_REFUSED(world.send(at(0, 4), 2), "2");
  EXPECT_REFUSED(world.send(at(0, 4), any_source));
  EXPECT_REFUSED(world.recv(at(0, 4), -2), "-2");
}

TEST_F(BadArguments, PartsThatDoNotFitAreRefused) {
  const Sizes counts = {4, 4};
  const auto gather_at = [&](const Sizes& offsets) {
    world.all_gather_v(at(0, 4), at(50, 10), {counts, offsets});
  };
  EXPECT_REFUSED(world.all_gather_v(at(0, 4), at(50, 12), Sizes({4, 4, 4})), "3");
  EXPECT_REFUSED(world.all_gather_v(at(0, 4), at(50, 12), Parts()));
  EXPECT_REFUSED(world.all_gather_v(at(0, 3), at(50, 8), counts), "3");
  EXPECT_REFUSED(world.all_gather_v(at(0, 4), at(50, 7), counts), "7");
  EXPECT_REFUSED(world.all_gather_v(at(0, 4), at(50, 8), Sizes({4, huge - 1})));
  EXPECT_REFUSED(gather_at({0}));
  EXPECT_REFUSED(gather_at({0, 7}));
  EXPECT_REFUSED(gather_at({0, huge - 1}));
  EXPECT_REFUSED(gather_at({2, 0}), "overlap");
  EXPECT_REFUSED(world.reduce_scatter_v(at(0, 8), counts, at(50, 3)), "3");
  EXPECT_REFUSED(world.all_to_all_v(at(0, 7), counts, at(50, 8), counts), "7");
  EXPECT_REFUSED(world.all_to_all_v(at(0, 8), counts, at(50, 8), Sizes({3, 4})), "3");
}

TEST_F(BadArguments, AsynchronousCallsStreamsAndBatchesRefuseAtOnce) {
  const Stream stream;
  EXPECT_REFUSED(world.async().all_reduce(at(0, 8), at(1, 8)), "overlap");
  EXPECT_REFUSED(stream.on(world).all_reduce(at(0, 8), at(1, 8)), "overlap");
  // The good half of a batch is not sent either.
  Batch batch;
  batch.send(at(0, 3), 1).send(at(0, 4), 7);
  EXPECT_REFUSED(world.run(batch), "7");
  EXPECT_REFUSED(world.async().run(batch), "7");
  EXPECT_REFUSED(stream.on(world).run(batch), "7");
  stream.synchronize();
}

TEST_F(BadArguments, ImpossibleGroupsAreRefused) {
  EXPECT_REFUSED(world.subgroup({}));
  EXPECT_REFUSED(world.subgroup({1}), "0");
  EXPECT_REFUSED(world.subgroup({0, 2}), "2");
  EXPECT_REFUSED(world.subgroup({0, -1}), "-1");
  EXPECT_REFUSED(world.subgroup({0, 1, 1}), "1");
  EXPECT_REFUSED(world.subgroup({0, 1}, {.algorithm = "rnig"}), "rnig", "ring", "nhr");
  EXPECT_REFUSED(world.split(0, 0, {.algorithm = "rnig"}), "rnig");
  EXPECT_REFUSED(world.subgroup({0, 1}, {.timeout = -1s}), "timeout");
}

TEST(Start, RefusesImpossibleArguments) {
  Folder store;
  EXPECT_REFUSED(init_all(0), "0");
  EXPECT_REFUSED(init_all(-3), "-3");
  EXPECT_REFUSED(init(make_root_info(), 2, 2), "2");
  EXPECT_REFUSED(init(make_root_info(), -1, 2), "-1");
  EXPECT_REFUSED(init(RootInfo{}, 0, 2), "root info");
  EXPECT_REFUSED(init(store, 0, 0), "0");
  EXPECT_REFUSED(init_subgroup(nullptr, store, {0, 1}, 2), "2");
  EXPECT_REFUSED(init_from_rank_table(store.path("absent.json"), 0), "absent.json");
}

TEST(Start, AMisspeltSettingListsWhatIsValid) {
  const std::array<const char*, 3> settings[] = {{"SHOAL_ALGORITHM", "rnig", "mesh, ring, rhd"},
                                                 {"SHOAL_TRANSPORT", "smh", "auto, shm"},
                                                 {"SHOAL_LOG", "verbose", "warn, info, debug"},
                                                 {"SHOAL_REPRODUCIBLE", "yes", "0, 1"},
                                                 {"SHOAL_TIMEOUT", "1O", "seconds"}};
  for (const auto& setting : settings) {
    setenv(setting[0], setting[1], 1);
    EXPECT_REFUSED(init(), setting[0], setting[1], setting[2]);
    EXPECT_REFUSED(init_all(2), setting[0], setting[1], setting[2]);
    unsetenv(setting[0]);
  }
}

TEST(Allocator, RefusesPointersThatAreNotItsOwn) {
  int local = 0;
  auto* memory = static_cast<std::byte*>(allocate(1000));
  deallocate(nullptr);
  EXPECT_REFUSED(deallocate(&local));
  EXPECT_REFUSED(deallocate(memory + 64));
  deallocate(memory);
  EXPECT_REFUSED(deallocate(memory));
  deallocate(allocate(0));
}

}  // namespace
}  // namespace shoal::test
