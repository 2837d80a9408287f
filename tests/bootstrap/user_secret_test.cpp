// The file that holds a user's secret.
#include "bootstrap/user_secret.hpp"

#include <gmock/gmock.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <future>
#include <latch>
#include <set>

#include "shoal/error.hpp"

namespace shoal::detail {
namespace {

namespace fs = std::filesystem;

class UserSecret : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_NE(mkdtemp(home_.data()), nullptr);
    setenv("HOME", home_.c_str(), 1);
  }
  void TearDown() override { fs::remove_all(home_); }

  fs::path file() const { return home_ + "/.shoal/secret"; }
  std::string contents() const {
    std::ifstream stream(file());
    return {std::istreambuf_iterator<char>(stream), {}};
  }
  void store(const std::string& text) const {
    fs::create_directory(file().parent_path());
    std::ofstream(file()) << text;
    fs::permissions(file(), private_);
  }

  const fs::perms private_ = fs::perms::owner_read | fs::perms::owner_write;
  std::string home_ = fs::temp_directory_path() / "shoal-test-XXXXXX";
};

TEST_F(UserSecret, IsMadeOnceAndPrivatelyByRanksThatRace) {
  std::set<std::string> all;
  for (int round = 1; round <= 5; ++round) {
    fs::remove_all(file().parent_path());
    std::latch start(8);
    std::vector<std::future<std::string>> ranks(8);
    for (auto& rank : ranks) {
      rank = std::async(std::launch::async, [&] {
        start.arrive_and_wait();
        return user_secret();
      });
    }
    for (auto& rank : ranks) all.insert(rank.get());
    ASSERT_EQ(std::ssize(all), round);
  }
  EXPECT_THAT(contents(), testing::MatchesRegex("shoal-secret 1\n[0-9a-f]{64}\n"));
  EXPECT_EQ(fs::status(file()).permissions(), private_);
  EXPECT_EQ(fs::status(file().parent_path()).permissions(), fs::perms::owner_all);
  EXPECT_EQ(std::distance(fs::directory_iterator(file().parent_path()), {}), 1);
}

TEST_F(UserSecret, IsTheSameAfterCopyingOrEditing) {
  for (const char* text :
       {"shoal-secret 1\n0123456789abcdef\n", "\xef\xbb\xbfshoal-secret 1\r\n0123456789abcdef\r\n",
        "# The lab's.\n  shoal-secret 1 01234567\n89abcdef # Wrapped.", "0123456789abcdef"}) {
    store(text);
    EXPECT_EQ(user_secret(), "0123456789abcdef") << text;
  }
  fs::permissions(file(), fs::perms::group_read | fs::perms::others_read, fs::perm_options::add);
  EXPECT_EQ(user_secret(), "0123456789abcdef");
  EXPECT_EQ(fs::status(file()).permissions(), private_);
}

TEST_F(UserSecret, IsRefusedByNameAndKeptIfItIsOfNoUse) {
  const auto refusal = [&](const std::string& words) {
    return testing::ThrowsMessage<Error>(testing::AllOf(testing::HasSubstr(".shoal/secret"),
                                                        testing::HasSubstr("SHOAL_TOKEN"),
                                                        testing::HasSubstr(words)));
  };
  const std::pair<std::string, const char*> cases[] = {
      {"", "fewer than 16"},
      {"shoal-secret 1\n", "fewer than 16"},
      {"shoal-secret 2\n0123456789abcdef\n", "another format"},
      {std::string(5000, 'x'), "longer than"}};
  for (const auto& [text, words] : cases) {
    store(text);
    EXPECT_THAT(user_secret, refusal(words));
    EXPECT_EQ(contents(), text);
  }
  setenv("HOME", (home_ + "/absent").c_str(), 1);
  EXPECT_THAT(user_secret, refusal("cannot be made"));
}

}  // namespace
}  // namespace shoal::detail
