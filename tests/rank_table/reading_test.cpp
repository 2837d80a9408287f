// What the reader accepts.
#include <fmt/core.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <numeric>
#include <random>

#include "fuzz_target.hpp"
#include "helpers.hpp"
#include "samples.hpp"

namespace shoal {
namespace {

using namespace std::string_view_literals;
using Ranks = std::vector<RankTable::Rank>;
using Hosts = std::vector<RankTable::Host>;

constexpr std::string_view plain = samples::version_1_0;

RankTable::Host host(const char* id, const char* address = "", const char* super_pod = "") {
  return {id, address, std::nullopt, super_pod};
}

void expect_table(const RankTable& table, const Ranks& ranks, const Hosts& hosts) {
  EXPECT_EQ(table.ranks, ranks);
  EXPECT_EQ(table.hosts, hosts);
}

void expect_plain(const std::string& bytes) {
  SCOPED_TRACE(bytes);
  ASSERT_EQ(refusal(bytes), "accepted");
  expect_table(parse(bytes), {{1, 5}, {0, 4}, {1, 7}, {0, 6}},
               {{"north", "127.0.0.2", 7001, ""}, host("127.0.0.3", "127.0.0.3")});
}

TEST(RankTable, ReadsVersion10InRankOrder) { expect_plain(std::string(plain)); }

TEST(RankTable, ReadsVersion12WithServersMaskedAlike) {
  expect_table(parse(samples::version_1_2), {{1, 1}, {2, 2}, {0, 0}},
               {host("127.*.*.*", "", "8"), host("b", "::1", "8"), host("127.*.*.*", "", "9")});
}

TEST(RankTable, InVersion20AChassisIsAHost) {
  expect_table(parse(samples::version_2_0), {{1, 4}, {0, 6}, {0, 1}},
               {host("left"), host("right")});
}

TEST(RankTable, ReadsTheOnlyGroupOfAGlobalTable) {
  expect_table(parse(samples::global), {{1, 5}, {0, 3}}, {host("a"), host("b", "", "7")});
}

TEST(RankTable, InstancesShareAHostAndFollowFileOrder) {
  expect_table(parse(samples::groups_in_file_order), {{0, 3}, {0, 1}, {1, 0}, {0, 2}},
               {host("East"), host("127.0.0.4", "127.0.0.4")});
}

TEST(RankTable, AnInstanceStatesTheRankOfItsFirstDevice) {
  expect_table(parse(samples::groups_with_ranks), {{0, 7}, {1, 5}, {1, 6}, {0, 4}},
               {host("x"), host("y")});
}

TEST(RankTable, OneServerNeedsOnlyItsDevices) {
  expect_table(parse(R"({"server_list": [{"device": [{"device_id": 3, "rank_id": 0}]}]})"),
               {{0, 3}}, {host("")});
  expect_table(parse(R"({"group_list": [{"instance_list": [{"devices": [
                         {"device_id": 3, "rank_id": 1}, {"device_id": 2, "rank_id": 0}]}]}]})"),
               {{0, 2}, {0, 3}}, {host("")});
}

TEST(RankTable, MasksAndPlaceholdersAreNotAddressesOrPorts) {
  for (const char* value : {R"("127.*.*.*")", R"("reserve")", R"("0.0.0.0")", R"("")", "null"}) {
    const std::string text = edit(edit(plain, R"("127.0.0.2")", value), R"("7001")", value);
    EXPECT_EQ(parse(text).hosts[0], (RankTable::Host{"north", "", 7003, ""})) << value;
  }
  EXPECT_EQ(parse(edit(plain, "north", "127.0.0.8")).hosts[0].address, "127.0.0.2");
}

TEST(RankTable, ReadsEveryUnicodeEncoding) {
  const auto encode = [](auto head, bool big_endian) {
    auto units = std::basic_string(head);
    units.append(plain.begin(), plain.end());
    std::string bytes;
    constexpr int width = sizeof(*head);
    for (const auto unit : units) {
      for (int i = 0; i < width; ++i) {
        bytes += static_cast<char>(unit >> 8 * (big_endian ? width - 1 - i : i));
      }
    }
    return bytes;
  };
  expect_plain("\xEF\xBB\xBF" + std::string(plain));
  for (const bool big_endian : {false, true}) {
    expect_plain(encode(u"\uFEFF// 两台服务器 \U0001F41F\r\n", big_endian));
    expect_plain(encode(u"", big_endian));
    expect_plain(encode(U"\uFEFF", big_endian));
  }
}

TEST(RankTable, ReadsWhatPeopleTypeAndEditorsSave) {
  const std::pair<std::string_view, std::string_view> edits[] = {
      // Line ends and comments.
      {"\n", "\r\n"},
      {"\n", " // it's \"one, [two\r"},
      {"\n", " # a /* note\n"},
      {"\n", " // \xB7\xFE\xCE\xF1\xC6\xF7, in GBK\n"},
      {": ", " /* { \"rank_id\": 9,\n // */ : "},
      // Trailing commas.
      {"}", ",}"},
      {"]", ", /* {\"device_id\": \"1\"} */ ]"},
      {"]\n}", "]\n},\n"},
      // Numbers.
      {R"("3")", "3"},
      {R"("3")", "3.0"},
      {R"("3")", "003"},
      {R"("0")", "00"},
      {R"("3")", R"("+03.00")"},
      {R"("2")", "2"},
      {R"("1.0")", "1.0"},
      {R"("1.0")", "1"},
      // Spaces and case.
      {R"(: ")", ": \" \t"},
      {R"(",)", "\u00A0\u3000\\n \","},
      {R"(":)", R"( ":)"},
      {"  ", "\u00A0\u3000\u200B\f"},
      {"completed", "COMPLETED"},
      {R"("1.0")", R"("V1.0")"},
      {"rank_id", "Rank_ID"},
      // Keys that are left out, unknown or harmlessly repeated.
      {R"("status": "completed",)", ""},
      {R"("version": "1.0",)", ""},
      {R"("server_count": "2",)", R"("server_count": null,)"},
      {R"("reserve")", R"("a//b /* # \" ,] 007 \\")"},
      {R"("reserve")", R"({"device": [{"rank_id": "0"}], "status": [1e9, true, null]})"},
      {R"("device_id")", R"("note": 1, "note": 2, "device_id")"},
      {R"("rank_id": "1")", R"("rank_id": "1", "rank_id": 1)"},
      {R"("server_list")", R"("group_list": [], "super_pod_list": [], "server_list")"},
  };
  for (const auto& [from, to] : edits) expect_plain(edit(plain, from, to));
  expect_plain(fmt::format("```json\n{}\n```\n", plain));
  expect_plain(fmt::format("{} // The end", plain));
}

TEST(RankTable, TextInsideStringsIsKept) {
  EXPECT_EQ(parse(edit(plain, "north", R"(Nörth //#/* 01,] \"\\)")).hosts[0].id,
            R"(Nörth //#/* 01,] "\)");
}

TEST(RankTable, ReadsRandomPlacementsInBothFormats) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 100; ++trial) {
    std::vector<int> order(1 + random() % 40);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), random);
    Ranks expected(order.size());
    std::vector<std::string> devices;
    std::string instances;
    for (const int rank : order) {
      const auto host = static_cast<int>(random() % (devices.size() + 1));
      const auto device = static_cast<int>(random() % 16);
      expected[rank] = {host, device};
      devices.resize(std::max<std::size_t>(devices.size(), host + 1));
      devices[host] += fmt::format(R"({{"device_id": "{}", "rank_id": {}}},)", device, rank);
      instances += fmt::format(
          R"({{"server_id": "h{}", "rank_id": "{}", "devices": [{{"device_id": {}}}]}},)", host,
          rank, device);
    }
    std::string servers;
    for (const std::string& list : devices) servers += R"({"device": [)" + list + "]},";
    EXPECT_EQ(parse(R"({"server_list": [)" + servers + "]}").ranks, expected);
    EXPECT_EQ(parse(R"({"group_list": [{"instance_list": [)" + instances + "]}]}").ranks, expected);
  }
}

TEST(RankTable, ReadsRealTables) {
  const std::filesystem::path folder = SHOAL_REAL_RANK_TABLES;
  if (!std::filesystem::is_directory(folder)) GTEST_SKIP() << "no real rank tables in " << folder;
  // In each of them, ranks count through devices 0, 1, ... of one server after another.
  const std::map<std::string, std::pair<int, Hosts>> expected = {
      {"cross-cluster", {8, {host("server_0_10.*.*.*"), host("server_1_10.*.*.*")}}},
      {"global-v12-super-pod", {1, {host("xx.xx.xx.xx", "", "0")}}},
      {"v20-superpod-950", {1, {host("xx")}}},
      {"named-server", {4, {host("node_0")}}},
      {"one-server-loopback", {8, {host("127.0.0.1", "127.0.0.1")}}},
      {"one-server-masked", {8, {host("10.*.*.*")}}},
      {"two-ranks", {2, {host("127.1.6.11", "127.1.6.11")}}},
      {"two-servers-same-id", {8, {host("10.*.*.*"), host("10.*.*.*")}}},
  };
  for (const auto& [name, contents] : expected) {
    SCOPED_TRACE(name);
    const auto& [per_host, hosts] = contents;
    Ranks ranks(per_host * hosts.size());
    for (int i = 0; auto& rank : ranks) {
      rank = {i / per_host, i % per_host};
      ++i;
    }
    expect_table(read_rank_table(folder / (name + ".json")), ranks, hosts);
  }
}

std::string mutate(std::string text, std::mt19937& random) {
  static constexpr std::string_view fragments[] = {"{",
                                                   "}",
                                                   "[",
                                                   "]",
                                                   ",",
                                                   ":",
                                                   "\"",
                                                   "\\",
                                                   "/*",
                                                   "*/",
                                                   "//",
                                                   "#",
                                                   "\r",
                                                   "\n",
                                                   "\0"sv,
                                                   "0",
                                                   "-",
                                                   "null",
                                                   "1e999",
                                                   "2147483647",
                                                   "\\u0000",
                                                   "\\ud800",
                                                   "\xFF\xFE",
                                                   "\xE3\x80",
                                                   "\u3000",
                                                   "{}",
                                                   R"("rank_id": 1,)",
                                                   R"("device": [],)",
                                                   R"("version": 1.2,)",
                                                   R"("server_id": "b",)"};
  const auto below = [&](std::size_t limit) { return random() % limit; };
  for (auto edits = 1 + below(3); edits > 0 && !text.empty(); --edits) {
    const std::size_t at = below(text.size());
    const std::size_t value = text.find(": \"", at);
    const std::string_view fragment = fragments[below(std::size(fragments))];
    switch (below(6)) {
      case 0: text[at] = static_cast<char>(random()); break;
      case 1: text.erase(at, 1 + below(60)); break;
      case 2: text.insert(at, fragment); break;
      case 3: text.insert(below(text.size()), text.substr(at, below(80))); break;
      // These two change one value, and so mostly get past the syntax.
      case 4:
        if (value < text.size() - 3) text[value + 3] = static_cast<char>('0' + below(10));
        break;
      default:
        if (value < text.size()) {
          text.replace(value + 2, text.find('"', value + 3) - value - 1, fragment);
        }
    }
  }
  return text;
}

TEST(RankTable, MutatedTablesGiveATableOrAClearError) {
  std::mt19937 random(2);
  const auto check = [](std::string_view bytes) {
    ASSERT_NO_THROW(
        LLVMFuzzerTestOneInput(reinterpret_cast<const std::uint8_t*>(bytes.data()), bytes.size()))
        << testing::PrintToString(bytes);
  };
  for (const std::string_view sample :
       {plain, samples::version_1_2, samples::version_2_0, samples::global,
        samples::groups_in_file_order, samples::groups_with_ranks}) {
    for (std::size_t size = 0; size <= sample.size(); ++size) check(sample.substr(0, size));
    for (int trial = 0; trial < 2000 && !HasFailure(); ++trial) {
      check(mutate(std::string(sample), random));
    }
  }
}

}  // namespace
}  // namespace shoal
