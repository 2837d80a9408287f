// `shoal explain` and `shoal::explain`, against the selector and the verifier.
#include "shoal/explain.hpp"

#include <gmock/gmock.h>
#include <sys/resource.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <sstream>
#include <tuple>

#include "base/partials.hpp"
#include "schedule/verify.hpp"
#include "select/selector.hpp"
#include "support/machine.hpp"

namespace shoal::test {
namespace {

using Json = nlohmann::json;
using std::to_string;
using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

std::vector<std::string> words_of(const std::string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

// `file` follows the arguments as one word, whatever it holds.
Outcome run(const std::string& arguments, const std::string& settings = "",
            const std::string& file = "") {
  auto command = words_of("env SHOAL_ALGORITHM= SHOAL_REPRODUCIBLE= SHOAL_BANDWIDTH= " + settings);
  command.emplace_back(SHOAL_COMMAND);
  for (const std::string& word : words_of("explain " + arguments)) command.push_back(word);
  if (!file.empty()) command.push_back(file);
  return run_program(command);
}

std::string text(const std::string& arguments, const std::string& settings = "",
                 const std::string& file = "") {
  const Outcome outcome = run(arguments, settings, file);
  EXPECT_EQ(outcome.status, 0) << arguments << ": " << outcome.output;
  return outcome.output;
}

Json json(const std::string& arguments, const std::string& settings = "") {
  return Json::parse(text(arguments + " --json", settings));
}

int occurrences(const std::string& text, const std::string& word) {
  int count = 0;
  for (auto at = text.find(word); at != std::string::npos; at = text.find(word, at + 1)) ++count;
  return count;
}

// One algorithm for each family of each collective, of those that run in one host.
std::vector<const detail::Algorithm*> families() {
  std::vector<const detail::Algorithm*> all;
  for (int index = 0; index < collective_count; ++index) {
    for (const detail::Algorithm& each : detail::algorithms_for(static_cast<Collective>(index))) {
      if (each.variant == "two-shot" || each.variant == "star") continue;
      if (each.scope == detail::Scope::any) all.push_back(&each);
    }
  }
  return all;
}

std::string forcing(const detail::Algorithm& algorithm) {
  return std::string(to_string(algorithm.collective)) + " --algorithm " +
         std::string(to_string(algorithm.family));
}

TEST(Explain, PricesPartialResultsAtTheirWidth) {
  // Of a ring's 6 slices, 2 are partial results.
  for (const auto& [elements, slices] : {std::pair("-d int8", 6),
                                         {"-d int8 -o avg", 12},
                                         {"-d float16", 8},
                                         {"-d float16 -o max", 6},
                                         {"-d float32 -o avg", 6}}) {
    const Json answer = json(std::string("all_reduce --ranks 4 --bytes 4K ") + elements);
    ASSERT_EQ(answer["candidates"][3]["algorithm"], "ring");
    EXPECT_EQ(answer["candidates"][3]["bytes_sent"], slices * 1024) << elements;
  }
}

TEST(Explain, ShowsTheSelectorsCandidatesAndChoice) {
  for (const auto& [collective, ranks, bytes, type] : {std::tuple("all_reduce", 8, 12, "float32"),
                                                       {"all_reduce", 8, 3'000'000, "bfloat16"},
                                                       {"all_reduce", 300, 4096, "int64"},
                                                       {"reduce_scatter", 1, 64, "int8"},
                                                       {"broadcast", 33, 1 << 24, "float32"}}) {
    const Json answer = json(std::string(collective) + " --ranks " + to_string(ranks) +
                             " --bytes " + to_string(bytes) + " -d " + type);
    auto candidates =
        detail::candidates_for(parse_collective(collective), detail::Topology::one_host(ranks),
                               detail::size_class(bytes), is_float(parse_data_type(type)), {},
                               detail::partial_width(parse_data_type(type), Reduce::sum));
    std::erase_if(candidates, [](const auto& each) { return !each.applies; });
    EXPECT_EQ(answer["choice"], candidates[best_of(candidates)].algorithm->name());
    ASSERT_EQ(answer["candidates"].size(), candidates.size());
    for (std::size_t index = 0; index < candidates.size(); ++index) {
      const Json& shown = answer["candidates"][index];
      EXPECT_EQ(shown["algorithm"], candidates[index].algorithm->name());
      EXPECT_EQ(shown["seconds"], candidates[index].cost.total());
      EXPECT_EQ(shown["moving"], candidates[index].cost.moving);
      EXPECT_EQ(shown["excluded"].is_null(), candidates[index].excluded.empty());
    }
  }
}

TEST(Explain, CountsTheBytesOfARing) {
  const Json answer = json("all_reduce --ranks 4 --bytes 5000 --algorithm ring");
  EXPECT_EQ(answer["priced_bytes"], 4096);
  const Json& ring = answer["candidates"][3];
  EXPECT_EQ(ring["algorithm"], "ring");
  EXPECT_EQ(ring["messages"], 12);
  EXPECT_EQ(ring["bytes_sent"], 6 * 1024);
  EXPECT_EQ(ring["bytes_received"], 6 * 1024);
  EXPECT_EQ(ring["bytes_reduced"], 3 * 1024);
}

TEST(Explain, HonoursTheSettingsAndSaysWhenForcingHasNoEffect) {
  const std::string call = "all_reduce --ranks 8 --bytes 1M";
  EXPECT_THAT(text(call), HasSubstr("Excluded (does not reduce floats in rank order): ring, rhd"));
  EXPECT_THAT(text(call, "SHOAL_ALGORITHM=ring"), HasSubstr("Choice: ring, which is forced."));
  EXPECT_EQ(json(call + " --algorithm nhr", "SHOAL_ALGORITHM=ring")["choice"], "nhr");
  const std::string both = "SHOAL_ALGORITHM=ring SHOAL_REPRODUCIBLE=1";
  EXPECT_THAT(text(call, both), AllOf(HasSubstr("Choice: mesh"),
                                      HasSubstr("Forcing ring has no effect: SHOAL_REPRODUCIBLE")));
  EXPECT_EQ(json(call + " -d int32", both)["choice"], "ring");
  EXPECT_THAT(text("gather --ranks 8 --bytes 1M --algorithm rhd"),
              HasSubstr("Forcing rhd has no effect: it has no schedule for this call."));
}

TEST(Explain, TakesAVariantOfMeshAndFittedCosts) {
  const std::string call = "all_reduce --ranks 8 --bytes 1M";
  EXPECT_EQ(json(call)["choice"], "mesh two-shot");
  for (const auto& [collective, name] :
       {std::pair{Collective::all_reduce, "mesh one-shot"}, {Collective::all_gather, "mesh"}}) {
    const Explanation forced = explain(
        {.collective = collective, .ranks = 8, .bytes = 1 << 20, .algorithm = "mesh one-shot"});
    EXPECT_EQ(forced.candidates[forced.choice].algorithm, name);
  }
  const Json plain = json(call)["candidates"][0];
  const Json fitted = json(call, "SHOAL_COSTS=computing=0.5,waiting=3")["candidates"][0];
  for (const auto& [part, factor] :
       {std::pair{"waiting", 3.0}, {"moving", 1}, {"computing", 0.5}}) {
    EXPECT_NEAR(fitted[part].get<double>() / plain[part].get<double>(), factor, 1e-9);
  }
  EXPECT_EQ(json("all_reduce --ranks 2 --bytes 64K", "SHOAL_COSTS=waiting=1000")["choice"],
            "mesh one-shot");
  for (const char* bad : {"waiting", "waiting=0", "moving=2x", "speed=1"}) {
    setenv("SHOAL_COSTS", bad, 1);
    EXPECT_THAT([] { explain({}); }, testing::ThrowsMessage<Error>(HasSubstr("SHOAL_COSTS")));
  }
  unsetenv("SHOAL_COSTS");
}

std::vector<detail::StepOperand> operands_from(const Json& list) {
  const std::map<std::string, detail::StepOperand> buffers = {
      {"input", detail::input}, {"output", detail::output}, {"scratch", detail::scratch}};
  std::vector<detail::StepOperand> operands;
  for (const Json& end : list) {
    operands.push_back(end.is_string() ? buffers.at(end.get<std::string>())
                                       : detail::peer(end.get<int>()));
  }
  return operands;
}

detail::Schedule schedule_from(const Json& answer, int lane = 0) {
  detail::Schedule schedule;
  for (const Json& candidate : answer["candidates"]) {
    if (candidate["algorithm"] != answer["choice"]) continue;
    schedule.slices = candidate["slices"];
  }
  schedule.rounds = answer["lanes"][lane]["rounds"];
  for (const Json& step : answer["lanes"][lane]["steps"]) {
    const Json& slices = step["slices"];
    schedule.steps.push_back(
        {step["round"].get<int>() - 1,
         slices.is_array() ? detail::Slices::of(slices)
                           : detail::Slices{slices["first"], slices["count"], slices["stride"]},
         operands_from(step["from"]), operands_from(step["to"]), step["completes"]});
  }
  return schedule;
}

TEST(Explain, ListsStepsThatTheVerifierProves) {
  for (const detail::Algorithm* algorithm : families()) {
    std::vector<detail::Schedule> schedules(3);
    for (int rank = 0; rank < 3; ++rank) {
      schedules[rank] = schedule_from(
          json(forcing(*algorithm) + " --ranks 3 --bytes 1M --root 1 --rank " + to_string(rank)));
    }
    const auto violation = verify({algorithm->collective, 1}, schedules);
    EXPECT_FALSE(violation) << forcing(*algorithm) << ": " << violation->message;
  }
}

// By round, sender and receiver, where -1 stands for all ranks outside the picture: how many
// messages there are, and whether they are reduced.
using Traffic = std::map<std::tuple<int, int, int>, std::pair<int, bool>>;

void add(Traffic& traffic, const Explanation& picture, int round, const Explanation::Message& m) {
  const auto row = [&](int rank) {
    const auto& ranks = picture.pictured_ranks;
    return std::find(ranks.begin(), ranks.end(), rank) == ranks.end() ? -1 : rank;
  };
  const auto& rounds = picture.lanes[0].pictured_rounds;
  if (row(m.from) == row(m.to) ||
      std::none_of(rounds.begin(), rounds.end(), [&](auto& r) { return r.number == round; })) {
    return;
  }
  auto& [count, reduced] = traffic[{round, row(m.from), row(m.to)}];
  count += m.count;
  reduced = m.reduced;
}

TEST(Explain, PicturesEveryMessageOfThePicturedRanks) {
  for (const detail::Algorithm* algorithm : families()) {
    for (const int ranks : {5, 16, 37}) {
      ExplainRequest request{algorithm->collective, ranks,     1 << 20,
                             DataType::int32,       ranks - 3, ranks - 2};
      request.algorithm = to_string(algorithm->family);
      const Explanation picture = explain(request);
      EXPECT_THAT(picture.pictured_ranks, testing::Contains(request.rank));
      Traffic pictured;
      for (const auto& round : picture.lanes[0].pictured_rounds) {
        for (const auto& message : round.messages) add(pictured, picture, round.number, message);
      }
      Traffic received;
      const auto build = detail::algorithms_for(request.collective)[picture.choice].build;
      for (int rank = 0; rank < ranks; ++rank) {
        for (const detail::Step& step : build({rank, ranks, request.root}).steps) {
          for (const detail::StepOperand& from : step.sources) {
            if (!from.is_peer()) continue;
            add(received, picture, step.round + 1, {from.peer, rank, 1, step.sources.size() > 1});
          }
        }
      }
      EXPECT_EQ(pictured, received) << forcing(*algorithm) << ", " << ranks << " ranks";
    }
  }
}

TEST(Explain, PrintsTheRoundsAndTheSteps) {
  EXPECT_THAT(text("reduce_scatter --ranks 5 --bytes 5K --algorithm nhr --rank 1"), HasSubstr(R"(
Whom each rank sends to:
  rank     0  1  2  3  4
  round 1  1  2  3  4  0   reduce 2 slices
  round 2  2  3  4  0  1   reduce 1 slice
  round 3  4  0  1  2  3   reduce 1 slice

Steps of rank 1:
  round  slices  step
      1  2, 4    input -> rank 2
      1  1, 3    reduce(input, rank 0) -> scratch
      1  0       input -> scratch
      2  3       scratch -> rank 3
      2  1       reduce(scratch, rank 4) -> scratch
      3  0       scratch -> rank 0
      3  1       reduce(scratch, rank 2) -> output
)"));
  EXPECT_THAT(text("reduce --ranks 1000 --bytes 4 --root 500 --rank 500 --algorithm mesh"),
              HasSubstr("reduce(ranks 0-499, input, ranks 501-999) -> output"));
}

TEST(Explain, DrawsAnArrowForEachMessage) {
  const Folder folder;
  const std::string file = folder.path("rounds.svg");
  text("all_reduce --ranks 6 --bytes 1M --algorithm nhr --plot", "", file);
  const std::string picture = read_file(file);
  EXPECT_THAT(picture, AllOf(testing::StartsWith("<svg "), testing::EndsWith("</svg>\n"),
                             HasSubstr("all_reduce of 1 MiB (float32) on 6 ranks: nhr"),
                             Not(HasSubstr("nan")), Not(HasSubstr("inf"))));
  EXPECT_EQ(occurrences(picture, R"(class="message")"), 6 * 6);
}

TEST(Explain, StaysShortAndSmallForThousandsOfRanks) {
  const Folder folder;
  const std::string file = folder.path("rounds.svg");
  const auto check = [&](const std::string& arguments) {
    std::string output = text(arguments + " --bytes 1G --plot", "", file);
    EXPECT_LT(occurrences(output, "\n"), 100) << arguments;
    EXPECT_LT(output.size(), 10 * kib) << arguments;
    EXPECT_LT(read_file(file).size(), 256 * kib) << arguments;
    return output;
  };
  for (const detail::Algorithm* each : families()) check(forcing(*each) + " --ranks 4096");
  check("all_to_all --ranks 65536");
  EXPECT_THAT(check("all_reduce --algorithm ring --ranks 65536"),
              AllOf(HasSubstr("131056 more rounds"), HasSubstr("262122 more steps")));
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
  rusage usage{};
  getrusage(RUSAGE_CHILDREN, &usage);
  EXPECT_LT(usage.ru_maxrss * kib, 256 * mib);
#endif
}

TEST(Explain, TakesTheRanksAndTheHostsFromATable) {
  const Folder folder;
  const std::string table = folder.path("table.json");
  const std::string first = R"({"server_list": [{"server_id": "a", "device": [
      {"device_id": 0, "rank_id": 0}, {"device_id": 1, "rank_id": 1}]})";
  const std::string call = "all_gather --bytes 6K --rank-table";
  write_file(table, first + "]}");
  EXPECT_THAT(text(call, "", table), AllOf(HasSubstr("on 2 ranks"), Not(HasSubstr("hosts"))));

  write_file(table,
             first + R"(, {"server_id": "b", "device": [{"device_id": 0, "rank_id": 2}]}]})");
  EXPECT_THAT(text(call, "", table), AllOf(HasSubstr("on 3 ranks in 2 hosts"),
                                           HasSubstr("assumes a network of 10 Gbit/s")));
  const Outcome conflict = run("--ranks 4 " + call, "", table);
  EXPECT_EQ(conflict.status, 2);
  EXPECT_THAT(conflict.output, HasSubstr("--ranks is 4, but " + table + " has 3 ranks"));
}

const std::string two_networks = "SHOAL_BANDWIDTH=a<b=3Gbit,eth1=1Gbit";

TEST(Explain, ListsBothLanesOnIrregularHostsAsTheVerifierProves) {
  const Folder folder;
  const std::string table = folder.path("table.json");
  const std::vector<std::vector<int>> hosts = {{1, 2, 6}, {0, 5}, {3, 4}};
  Json servers = Json::array();
  for (const std::vector<int>& ranks : hosts) {
    Json devices = Json::array();
    for (const int rank : ranks) devices.push_back({{"device_id", rank}, {"rank_id", rank}});
    servers.push_back({{"server_id", to_string(ranks[0])}, {"device", devices}});
  }
  write_file(table, Json{{"server_list", servers}}.dump());

  std::vector<detail::Schedule> lanes[2];
  Json answer;
  for (int rank = 0; rank < 7; ++rank) {
    answer = Json::parse(
        text("all_gather --bytes 64M --json --rank " + to_string(rank) + " --rank-table",
             two_networks, table));
    ASSERT_EQ(answer["choice"], "concurrent_mesh_nhr");
    for (const int lane : {0, 1}) lanes[lane].push_back(schedule_from(answer, lane));
  }
  for (const auto& lane : lanes) {
    const auto violation = verify({Collective::all_gather}, lane);
    EXPECT_FALSE(violation) << violation->message;
  }
  EXPECT_NEAR(answer["lanes"][0]["share"], 0.75, 1e-9);
  EXPECT_NEAR(answer["lanes"][1]["share"], 0.25, 1e-9);
  EXPECT_EQ(answer["pictured_ranks"], Json({0, 5, 1, 2, 6, 3, 4}));
  EXPECT_EQ(answer["pictured_hosts"], Json({1, 1, 0, 0, 0, 2, 2}));
  EXPECT_THAT(text("all_gather --bytes 64M --rank-table", two_networks, table),
              HasSubstr("0, 1, 3, 6  output -> rank 5"));
}

TEST(Explain, ShowsHostsAndLanes) {
  const Folder folder;
  const std::string file = folder.path("rounds.svg");
  EXPECT_THAT(text("all_gather --ranks 6 --hosts 3 --bytes 64M --plot", two_networks, file),
              HasSubstr(R"(
Lane 2: nhr carries 25% of each slice over eth1 at 1 Gbit/s, at the same time.

Whom each rank sends to:
  host     0  0  |  1  1  |  2  2
  rank     0  1  |  2  3  |  4  5
  round 1  2  3  |  4  5  |  0  1   copy 1 slice between hosts
  round 2  4  5  |  0  1  |  2  3   copy 1 slice between hosts
  round 3  1  0  |  3  2  |  5  4   copy 3 slices in hosts
)"));
  const std::string picture = read_file(file);
  EXPECT_THAT(picture, HasSubstr("mesh carries 75% of each slice over a&lt;b at 3 Gbit/s"));
  EXPECT_EQ(occurrences(picture, R"(class="message")"), 2 * 6 * 3);
  EXPECT_EQ(occurrences(picture, R"(class="boundary")"), 2 * 2);

  EXPECT_THAT(text("all_gather --ranks 6 --hosts 3 --algorithm concurrent_mesh_nhr"),
              HasSubstr("has no effect: it needs two networks."));
  EXPECT_THAT(text("all_gather --ranks 6 --algorithm hierarchical"),
              HasSubstr("has no effect: it needs several hosts, or a host with levels."));
}

const std::string two_sockets = "package:2 numa:2 l3:4 core:8";

// The machine is one word, so it goes last.
Json levels_on(const std::string& arguments, const std::string& machine = two_sockets) {
  return Json::parse(text(arguments + " --json --machine", "", machine))["levels"];
}

TEST(Explain, CountsWhatCrossesEachLevelOfAMachine) {
  // A tree has two messages for each domain but the first of its parent.
  const Json barrier = levels_on("barrier");
  int index = 0;
  for (const auto& [name, count, messages] : {std::tuple("socket", 2, 2),
                                              {"NUMA node", 4, 4},
                                              {"cache domain", 16, 24},
                                              {"rank", 128, 224}}) {
    const Json& level = barrier.at(index++);
    EXPECT_EQ(level["name"], name);
    EXPECT_EQ(level["count"], count);
    EXPECT_EQ(level["messages"], messages) << name;
  }
  const std::string small = "package:2 l3:2 core:4";
  for (const auto& [options, times] : {std::pair("", 2),
                                       {"-d bfloat16", 3},
                                       {"--placement round-robin", 9},
                                       {"--placement round-robin -d int32", 2},
                                       {"--placement round-robin -o max", 2},
                                       {"--placement round-robin --ranks 8", 5},
                                       {"--algorithm mesh", 16}}) {
    EXPECT_EQ(levels_on(std::string("all_reduce -b 3M ") + options, small)[0]["bytes"],
              times * 3 * mib)
        << options;
  }
  const Json hosts = levels_on("broadcast -b 8M --ranks 48 --hosts 3", small);
  EXPECT_EQ(hosts[0]["name"], "host");
  EXPECT_EQ(hosts[0]["bytes"], 2 * 8 * mib);
  EXPECT_EQ(hosts[1]["bytes"], 3 * 8 * mib);
  EXPECT_EQ(levels_on("barrier --ranks 3", "this").back()["count"], 3);
  EXPECT_TRUE(levels_on("barrier --ranks 1025")[0]["messages"].is_null());
}

TEST(Explain, PrintsAndDrawsTheLevels) {
  const Folder folder;
  const std::string file = folder.path("rounds.svg");
  EXPECT_THAT(text("broadcast -b 4M --rank 77 --plot " + file + " --machine", "", two_sockets),
              AllOf(HasSubstr(R"(
  between           messages    bytes
  2 sockets)"),
                    HasSubstr("copy 1 slice between NUMA nodes"), HasSubstr(" 77 ")));
  const std::string picture = read_file(file);
  EXPECT_EQ(occurrences(picture, R"(class="domain")"), 2 + 4 + 16 + 128);
  EXPECT_EQ(occurrences(picture, R"(class="boundary")"), 7);
}

TEST(Explain, RefusesABadMachineAndNamesTheCause) {
  for (const auto& [machine, words] : {std::pair("socket", "\"socket\" is not a level with a"),
                                       {"package:2 core:0", "\"core:0\" is not a level with a"},
                                       {"package:-2", "positive count"},
                                       {"rack:2 core:4", "\"rack\" is none of package"},
                                       {"core:2 core:2", "it has core twice"},
                                       {"pu:2 core:2", "pu must be the last"},
                                       {"package:2(", "brackets"},
                                       {" ", "it has no level"},
                                       {"package:4096 core:4294967296", "more than 8192 CPUs"}}) {
    const Outcome outcome = run("barrier --machine", "", machine);
    EXPECT_EQ(outcome.status, 2) << machine;
    EXPECT_THAT(outcome.output, HasSubstr(words));
  }
  EXPECT_THAT(run("barrier --machine core:4 --placement odd").output, HasSubstr("round-robin"));
  EXPECT_THAT(run("barrier -n 4 --placement blocks").output, HasSubstr("needs --machine"));
  EXPECT_THAT(run("barrier --machine core:4 --hosts 2").output, HasSubstr("needs --ranks"));
}

TEST(Explain, RefusesBadInputAndNamesTheCause) {
  const auto expect_refusal = [](const Outcome& outcome, const std::string& words) {
    EXPECT_EQ(outcome.status, 2) << outcome.output;
    EXPECT_THAT(outcome.output, AllOf(HasSubstr(words), Not(HasSubstr("Choice"))));
  };
  expect_refusal(run("all_reduce"), "needs --ranks N or --rank-table FILE");
  expect_refusal(run("allreduce --ranks 2"), "\"allreduce\" is not a valid collective");
  expect_refusal(run("reduce --ranks 7 --hosts 2"), "7 ranks cannot be shared equally among 2");
  expect_refusal(run("reduce --hosts 2 --rank-table t.json"), "Give only one of the two");
  expect_refusal(run("send --ranks 2"), "no choice of algorithm");
  expect_refusal(run("reduce --ranks 65537"), "65536");
  expect_refusal(run("reduce --ranks 4 --root 4"), "root 4 does not exist: the ranks are 0 to 3");
  expect_refusal(run("reduce --ranks 4 --rank 9"), "rank 9 does not exist");
  expect_refusal(run("reduce --ranks 4 -d half"), "\"half\" is not a valid data type");
  expect_refusal(run("reduce --ranks 4 --algorithm tree"), "\"tree\" is not a valid algorithm");
  expect_refusal(run("reduce --ranks 4", "SHOAL_ALGORITHM=tree"), "SHOAL_ALGORITHM");
  const Folder folder;
  const std::string missing = folder.path("no/such/file");
  expect_refusal(run("reduce --ranks 4 --plot", "", missing), "cannot write " + missing);
  expect_refusal(run("reduce --rank-table", "", missing), missing);

  for (const ExplainRequest& request :
       {ExplainRequest{.ranks = 0}, ExplainRequest{.ranks = 65537}, ExplainRequest{.rank = -1},
        ExplainRequest{.ranks = 3, .hosts = {0, 1}}, ExplainRequest{.ranks = 2, .hosts = {0, -1}},
        ExplainRequest{.collective = static_cast<Collective>(collective_count)}}) {
    EXPECT_THROW(explain(request), Error);
  }
}

}  // namespace
}  // namespace shoal::test
