// The verifier is worth only what it rejects.
#include <gmock/gmock.h>

#include <algorithm>
#include <map>

#include "jobs.hpp"

namespace shoal::detail::test {
namespace {

using C = Collective;

Step copy(StepOperand from, StepOperand to, int round = 0, const Slices& slices = {}) {
  return {round, slices, {from}, {to}};
}

Step sum(std::vector<StepOperand> sources, StepOperand to, bool completes, int round = 0) {
  return {round, {}, std::move(sources), {to}, completes};
}

Schedules by_hand(const std::vector<std::vector<Step>>& ranks, int slices = 1) {
  Schedules schedules;
  for (const auto& steps : ranks) schedules.push_back({slices, /*rounds=*/2, steps});
  return schedules;
}

Schedules registered(Collective collective, const char* name, int ranks) {
  return schedules_of(find_algorithm(collective, name), ranks);
}

// Each rank's steps are a send and a reduction.
Schedules one_shot(int ranks) { return registered(C::all_reduce, "mesh one-shot", ranks); }

std::vector<bool> all_zero_copy(const Schedule& schedule, bool /*in_place*/) {
  std::vector<bool> all(schedule.steps.size(), true);
  return all;
}

void expect_proved(const ExpectedResult& expected, const Schedules& schedules) {
  const auto violation = verify(expected, schedules);
  EXPECT_FALSE(violation) << violation->message;
}

void expect_defect(const ExpectedResult& expected, const Schedules& schedules, Defect defect,
                   const char* words) {
  const auto violation = verify(expected, schedules);
  ASSERT_TRUE(violation) << "accepted, in spite of: " << words;
  EXPECT_EQ(violation->defect, defect) << violation->message;
  EXPECT_THAT(violation->message, testing::HasSubstr(words));
}

TEST(VerifierRejects, MalformedSchedules) {
  const std::pair<const char*, void (*)(Schedule&)> cases[] = {
      {"number of slices", [](Schedule& s) { s.slices = 2; }},
      {"number of rounds", [](Schedule& s) { s.rounds = 2; }},
      {"out of range", [](Schedule& s) { s.steps[1].round = 1; }},
      {"do not exist", [](Schedule& s) { s.steps[0].slices.first = 1; }},
      {"do not exist", [](Schedule& s) { s.steps[0].slices.count = 0; }},
      {"lacks a source", [](Schedule& s) { s.steps[1].sources.clear(); }},
      {"lacks a source", [](Schedule& s) { s.steps[1].destinations.clear(); }},
      {"is a send", [](Schedule& s) { s.steps[0].sources = {peer(0)}; }},
      {"is a send", [](Schedule& s) { s.steps[0].destinations.push_back(output); }},
      {"is a write", [](Schedule& s) { s.steps[1].destinations.push_back(peer(0)); }},
      {"not another rank", [](Schedule& s) { s.steps[0].destinations[0] = peer(1); }},
      {"not another rank", [](Schedule& s) { s.steps[0].destinations[0] = peer(3); }},
      {"a peer twice", [](Schedule& s) { s.steps[1].sources.push_back(peer(0)); }}};
  for (const auto& [words, damage] : cases) {
    Schedules schedules = one_shot(3);
    damage(schedules[1]);
    expect_defect({C::all_reduce}, schedules, Defect::malformed, words);
  }
  expect_defect({C::all_reduce}, {}, Defect::malformed, "the root");
  expect_defect({C::all_reduce}, by_hand({{}, {}}, 3), Defect::malformed, "more slices than ranks");
  expect_defect({C::all_gather}, one_shot(3), Defect::malformed, "one slice for each rank");
  expect_defect({C::broadcast}, one_shot(3), Defect::malformed, "has no operator");
  expect_defect({C::all_reduce}, by_hand({{copy(input, output, 0, {0, 2, 2})}, {}}, 2),
                Defect::malformed, "a slice twice");
  expect_defect({C::all_reduce}, by_hand({{copy(input, output, 1), copy(input, output, 0)}}),
                Defect::malformed, "out of order");
}

TEST(VerifierRejects, UsingMemoryThatIsNotTheRanksToUse) {
  const Defect defect = Defect::forbidden_access;
  expect_defect({C::all_reduce}, by_hand({{sum({input}, input, true)}}), defect,
                "writes the input");
  expect_defect({C::reduce}, one_shot(2), defect, "rank 1 (round 0) uses slice 0 of the output");
  expect_defect({C::broadcast}, by_hand({{copy(input, output)}, {copy(input, output)}}), defect,
                "rank 1 (round 0) uses slice 0 of the input");
  expect_defect({C::all_gather}, registered(C::all_to_all, "mesh", 2), defect,
                "slice 1 of the input");
  expect_defect({C::reduce_scatter}, registered(C::all_reduce, "ring", 2), defect,
                "slice 1 of the output");
  expect_defect({C::gather}, registered(C::all_gather, "mesh", 2), defect, "of the output");
  expect_defect({C::scatter, 1}, registered(C::scatter, "mesh", 2), defect, "of the input");
}

TEST(VerifierRejects, MessagesWhoseEndsDisagree) {
  const Step keep = copy(input, output);
  const Step send = copy(input, peer(1));
  expect_proved({C::broadcast}, by_hand({{keep, send}, {copy(peer(0), output)}}));
  expect_defect({C::broadcast}, by_hand({{keep, send, send}, {copy(peer(0), output)}}),
                Defect::unmatched_message, "sends 2 messages to rank 1, which receives 1");
  expect_defect({C::broadcast}, by_hand({{keep}, {copy(peer(0), output)}}),
                Defect::unmatched_message, "sends 0 messages");
  expect_defect({C::broadcast}, by_hand({{keep, send}, {copy(peer(0), output, 1)}}),
                Defect::wrong_round, "is received by step 0 of rank 1 (round 1)");
  expect_defect({C::broadcast},
                by_hand({{copy(input, peer(1), 0, {0, 2})}, {copy(peer(0), output, 0, {1, 2})}}, 2),
                Defect::wrong_slices, "other slices");
  expect_defect({C::all_to_all}, registered(C::all_gather, "mesh", 3), Defect::wrong_slices,
                "other slices");
}

TEST(VerifierRejects, RanksThatAllReceiveBeforeTheySend) {
  Schedules schedules = one_shot(2);
  for (Schedule& each : schedules) std::swap(each.steps[0], each.steps[1]);
  expect_defect({C::all_reduce}, schedules, Defect::deadlock, "to hear from rank 1");
}

TEST(VerifierRejects, WhatNeedsASecondSlot) {
  const auto steps = [](StepOperand other) {
    return std::vector{copy(input, other), copy(input, other), copy(other, scratch),
                       copy(other, scratch)};
  };
  expect_defect({C::barrier}, by_hand({steps(peer(1)), steps(peer(0))}), Defect::deadlock,
                "to send to rank 1");
}

TEST(VerifierRejects, ReadingWhatOnlyTheNextPassWouldFindWritten) {
  expect_defect({C::all_reduce}, by_hand({{sum({scratch}, output, true), copy(input, scratch)}}),
                Defect::unwritten_read, "slice 0 of the scratch");
}

TEST(VerifierRejects, WrongResults) {
  Schedules twice = one_shot(3);
  twice[2].steps[1].sources.push_back(input);
  expect_defect({C::all_reduce}, twice, Defect::repeated_addend, "counts rank 2 twice");
  expect_defect({C::reduce}, by_hand({{copy(input, output)}, {}}), Defect::wrong_result,
                "only 1 of 2 contributions");
  expect_defect({C::broadcast}, by_hand({{copy(input, output)}, {}}), Defect::wrong_result,
                "rank 1's output is never written");
  Schedules own = registered(C::all_to_all, "mesh", 2);
  own[0].steps.push_back(copy(input, output, 0, {1}));
  expect_defect({C::all_to_all}, own, Defect::wrong_result, "comes from rank 0, not rank 1");
}

TEST(VerifierRejects, AnAverageThatDividesNeverEarlyOrTwice) {
  const Defect defect = Defect::wrong_completion;
  Schedules never = one_shot(2);
  never[1].steps[1].completes = false;
  expect_defect({C::all_reduce}, never, defect, "is never completed");
  Schedules early = registered(C::reduce, "ring", 3);
  early[2].steps[0].completes = true;
  expect_defect({C::reduce}, early, defect, "only 2 of 3 contributions");
  Schedules twice = one_shot(2);
  twice[0].steps.push_back(sum({output}, output, true));
  expect_defect({C::all_reduce}, twice, defect, "a completed sum");
}

TEST(VerifierRejects, ReductionsInAnotherOrder) {
  const ExpectedResult in_order{C::reduce, 0, /*keeps_rank_order=*/true};
  const auto with_root = [](const std::vector<Step>& steps) {
    return by_hand({steps, {copy(input, peer(0))}, {copy(input, peer(0))}});
  };
  expect_proved(in_order, with_root({sum({input, peer(1), peer(2)}, output, true)}));
  // The second has the right order, but would round 16-bit floats twice.
  for (const Schedules& each : {with_root({sum({input, peer(2), peer(1)}, output, true)}),
                                with_root({sum({input, peer(1)}, scratch, false),
                                           sum({scratch, peer(2)}, output, true)})}) {
    expect_proved({C::reduce}, each);
    expect_defect(in_order, each, Defect::rank_order, "rank order");
  }
  // A partial result that is marked as one keeps its bits, but only as the first operand.
  ExpectedResult marked = in_order;
  marked.marks_partials = true;
  expect_proved(marked, with_root({sum({input, peer(1)}, accumulator, false),
                                   sum({accumulator, peer(2)}, output, true)}));
  expect_defect(marked,
                with_root({sum({peer(1), peer(2)}, accumulator, false),
                           sum({input, accumulator}, output, true)}),
                Defect::rank_order, "left fold");
  Schedules gathered = registered(C::reduce, "hierarchical gather", 3);
  expect_proved(in_order, gathered);
  std::swap(gathered[0].steps.back().sources[1], gathered[0].steps.back().sources[2]);
  expect_defect(in_order, gathered, Defect::rank_order, "rank order");
  Schedules unequal = one_shot(3);
  std::swap(unequal[2].steps[1].sources[0], unequal[2].steps[1].sources[2]);
  expect_defect({C::all_reduce}, unequal, Defect::unequal_bits, "rank 2's output");
}

TEST(VerifierRejects, APartialResultThatIsTakenForElements) {
  const ExpectedResult expected{.collective = C::reduce, .marks_partials = true};
  const Schedules chain = registered(C::reduce, "ring", 3);
  expect_proved(expected, chain);
  Schedules unmarked = chain;
  unmarked[0].steps[0].sources[0].partial = false;
  expect_defect(expected, unmarked, Defect::wrong_form, "reads a partial result from the peer");
  Schedules narrowed = chain;
  narrowed[2].steps[0].destinations[0] = narrowed[2].steps[1].sources[0] = scratch;
  narrowed[0].steps[0].sources[0].partial = false;
  expect_defect(expected, narrowed, Defect::wrong_form, "narrows a partial result");
}

TEST(VerifierRejects, WhatIsRightOnlyOutOfPlace) {
  Schedules late_send = one_shot(2);
  std::swap(late_send[1].steps[0], late_send[1].steps[1]);
  expect_defect({C::all_reduce}, late_send, Defect::unsafe_in_place, "step 1 of rank 1");
  const Schedules echo = by_hand({{copy(input, peer(1)), copy(peer(1), output, 1)},
                                  {copy(peer(0), output), copy(output, peer(0), 1)}});
  expect_defect({C::broadcast}, echo, Defect::unsafe_in_place, "writes the root's data");
}

TEST(VerifierRejects, AZeroCopySendOfWhatIsAboutToBeOverwritten) {
  expect_defect({.collective = C::all_reduce, .zero_copy = all_zero_copy}, one_shot(2),
                Defect::hazard, "of the output in place");
  expect_defect({.collective = C::reduce, .zero_copy = all_zero_copy},
                registered(C::reduce, "ring", 3), Defect::hazard, "in the pass before");

  // The output holds a partial sum on its way to rank 1, and then takes the result.
  const auto reusing_output = [](bool waits) {
    const Step prefix = copy(input, output);
    const Step result = sum({input, peer(0)}, output, true);
    std::vector first{prefix, copy(output, peer(1)), copy(peer(1), output, 1)};
    if (!waits) first.insert(first.begin() + 2, prefix);
    return by_hand({first, {result, copy(output, peer(0), 1)}});
  };
  const ExpectedResult zero_copy{.collective = C::all_reduce, .zero_copy = all_zero_copy};
  expect_proved(zero_copy, reusing_output(/*waits=*/true));
  expect_defect(zero_copy, reusing_output(/*waits=*/false), Defect::hazard, "of the output, which");
  expect_proved({C::all_reduce}, reusing_output(/*waits=*/false));
}

TEST(VerifierRejects, ABarrierThatDoesNotHearFromEverybody) {
  // Rank 0 lets rank 1 go before it has heard from rank 2.
  Schedules schedules = by_hand({{copy(peer(1), scratch), copy(input, peer(1), 1),
                                  copy(peer(2), scratch, 1), copy(input, peer(2), 1)},
                                 {copy(input, peer(0)), copy(peer(0), scratch, 1)},
                                 {copy(input, peer(0), 1), copy(peer(0), scratch, 1)}});
  expect_defect({C::barrier}, schedules, Defect::incomplete_barrier,
                "rank 1 may leave before rank 2 has come");
  std::swap(schedules[0].steps[1], schedules[0].steps[2]);
  expect_proved({C::barrier}, schedules);
}

// Makes one small change to a step, and returns its name.
std::string mutate(Schedule& schedule, int ranks, std::minstd_rand random) {
  const auto below = [&](std::size_t limit) { return static_cast<int>(random() % limit); };
  const auto another = [&](int value, int limit) { return (value + 1 + below(limit - 1)) % limit; };
  auto& steps = schedule.steps;
  const int index = below(steps.size());
  Step& step = steps[index];
  auto& operands = below(2) == 0 ? step.sources : step.destinations;
  StepOperand& operand = operands[below(operands.size())];
  switch (below(9)) {
    case 0: steps.erase(steps.begin() + index); return "drop";
    case 1: steps.insert(steps.begin() + index, Step(step)); return "repeat";
    case 2: std::swap(step, steps[(index + 1) % steps.size()]); return "swap";
    case 3: step.completes = !step.completes; return "completion";
    case 4:
      step.slices.first = another(step.slices.first, std::max(schedule.slices, 2));
      return "shift";
    case 5: step.slices.count += below(2) == 0 ? 1 : -1; return "count";
    case 6: step.round += below(2) == 0 ? 1 : -1; return "round";
    case 7: step.sources.push_back(input); return "addend";
    default: break;
  }
  if (operand.is_peer()) {
    operand.peer = another(operand.peer, ranks);
    return "peer";
  }
  operand.buffer = static_cast<BufferKind>(another(static_cast<int>(operand.buffer), 3));
  return "buffer";
}

// Some changes are harmless, as when two sends swap. Those must then work on numbers too.
TEST(VerifierRejects, EveryMutationThatIsNotHarmless) {
  std::mt19937 random(2);
  std::map<std::string, int> survivors;
  std::map<Defect, int> rejections;
  for (const Algorithm* algorithm : every_algorithm()) {
    if (algorithm->collective == C::barrier) continue;  // Its steps move no data to get wrong.
    for (int trial = 0; trial < 600; ++trial) {
      const int ranks = 2 + static_cast<int>(random() % 8);
      const ExpectedResult expected = expected_of(*algorithm, static_cast<int>(random() % ranks));
      Schedules schedules = schedules_of(*algorithm, ranks, expected.root);
      const std::minstd_rand choices(random());
      // A slip in an algorithm's code strikes one rank, or all ranks alike.
      const Schedule* victim = trial % 2 == 0 ? &schedules[random() % ranks] : nullptr;
      std::string change;
      for (Schedule& each : schedules) {
        if (victim == nullptr || victim == &each) change = mutate(each, ranks, choices);
      }
      if (const auto violation = verify(expected, schedules)) {
        ++rejections[violation->defect];
        continue;
      }
      ++survivors[change];
      for (int run = 0; run < 8; ++run) {
        ASSERT_EQ(run_on_numbers(expected, schedules, random), "")
            << label(*algorithm, ranks, expected.root) << ": " << change << " in trial " << trial;
      }
    }
  }
  EXPECT_GT(survivors["swap"], 0);
  for (const char* fatal : {"drop", "completion", "addend", "peer"}) {
    EXPECT_EQ(survivors[fatal], 0) << fatal;
  }
  for (const Defect defect : {Defect::deadlock, Defect::unwritten_read, Defect::repeated_addend,
                              Defect::wrong_result, Defect::unsafe_in_place}) {
    EXPECT_GT(rejections[defect], 0) << "no mutation reached defect " << static_cast<int>(defect);
  }
}

// Checks the hazard proof both ways: a zero-copy send is rejected just where it can go wrong.
TEST(VerifierRejects, CarelessZeroCopyExactlyWhereNumbersGoWrong) {
  std::mt19937 random(3);
  for (const Algorithm* algorithm : every_algorithm()) {
    for (const int ranks : {2, 3, 4, 5}) {
      ExpectedResult expected = expected_of(*algorithm);
      expected.zero_copy = all_zero_copy;
      const Schedules schedules = schedules_of(*algorithm, ranks);
      bool goes_wrong = false;
      for (int run = 0; run < 200 && !goes_wrong; ++run) {
        goes_wrong = !run_on_numbers(expected, schedules, random).empty();
      }
      const auto violation = verify(expected, schedules);
      EXPECT_EQ(violation.has_value(), goes_wrong)
          << label(*algorithm, ranks) << (violation ? ": " + violation->message : "");
    }
  }
}

}  // namespace
}  // namespace shoal::detail::test
