// Every algorithm's plans are proved, and a plan with one wrong flag is not.
#include <gmock/gmock.h>

#include <algorithm>
#include <functional>
#include <map>
#include <tuple>
#include <utility>

#include "algorithms/registry.hpp"
#include "plan_verifier.hpp"

namespace shoal::detail::test {
namespace {

using HostList = std::vector<int>;  // Each rank's host. All zeros for one host.

// One lane of one algorithm, lowered for every rank.
struct Lowered {
  Lowered(const Algorithm& algorithm, Schedule (*build)(RankInfo), const HostList& layout, int root,
          int partial_width)
      : expected{algorithm.collective, root, algorithm.keeps_rank_order()},
        hosts(std::ranges::max(layout) == 0 ? HostList{} : layout),
        name(std::string(to_string(algorithm.collective)) + " by " + algorithm.name() + ", root " +
             std::to_string(root) + ", hosts " + testing::PrintToString(layout)) {
    expected.marks_partials = partial_width != 0;
    for (int rank = 0; rank < std::ssize(layout); ++rank) {
      const RankInfo info{rank, static_cast<int>(layout.size()), root, hosts};
      plans.emplace_back(build(info), info, 0, 4096, partial_width);
    }
  }
  std::optional<Violation> verify() const { return verify_plans(expected, plans, hosts); }

  ExpectedResult expected;
  HostList hosts;
  std::string name;
  std::vector<Plan> plans;
};

// With every root for up to five ranks, and otherwise with three.
void for_each_lowering(const std::vector<HostList>& layouts,
                       const std::function<void(Lowered&)>& visit) {
  for (const HostList& layout : layouts) {
    const int ranks = static_cast<int>(layout.size());
    for (const Algorithm& algorithm : all_algorithms()) {
      if (!algorithm.serves(ranks)) continue;
      if (algorithm.needs_hosts() && std::ranges::max(layout) == 0) continue;
      if (algorithm.needs_one_host() && std::ranges::max(layout) != 0) continue;
      const int stride = !has_root(algorithm.collective) ? ranks : ranks <= 5 ? 1 : (ranks - 1) / 2;
      for (int root = 0; root < ranks; root += stride) {
        for (const auto build : {algorithm.build, algorithm.build_second}) {
          for (const int width : {0, 2}) {
            if (build == nullptr || (width != 0 && !algorithm.has_partials())) continue;
            Lowered lowered(algorithm, build, layout, root, width);
            visit(lowered);
          }
        }
      }
    }
  }
}

void expect_all_proved(const std::vector<HostList>& layouts) {
  std::map<std::string, int> uses;
  for_each_lowering(layouts, [&](const Lowered& lowered) {
    const auto violation = lowered.verify();
    EXPECT_FALSE(violation) << lowered.name << ": " << violation->message;
    for (const Plan& plan : lowered.plans) {
      for (const LoweredStep& step : plan.steps) {
        uses["zero-copy out of place only"] += step.zero_copy[0] && !step.zero_copy[1];
        uses["zero-copy in place"] += step.zero_copy[1];
        uses["final"] += step.is_final;
        uses["sendrecv"] += step.is_sendrecv;
        uses["forwarding"] += step.forwards_result;
        uses["reading ahead"] +=
            step.paired_send >= 0 && !plan.steps[step.paired_send].forwards_result;
      }
    }
  });
  // A planner that set no flag would pass the proof.
  for (const auto& [flag, count] : uses) EXPECT_GT(count, 0) << flag;
}

TEST(Plans, AreProvedOnOneHost) {
  std::vector<HostList> layouts;
  for (const int ranks : {1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 16}) layouts.emplace_back(ranks, 0);
  expect_all_proved(layouts);
}

TEST(Plans, AreProvedOnEveryLayoutOfUpToFourRanksAndOnLargerOnes) {
  std::vector<HostList> layouts{{0}};
  for (std::size_t next = 0; layouts[next].size() < 4; ++next) {
    for (int host = 0; host <= std::ranges::max(layouts[next]) + 1; ++host) {
      layouts.push_back(HostList(layouts[next]));
      layouts.back().push_back(host);
    }
  }
  layouts.insert(
      layouts.end(),
      {{0, 1, 2, 1, 1}, {0, 0, 1, 1, 2, 2}, {0, 0, 0, 0, 1, 1, 1, 1}, {0, 1, 1, 2, 0, 3, 2, 1, 3}});
  expect_all_proved(layouts);
}

// Changes one step of one rank's plan. False if that would change nothing.
using Mutation = std::function<bool(Plan& plan, int index)>;

bool set(bool& flag) { return !std::exchange(flag, true); }

// Tries the mutation on every step in turn. `reasons` must each be given for some rejection.
void expect_all_rejected(const Mutation& mutate, const std::vector<std::string>& reasons) {
  std::map<std::string, int> counts;
  for_each_lowering({{0, 0}, {0, 0, 0}, {0, 1, 0, 1}}, [&](Lowered& lowered) {
    if (lowered.expected.root != 0) return;
    for (Plan& plan : lowered.plans) {
      for (int index = 0; index < std::ssize(plan.steps); ++index) {
        const auto before =
            std::tuple(plan.steps, plan.last_writes, plan.posts, plan.is_plain, plan.uses_scratch);
        if (!mutate(plan, index)) continue;
        const auto violation = lowered.verify();
        std::tie(plan.steps, plan.last_writes, plan.posts, plan.is_plain, plan.uses_scratch) =
            before;
        ASSERT_TRUE(violation) << lowered.name << ": step " << index << " of rank "
                               << &plan - lowered.plans.data();
        EXPECT_EQ(violation->defect, Defect::wrong_flag) << violation->message;
        for (const std::string& reason : reasons) {
          counts[reason] += violation->message.find(reason) != std::string::npos;
        }
      }
    }
  });
  for (const std::string& reason : reasons) EXPECT_GT(counts[reason], 0) << reason;
}

TEST(PlanVerifierRejects, EveryOtherFinalWrite) {
  expect_all_rejected([](Plan& plan, int index) { return set(plan.steps[index].is_final); },
                      {"writes no output", "reads what was written as final"});
}

TEST(PlanVerifierRejects, EveryOtherSendrecv) {
  expect_all_rejected([](Plan& plan, int index) { return set(plan.steps[index].is_sendrecv); },
                      {"no send to one peer", "no reply in its round"});
}

TEST(PlanVerifierRejects, EveryOtherLastWrite) {
  const auto move_or_drop = [](Plan& plan, int index) {
    int& last = plan.last_writes[plan.steps[index].slices.first];
    last = last == index ? -1 : index;
    return true;
  };
  expect_all_rejected(move_or_drop, {"wrong last writes"});
}

TEST(PlanVerifierRejects, EveryOtherForwardedResult) {
  expect_all_rejected([](Plan& plan, int index) { return set(plan.steps[index].forwards_result); },
                      {"follows no reduction"});
  const auto pair_and_forward = [](Plan& plan, int index) {
    if (index == 0 || !set(plan.steps[index].forwards_result)) return false;
    plan.steps[index - 1].paired_send = index;
    return true;
  };
  expect_all_rejected(pair_and_forward, {"no plain write from one peer", "no plain sendrecv"});
}

// The paired send would then be prefilled from the next pass's output.
TEST(PlanVerifierRejects, APairedSendThatLosesItsForwarding) {
  const auto clear = [](Plan& plan, int index) {
    return std::exchange(plan.steps[index].forwards_result, false);
  };
  expect_all_rejected(clear, {"prefilled for another pass"});
}

// Pairs each write with the `nth` send to the same peers.
Mutation pair_with_send(int nth) {
  return [nth](Plan& plan, int index) {
    LoweredStep& write = plan.steps[index];
    for (int send = 0, seen = 0; !write.sends && send < std::ssize(plan.steps); ++send) {
      if (!plan.steps[send].sends || plan.steps[send].peers != write.peers) continue;
      if (seen++ == nth) return std::exchange(write.paired_send, send) != send;
    }
    return false;
  };
}

TEST(PlanVerifierRejects, EveryOtherPairedSend) {
  expect_all_rejected(pair_with_send(0), {"no plain sendrecv", "comes between"});
  expect_all_rejected(pair_with_send(1), {"comes between"});
}

// Lowers the steps that `build` gives each of two ranks.
Lowered by_hand(Collective collective, Schedule (*build)(RankInfo)) {
  return {{collective, Family::ring, "by hand", build}, build, {0, 0}, 0, 0};
}

void expect_rejected(const Lowered& lowered, Defect defect, const char* words) {
  const auto violation = lowered.verify();
  ASSERT_TRUE(violation) << "accepted, in spite of: " << words;
  EXPECT_EQ(violation->defect, defect) << violation->message;
  EXPECT_THAT(violation->message, testing::HasSubstr(words));
}

// Each rank copies its input to `buffer`, sends that, and reduces the two ranks' data.
template <BufferKind buffer>
Schedule send_a_copy(RankInfo info) {
  ScheduleBuilder steps(1);
  steps.next_round();
  steps.copy({}, input, {buffer});
  steps.copy({}, {buffer}, peer(1 - info.rank));
  steps.reduce({}, {info.rank == 0 ? input : peer(0), info.rank == 1 ? input : peer(1)}, output,
               /*completes=*/true);
  return steps.finish();
}

TEST(PlanVerifierRejects, ReadingAheadInWhatTheNextPassHasYetToWrite) {
  const auto read_ahead = [](Schedule (*build)(RankInfo)) {
    Lowered lowered = by_hand(Collective::all_reduce, build);
    EXPECT_FALSE(lowered.verify());
    lowered.plans[0].steps[2].paired_send = 1;
    return lowered;
  };
  expect_rejected(read_ahead(send_a_copy<BufferKind::output>), Defect::wrong_flag,
                  "prefilled before its source was written");
  expect_rejected(read_ahead(send_a_copy<BufferKind::scratch>), Defect::wrong_flag,
                  "reads ahead in the scratch");
}

// Each rank reduces one slice and sends it back. `extra` says what else it does with the result.
enum class Extra { nothing, reads_it_again, sends_input_instead };
template <Extra extra>
Schedule reduce_and_reply(RankInfo info) {
  const int other = 1 - info.rank;
  ScheduleBuilder steps(2);
  steps.next_round();
  steps.copy({other}, input, peer(other));
  steps.reduce({info.rank}, {peer(other), input}, output, /*completes=*/true);
  steps.next_round();
  steps.copy({extra == Extra::sends_input_instead ? other : info.rank},
             extra == Extra::sends_input_instead ? input : output, peer(other));
  steps.copy({other}, peer(other), output);
  if (extra == Extra::reads_it_again) steps.copy({info.rank}, output, scratch);
  return steps.finish();
}

TEST(PlanVerifierRejects, ForwardingAResultThatIsReadAgainOrIsNotWhatIsSent) {
  const auto forward = [](Schedule (*build)(RankInfo)) {
    Lowered lowered = by_hand(Collective::all_reduce, build);
    lowered.plans[0].steps[1].paired_send = 2;
    lowered.plans[0].steps[2].forwards_result = true;
    return lowered;
  };
  EXPECT_FALSE(forward(reduce_and_reply<Extra::nothing>).verify());
  EXPECT_FALSE(by_hand(Collective::all_reduce, reduce_and_reply<Extra::reads_it_again>).verify());
  expect_rejected(forward(reduce_and_reply<Extra::reads_it_again>), Defect::wrong_flag,
                  "only to be forwarded");
  expect_rejected(forward(reduce_and_reply<Extra::sends_input_instead>), Defect::wrong_flag,
                  "other than its result");
}

// In place, each rank overwrites its input before it sends it. Out of place the early read is
// right.
Schedule overwrite_before_sending(RankInfo info) {
  ScheduleBuilder steps(1);
  steps.next_round();
  steps.copy({}, input, scratch);
  steps.copy({}, scratch, output);
  steps.copy({}, input, peer(1 - info.rank));
  steps.reduce({}, {peer(1 - info.rank), input}, output, /*completes=*/true);
  return steps.finish();
}

TEST(PlanVerifierRejects, ReadingAheadInInputThatIsOverwrittenInPlace) {
  Lowered lowered = by_hand(Collective::all_reduce, overwrite_before_sending);
  ASSERT_EQ(lowered.plans[0].steps[3].paired_send, 2);
  // Otherwise the first pass would already be rejected, for reading back a final write.
  for (Plan& plan : lowered.plans) plan.steps[1].is_final = false;
  expect_rejected(lowered, Defect::wrong_flag, "prefilled before its source was written");
}

// The planner is cautious here, so some other zero-copy sends are safe too. But none is safe if
// this rank then overwrites the source without having received anything in a later round.
TEST(PlanVerifierRejects, EveryZeroCopySendThatIsOverwrittenInItsRound) {
  std::map<std::pair<bool, bool>, int> rejections;  // By whether in place, and whether split.
  for_each_lowering({{0, 0}, {0, 0, 0}, {0, 1, 0, 1}}, [&](Lowered& lowered) {
    // Otherwise the proof of a post would find the fault first.
    for (Plan& plan : lowered.plans) plan.posts = {};
    if (lowered.expected.root != 0 || lowered.expected.collective == Collective::barrier) return;
    for (Plan& plan : lowered.plans) {
      for (auto send = plan.steps.begin(); send != plan.steps.end(); ++send) {
        for (const bool in_place : {false, true}) {
          if (!send->sends || !set(send->zero_copy[in_place])) continue;
          const auto violation = lowered.verify();
          send->zero_copy[in_place] = false;
          const auto overwrites = [&](const LoweredStep& write) {
            const bool aliased =
                in_place && send->buffer == BufferKind::input && write.buffer == BufferKind::output;
            return !write.sends && !write.peers.empty() && write.round == send->round &&
                   write.slices.first == send->slices.first &&
                   (aliased || write.buffer == send->buffer);
          };
          EXPECT_TRUE(violation || std::none_of(send, plan.steps.end(), overwrites))
              << lowered.name;
          if (!violation) continue;
          EXPECT_EQ(violation->defect, Defect::hazard) << violation->message;
          ++rejections[{in_place, send->remote}];
        }
      }
    }
  });
  EXPECT_EQ(rejections.size(), 4);
}

// This also shows that every post is as early as it can be, unless a zero-copy send is in the way.
TEST(PlanVerifierRejects, AnEarlierPost) {
  for (const int in_place : {0, 1}) {
    const auto advance_post = [&](Plan& plan, int index) {
      auto& posts = plan.posts[in_place];
      const auto post = std::ranges::find(posts, index, &PostedReceive::write);
      if (post == posts.end() || post->before == 0) return false;
      const LoweredStep& passed = plan.steps[--post->before];
      const bool is_certain = passed.sends || passed.peers.empty() ||
                              std::ranges::count(passed.peers, plan.steps[index].peers[0]) != 0;
      if (!is_certain) ++post->before;
      std::ranges::stable_sort(posts, {}, &PostedReceive::before);
      return is_certain;
    };
    std::vector<std::string> reasons = {"takes the message that was posted for another"};
    if (in_place != 0) reasons.emplace_back("reads where a message may have landed");
    expect_all_rejected(advance_post, reasons);
  }
}

// Rank 1 copies its input into another slice of the scratch, from which it goes to rank 0.
Schedule gather_through_scratch(RankInfo info) {
  ScheduleBuilder steps(2, /*gathers=*/true);
  steps.next_round();
  if (info.rank == 0) {
    steps.copy({1}, peer(1), scratch);
    steps.reduce({0}, {input, slice_of(scratch, 1)}, output, /*completes=*/true);
  } else {
    steps.copy({1}, slice_of(input, 0), scratch);
    steps.copy({1}, scratch, peer(0));
  }
  steps.next_round();
  info.rank == 0 ? steps.copy({0}, output, peer(1)) : steps.copy({0}, peer(0), output);
  return steps.finish();
}

TEST(Plans, PostNothingOverASliceThatAGatheringStepHasYetToRead) {
  Lowered lowered({Collective::all_reduce, Family::ring, "by hand", gather_through_scratch},
                  gather_through_scratch, {0, 1}, 0, 0);
  EXPECT_FALSE(lowered.verify());
  EXPECT_EQ(std::exchange(lowered.plans[1].posts[1].at(0).before, 0), 1);
  expect_rejected(lowered, Defect::wrong_flag, "reads where a message may have landed");
}

TEST(PlanVerifierRejects, APostForAnyOtherStep) {
  const auto add_post = [](Plan& plan, int index) {
    plan.posts[0].push_back({index, index});
    std::ranges::stable_sort(plan.posts[0], {}, &PostedReceive::before);
    return true;
  };
  expect_all_rejected(add_post, {"no copy from a remote peer", "a second post"});
}

TEST(PlanVerifierRejects, AWrongTransportOrKernel) {
  const auto flip = [](bool LoweredStep::*flag) {
    return [flag](Plan& plan, int index) {
      plan.steps[index].*flag ^= true;
      return true;
    };
  };
  expect_all_rejected(flip(&LoweredStep::remote), {"wrong transport"});
  expect_all_rejected(flip(&LoweredStep::reduces), {"wrong kernel"});
}

TEST(PlanVerifierRejects, AWrongClaimToBePlainOrToNeedNoScratch) {
  expect_all_rejected([](Plan& plan, int) { return set(plan.is_plain); }, {"is not plain"});
  expect_all_rejected([](Plan& plan, int) { return std::exchange(plan.uses_scratch, false); },
                      {"no scratch"});
}

}  // namespace
}  // namespace shoal::detail::test
