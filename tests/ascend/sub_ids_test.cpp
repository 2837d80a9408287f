// Members that give a sub-communicator different ids, and members that only seem to.
#include <thread>

#include "ascend/rig.hpp"

namespace shoal::test {
namespace {

constexpr int mismatch_code = ACL_ERROR_RT_PARAM_INVALID;
// Longer than it takes to report a mismatch.
constexpr auto lateness = 3700ms;

HcclComm sub_of_all(const Npu& npu, std::uint64_t id, const std::string& name = "") {
  std::vector<std::uint32_t> members(npu.size);
  std::iota(members.begin(), members.end(), 0);
  HcclCommConfig config = config_named(name);
  HcclComm parent = npu.comm;
  HcclComm sub = nullptr;
  ok(HcclCreateSubCommConfig(&parent, npu.size, members.data(), id, npu.rank, &config, &sub));
  return sub;
}

void check_is_refused(const Npu& npu, HcclComm sub, Words words) {
  ok(HcclBarrier(sub, npu.stream));
  refused(aclrtSynchronizeStreamWithTimeout(npu.stream, 30'000), mismatch_code, words);
  ok(HcclCommDestroy(sub));
}

void one_member_differs_and_all_try_again() {
  Npus(3).on_threads([](const Npu& npu) {
    check_is_refused(npu, sub_of_all(npu, npu.rank == 2 ? 4711 : 815), {"id 4711", "id 815"});
    HcclComm again = sub_of_all(npu, 9);
    check_all_reduce(again, npu.stream, {0, 1, 2});
    ok(HcclCommDestroy(again));
  });
}

void every_member_differs() {
  Npus(4).on_threads([](const Npu& npu) {
    check_is_refused(npu, sub_of_all(npu, 100 + npu.rank),
                     {"id " + std::to_string(100 + npu.rank)});
  });
}

void names_differ() {
  Npus(2).on_threads([](const Npu& npu) {
    check_is_refused(npu, sub_of_all(npu, 1, npu.rank == 0 ? "ebb" : "flow"), {"ebb", "flow"});
  });
}

void one_thread_acts_for_both() {
  const Npus npus(2);
  const std::array subs{sub_of_all(npus[0], 31), sub_of_all(npus[1], 32)};
  for (const Npu& npu : npus) ok(HcclBarrier(subs[npu.rank], npu.stream));
  for (const Npu& npu : npus) {
    refused(aclrtSynchronizeStreamWithTimeout(npu.stream, 30'000), mismatch_code,
            {"id 31", "id 32"});
    ok(HcclCommDestroy(subs[npu.rank]));
  }
}

// Rank 1 is late for the group that rank 0 waits in, and has a call under way in the other.
void a_late_member_has_another_order() {
  Npus(2).on_threads([](const Npu& npu) {
    HcclComm first = sub_of_all(npu, 1 + npu.rank);
    aclrtStream other_stream = new_stream();
    ok(HcclBarrier(first, other_stream));
    npu.rank == 0 ? ok(aclrtSynchronizeStream(other_stream))
                  : std::this_thread::sleep_for(lateness);
    HcclComm second = sub_of_all(npu, 2 - npu.rank);
    ok(HcclBarrier(second, npu.stream));
    npu.synchronize();
    ok(aclrtSynchronizeStream(other_stream));
    for (HcclComm sub : {first, second}) ok(HcclCommDestroy(sub));
  });
}

// Ranks 0 and 1 are blocked in different groups, but each has made both. They wait for rank 2.
void both_groups_lack_a_late_member() {
  Npus(3).on_threads([](const Npu& npu) {
    if (npu.rank == 2) std::this_thread::sleep_for(lateness);
    const std::array subs{sub_of_all(npu, 1), sub_of_all(npu, 2)};
    const std::array streams{npu.stream, new_stream()};
    for (const int index : {0, 1}) ok(HcclBarrier(subs[index], streams[index]));
    for (const int index : {0, 1}) ok(aclrtSynchronizeStream(streams[(index + npu.rank) % 2]));
    for (HcclComm sub : subs) ok(HcclCommDestroy(sub));
  });
}

// Rank 1 is blocked in a group that rank 0 has not made, but it waits for rank 2.
void a_third_member_is_late() {
  on_threads(3, [](const Communicator& world) {
    const auto group = [&](std::uint64_t id) { return world.subgroup({0, 1, 2}, {.id = id}); };
    std::array number{world.rank()};
    if (world.rank() == 0) group(1).recv(number, 1);
    if (world.rank() == 1) {
      group(2).recv(number, 2);
      group(1).send(number, 0);
    }
    if (world.rank() == 2) {
      std::this_thread::sleep_for(lateness);
      group(2).send(number, 1);
    }
    EXPECT_EQ(number[0], 2);
  });
}

// As PyTorch's groups are. Each rank has a thread for each group, and one of those starts late.
void groups_without_ids_are_made_by_late_threads() {
  on_threads(2, [](const Communicator& world) {
    in_parallel(2, [&](int thread) {
      if (thread != world.rank()) std::this_thread::sleep_for(lateness);
      world.subgroup({0, 1}, {.name = std::to_string(thread)}).barrier();
    });
  });
}

// Each case takes seconds of waiting, so they run side by side.
void run_side_by_side(const std::vector<void (*)()>& cases) {
  in_parallel(static_cast<int>(cases.size()), [&](int index) { cases[index](); });
}

TEST(SubCommunicatorIds, AreNamedIfTheyDiffer) {
  run_side_by_side({one_member_differs_and_all_try_again, every_member_differs, names_differ,
                    one_thread_acts_for_both});
}

TEST(SubCommunicatorIds, MayComeLateOrInAnotherOrder) {
  run_side_by_side({a_late_member_has_another_order, both_groups_lack_a_late_member,
                    a_third_member_is_late, groups_without_ids_are_made_by_late_threads});
}

}  // namespace
}  // namespace shoal::test
