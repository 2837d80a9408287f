// The settings and secrets with which an encrypted job starts, or is refused.
#include <array>
#include <cstring>

#include "hosts/cluster.hpp"

namespace shoal::test {
namespace {

enum class Start { launcher, root_info, store, all_gather, rank_table };
constexpr std::array every_start = {Start::launcher, Start::root_info, Start::store,
                                    Start::all_gather, Start::rank_table};

Communicator join(Start start, const Job::Self& self, Folder& store) {
  const Options options{.start_timeout = 20s};
  int round = 0;
  const auto all_gather = [&](std::span<const std::byte> own, std::span<std::byte> all) {
    store.set(text(++round, self.rank), {reinterpret_cast<const char*>(own.data()), own.size()});
    for (int rank = 0; rank < self.size; ++rank)
      std::memcpy(&all[rank * own.size()], store.get(text(round, rank)).data(), own.size());
  };
  switch (start) {
    case Start::launcher: return init(options);
    case Start::root_info: return self.join(options);
    case Start::store: return init(store, self.rank, self.size, options);
    case Start::all_gather: return init(all_gather, self.rank, self.size, options);
    case Start::rank_table: break;
  }
  const std::string table = store.path(text("table", self.rank));
  write_file(table, R"({"server_list": [
      {"server_id": "a", "device": [{"device_id": 0, "rank_id": 0}]},
      {"server_id": "b", "device": [{"device_id": 0, "rank_id": 1},
                                    {"device_id": 1, "rank_id": 2}]}]})");
  return init_from_rank_table(table, self.rank, options);
}

TEST(EncryptedStart, FailsOnEveryRankIfOneDisagrees) {
  Cluster::with({.hosts = 2}, [](const Cluster& cluster) {
    for (const Start start : every_start) {
      for (const int other_host : {0, 1}) {
        Folder store;
        const int odd_rank = (static_cast<int>(start) + other_host) % 3;
        const auto rank = [&](const Job::Self& self) {
          set_variable("SHOAL_ENCRYPT", self.rank == odd_rank ? other_host : 1 - other_host);
          const std::string odd = rank_name(odd_rank) + (other_host == 1 ? " has" : " does not");
          EXPECT_TRUE(throws([&] { join(start, self, store); }, ErrorCode::mismatch,
                             {"SHOAL_ENCRYPT=1", odd}));
        };
        cluster.launch({0, other_host, other_host}, rank).finish();
      }
    }
  });
}

// So whoever reads the store, or overhears the root info, still lacks the key.
TEST(EncryptedStart, NeedsTheUsersSecretBesideATokenThatTheFrameworkCarried) {
  Cluster::with({.hosts = 2}, [](const Cluster& cluster) {
    setenv("SHOAL_ENCRYPT", "1", 1);
    const std::array<Folder, 2> homes;
    for (const Start start : {Start::root_info, Start::store, Start::all_gather}) {
      for (const bool shares_home : {false, true}) {
        Folder store;
        const auto rank = [&](const Job::Self& self) {
          setenv("HOME", homes.at(shares_home ? 0 : self.rank).path("").c_str(), 1);
          if (shares_home) return run_case(join(start, self, store), {.floats = Floats::exact});
          EXPECT_TRUE(throws([&] { join(start, self, store); }, ErrorCode::mismatch,
                             {"SHOAL_ENCRYPT=1", "same secret", "SHOAL_TOKEN"}));
        };
        cluster.launch({0, 1}, rank).finish();
      }
    }
  });
}

TEST(EncryptedStart, RefusesAMisspeltValueUcxAndAShortToken) {
  isolated([] {
    const auto refuses = [](Words words) {
      return throws([] { init_all(2); }, ErrorCode::invalid_argument, words);
    };
    setenv("SHOAL_ENCRYPT", "yes", 1);
    EXPECT_TRUE(refuses({"\"yes\"", "SHOAL_ENCRYPT", "0, 1"}));
    setenv("SHOAL_ENCRYPT", "1", 1);
    setenv("SHOAL_TRANSPORT", "ucx", 1);
    EXPECT_TRUE(refuses({"SHOAL_ENCRYPT=1", "SHOAL_TRANSPORT=ucx"}));
    setenv("SHOAL_TRANSPORT", "tcp", 1);
    setenv("SHOAL_TOKEN", "job-17", 1);
    EXPECT_TRUE(refuses({"SHOAL_TOKEN", "16 characters"}));
  });
}

}  // namespace
}  // namespace shoal::test
