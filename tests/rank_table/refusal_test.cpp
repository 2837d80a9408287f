// What the reader refuses, and what it then says.
#include <fcntl.h>
#include <fmt/core.h>
#include <gmock/gmock.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fstream>
#include <thread>

#include "helpers.hpp"
#include "rank_table/file.hpp"
#include "samples.hpp"
#include "support/descriptor.hpp"

namespace shoal {
namespace {

namespace fs = std::filesystem;
using namespace std::literals;
using testing::HasSubstr;
using testing::StartsWith;

constexpr std::string_view valid = samples::version_1_0;

struct BadEdit {
  std::string_view from;
  std::string_view to;
  int line;
  std::string_view message;
};

void expect_refusals(std::string_view sample, std::initializer_list<BadEdit> edits) {
  for (const auto& [from, to, line, message] : edits) {
    for (const char* line_end : {"\n", "\r\n", "\r"}) {
      const std::string said = refusal(edit(edit(sample, from, to), "\n", line_end));
      EXPECT_THAT(said, StartsWith(fmt::format("rank table t.json, line {}: ", line)));
      EXPECT_THAT(said, HasSubstr(std::string(message)));
    }
  }
}

TEST(RankTableErrors, NameTheMissingOrRepeatedRank) {
  expect_refusals(
      valid,
      {{R"("rank_id": "2")", R"("rank_id": "1")", 11,
        R"("rank_id": "1" repeats rank 1 from line 8, and rank 2 is missing.)"},
       {R"("rank_id": "0")", R"("rank_id": 4)", 10,
        R"("rank_id": 4 is out of range, and rank 0 is missing. Each rank from 0 to 3 must)"},
       {R"(, "rank_id": "0")", "", 10, R"(this device has no "rank_id".)"},
       {R"("rank_id": "0")", R"("rank_id": "0", "RANK_ID": "2")", 10,
        R"("rank_id": "2" repeats a key: the same object has "rank_id": "0" on line 10.)"}});
  expect_refusals(
      samples::groups_with_ranks,
      {{R"("rank_id": "3")", R"("rank_id": "2")", 4,
        R"("rank_id": "1" gives a later device rank 2, which repeats rank 2 from line 3, and rank 3)"},
       {R"("rank_id": "0",)", "", 5, R"(instance has no "rank_id", though others have one.)"}});
}

TEST(RankTableErrors, QuoteAWrongCount) {
  expect_refusals(valid, {{R"(count": "2")", R"(count": "3")", 4,
                           R"("server_count": "3" is wrong: the table lists 2 servers.)"}});
  expect_refusals(samples::groups_in_file_order,
                  {{R"(group_count": "2")", R"(group_count": 1)", 2,
                    R"("group_count": 1 is wrong: the table lists 2 groups.)"},
                   {R"(instance_count": "2")", R"(instance_count": "3")", 4,
                    R"("instance_count": "3" is wrong: its group lists 2 instances.)"},
                   {R"(device_count": "3")", R"(device_count": "2")", 4,
                    R"("device_count": "2" is wrong: its group lists 3 devices.)"}});
}

TEST(RankTableErrors, StatusAndVersionComeBeforeOtherFaults) {
  EXPECT_THAT(refusal(R"({"server_list": null, "server_count": "9", "status": "initializing"})"),
              HasSubstr(R"("status": "initializing" means that the table is not ready.)"));
  EXPECT_THAT(refusal(edit(valid, "completed", "")), HasSubstr(R"("status": "" means)"));
  EXPECT_THAT(
      refusal(R"({"rank_list": [{"rank_id": 0}], "version": "3.0"})"),
      HasSubstr(R"("version": "3.0" is not supported. Shoal reads versions 1.0, 1.2 and 2.0)"));
}

TEST(RankTableErrors, SayWhatAVersion20TableLacks) {
  expect_refusals(
      samples::version_2_0,
      {{R"("rank_count": 3)", R"("rank_count": 4)", 2, "the table lists 3 ranks."},
       {R"("rank_list")", R"("server_list")", 2, R"("version": "2.0" needs a "rank_list")"},
       {R"("rank_id": 0,)", R"("rank_id": 2,)", 7,
        "repeats rank 2 from line 4, and rank 0 is missing"},
       {R"("rank_id": 0,)", "", 7, R"(this rank has no "rank_id".)"},
       {R"("device_id": 4,)", "", 7, R"(this rank has no "device_id".)"},
       {R"("net_layer": "0")", R"("net_layer": "2")", 9, "says what host it is on."},
       {R"("net_layer": 1)", R"("net_layer": 0)", 6, "is given twice"}});
}

TEST(RankTableErrors, SayWhatAGlobalTableOfSeveralGroupsIs) {
  expect_refusals(
      samples::global,
      {{R"([{"group_id")", R"([{"group_id": "1", "server_list": []}, {"group_id")", 3,
        "a global rank table, of 2 groups that each count their own ranks."},
       {R"("2", "server_list")", R"("2", "servers")", 3, R"(this group has no "server_list".)"},
       {R"(count": "2")", R"(count": "1")", 3, "the table lists 2 servers."}});
}

TEST(RankTableErrors, QuoteAValueThatIsNotAWholeNumber) {
  for (const char* value : {R"("")", R"("-1")", "-1", "1.5", R"("1 2")", R"("0x1")", R"("５")",
                            "2147483648", "99999999999999999999999", "1e0", "true", "null"}) {
    for (const auto& [key, old] : {std::pair{"rank_id", 0}, {"device_id", 5}}) {
      const std::string pair = fmt::format(R"("{}": {})", key, value);
      expect_refusals(valid, {{fmt::format(R"("{}": "{}")", key, old), pair, 10,
                               pair + " is not a whole number from 0 to 2147483647."}});
    }
  }
}

TEST(RankTableErrors, SayWhatIsWrongWithTheShape) {
  expect_refusals(
      valid,
      {{R"("device")", R"("devices")", 6, R"(this server has no "device".)"},
       {R"("device_id": "7",)", "", 11, R"(this device has no "device_id".)"},
       {R"("device": [)", R"("device": [], "x": [)", 6, R"("device": [] has no entries.)"},
       {R"("device": [)", R"("device": {}, "x": [)", 6, R"("device": {...} must be a list)"},
       {R"("device": [)", R"("device": [4,)", 6, R"(4 in "device" must be an object)"},
       {R"("device": [)", R"("device": [], "device": [)", 6, R"("device": [...] repeats a key)"},
       {R"("north")", "[]", 6, R"("server_id": [...] must be one line of text.)"},
       {"north", R"(a\u001bb)", 6, R"("server_id": "a\x1bb" must be one line of text.)"},
       {"7001", "70001", 8, R"("host_port": "70001" is not a port)"},
       {R"("version": "1.0")", R"("group_list": [])", 3, R"(stands beside a "server_list")"}});
  expect_refusals(
      samples::version_1_2,
      {{R"([{"server_id": "b"})", R"([{"server_id": "c"})", 3,
        R"("server_id": "c" is not one of the table's servers, or is already in a super pod.)"},
       {R"([{"server_id": "127.*.*.*"})", R"([{"server_id": "b"})", 4, "already in a super pod."},
       {"9", std::string(1025, '9'), 4, R"(999..." is longer than 1024 bytes.)"}});
  expect_refusals(
      samples::groups_with_ranks,
      {{R"("server_id": "y",)", "", 4, R"(this instance has no "server_id".)"},
       {R"("y")", R"(" ")", 4, R"("server_id": " " does not name the instance's server.)"},
       {R"("instance_list")", R"("x")", 2, R"(this group has no "instance_list".)"},
       {R"("instance_list")", R"("instance_list": [], "x")", 2, "has no instances."}});
  EXPECT_THAT(refusal("[{}]"), HasSubstr("[...] is not a rank table, which is a JSON object."));
  EXPECT_EQ(refusal("{}"),
            R"(rank table t.json: the table has neither a "server_list" nor a "group_list", )"
            R"("rank_list" or "server_group_list".)");
}

TEST(RankTableErrors, ShowBadSyntaxAndSuggestTheCure) {
  expect_refusals(
      valid,
      {{R"("1.0",)", R"("1.0")", 4,
        R"(invalid JSON near `"server_count": "2",`: unexpected string literal; expected '}'. )"
        "Is a comma missing before this?"},
       {R"("1.0",)", R"("1.0,)", 3, "Is a closing quote missing?"},
       {R"("1.0")", "'1.0'", 3,
        R"(`"version": '1.0',`: invalid literal. Keys and text need double)"},
       {R"("1.0",)", R"("1.0"，)", 3,
        "Replace curly quotes and full-width punctuation with ASCII."},
       {R"("1.0")", "“1.0”", 3, "Replace curly quotes"},
       {R"("1.0",)", R"("1.0",,)", 3, "unexpected ','"},
       {R"("1.0")", "[,]", 3, "unexpected ','"},
       {R"("1.0")", "1e999", 3, "the number is too large."},
       {R"("1.0")", "/* note", 3, "this /* comment is never closed."},
       {"north", "n\xF6rth", 6, "Save the file as UTF-8."},
       {"]\n}", "]\n}\n{}", 14, "Something follows the end of the table."},
       {"]\n}", "]\n", 12, "unexpected end of the file. It is cut short"}});
}

TEST(RankTableErrors, CallAnEmptyFileEmptyAndABinaryFileBinary) {
  for (const char* bytes : {"", " \r\n\t", "\xEF\xBB\xBF\n", "\xFF\xFE"}) {
    EXPECT_EQ(refusal(bytes), "rank table t.json: the file is empty.");
  }
  EXPECT_THAT(refusal("// later\n"), HasSubstr("the file is empty but for comments."));
  for (const auto& bytes : {"\177ELF\2\1\1\0"s, std::string(valid) + "\0}"s, "\0\0\0\0"s}) {
    EXPECT_THAT(refusal(bytes), StartsWith("rank table t.json: the file is binary"));
  }
  for (const auto bytes : {"\xFF\xFE{\0}"sv, "\xFF\xFE{\0\0\xD8}\0"sv}) {
    EXPECT_THAT(refusal(bytes), HasSubstr("starts like UTF-16LE text, but byte 4 is not valid"));
  }
}

TEST(RankTableLimits, NestingEndsAt32Levels) {
  // The replaced value lies inside three levels.
  const auto nested = [](int levels) {
    return edit(valid, R"("reserve")", std::string(levels - 3, '[') + std::string(levels - 3, ']'));
  };
  EXPECT_EQ(refusal(nested(32)), "accepted");
  for (const int levels : {33, 100'000}) {
    EXPECT_EQ(refusal(nested(levels)),
              "rank table t.json, line 6: the nesting is deeper than the limit of 32 levels.");
  }
}

TEST(RankTableLimits, RanksEndAt65536) {
  std::string devices;
  for (int rank = 65'535; rank >= 0; --rank) {
    devices += fmt::format(R"({{"device_id":{0},"rank_id":{0}}},)", rank);
  }
  const std::string servers = R"({"server_list":[{"device":[)" + devices + "]}";
  const RankTable table = parse(servers + "]}");
  ASSERT_EQ(table.ranks.size(), 65'536U);
  for (int rank = 0; rank < 65'536; ++rank) ASSERT_EQ(table.ranks[rank].device, rank);

  // These texts break off, which shows that the reader stops at the limit.
  std::string entries;
  for (int i = 0; i <= 65'536; ++i) entries += "{},";
  for (const std::string& text : {servers + R"(,{"device":[{)", R"({"server_list":[)" + entries,
                                  R"({"group_list":[{"instance_list":[{"devices":[)" + entries}) {
    EXPECT_THAT(refusal(text), HasSubstr("takes the table over the limit of 65,536 ranks."));
  }
}

class RankTableFiles : public testing::Test {
 protected:
  void SetUp() override {
    std::string pattern = testing::TempDir() + "rank tables XXXXXX";
    ASSERT_NE(mkdtemp(pattern.data()), nullptr);
    folder_ = pattern;
    file_ = folder_ / "表 (copy).JSON";
  }
  void TearDown() override { fs::remove_all(folder_); }

  static void expect_refusal(const fs::path& path, const std::string& reason) {
    EXPECT_EQ(refusal_by([&] { read_rank_table(path); }),
              "rank table " + path.string() + ": " + reason);
  }

  fs::path folder_;
  fs::path file_;
};

TEST_F(RankTableFiles, SizeEndsAt64MiB) {
  std::ofstream(file_) << valid;
  EXPECT_EQ(read_rank_table(file_).ranks, parse(valid).ranks);
  fs::resize_file(file_, 64 << 20);
  EXPECT_EQ(detail::rank_table::read_file(file_).size(), 64U << 20);
  fs::resize_file(file_, (64 << 20) + 1);
  expect_refusal(file_, "the file is larger than the limit of 64 MiB.");
  expect_refusal("/dev/zero", "the file is larger than the limit of 64 MiB.");
}

TEST_F(RankTableFiles, SayWhyTheyCannotBeRead) {
  EXPECT_EQ(refusal_by([] { read_rank_table(""); }), "the path of the rank table is empty.");
  expect_refusal(file_, "cannot read the file: No such file or directory.");
  expect_refusal(folder_, "this is a directory. Name the JSON file in it.");
  // This one opens, and fails at the first read.
  expect_refusal("/proc/self/mem", "cannot read the file: Input/output error.");
  std::ofstream(file_).close();
  expect_refusal(file_, "the file is empty.");
}

TEST_F(RankTableFiles, PipesAreReadToTheirEnd) {
  ASSERT_EQ(mkfifo(file_.c_str(), 0600), 0);
  // Opened for reading too, so that neither side depends on which of them starts first.
  std::fstream pipe(file_, std::ios::in | std::ios::out);
  const std::jthread writer([&] {
    pipe << std::string(2 << 20, ' ') << valid;  // More than a pipe holds.
    pipe.close();
  });
  EXPECT_EQ(read_rank_table(file_).ranks, parse(valid).ranks);
}

TEST_F(RankTableFiles, PipesDoNotHang) {
  ASSERT_EQ(mkfifo(file_.c_str(), 0600), 0);
  expect_refusal(file_, "the pipe is empty, and no process is writing to it.");
  const Descriptor stalled(open(file_.c_str(), O_RDWR));
  ASSERT_EQ(write(stalled.get(), "{", 1), 1);
  EXPECT_THAT(refusal_by([&] { detail::rank_table::read_file(file_, 20ms); }),
              HasSubstr("the pipe is still open, but nothing has arrived for 0.02 s."));
}

}  // namespace
}  // namespace shoal
