// Runs the ranks' flows in one thread, in a random order, over the least that channels may offer:
// each rank has room for one short message on each hop. Every byte is counted.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <random>
#include <set>

#include "moe/cases.hpp"
#include "moe/moe_runner.hpp"

namespace shoal::test {
namespace {

using detail::Hop;

class SimulatedRank final : public detail::RowChannels, public Calls<SimulatedRank> {
 public:
  SimulatedRank(int rank, const std::vector<int>& hosts, std::size_t chunk,
                std::deque<SimulatedRank>& all)
      : bytes_to(hosts.size()),
        tree_(rank, hosts),
        runner({*this, tree_, detail::best_kernels(), rank + 1U, chunk}),
        largest_(chunk),
        all_(all) {}

  void run(const Call& call) const {
    call_.assign(call);
    runner.start(*call_, ++calls_);
  }
  bool is_drained() const { return slots_[0].readers.empty() && slots_[1].readers.empty(); }

  std::vector<std::size_t> bytes_to;
  std::size_t bytes_written = 0;

 private:
  detail::RelayTree tree_;

 public:
  mutable detail::MoeRunner runner;

 private:
  struct Slot {
    std::vector<std::byte> payload;
    std::set<int> readers;
  };

  std::size_t largest_message() const override { return largest_; }
  bool is_remote(int peer) const override { return tree_.host_of(peer) != tree_.own_host(); }
  int multicast(Hop hop, std::span<const int> peers, std::size_t bytes,
                detail::PayloadWriter write) override {
    Slot& slot = slots_.at(static_cast<int>(hop));
    if (!slot.readers.empty()) return *slot.readers.begin();
    EXPECT_LE(bytes, largest_);
    slot = {std::vector<std::byte>(bytes), {peers.begin(), peers.end()}};
    write(slot.payload.data());
    bytes_written += bytes;
    for (const int peer : peers) bytes_to[peer] += bytes;
    return sent;
  }
  bool send(int peer, std::span<const std::byte> payload) override {
    std::vector<std::byte>& message = remote_[peer];
    if (!message.empty()) return false;
    EXPECT_LE(payload.size(), largest_);
    message.assign(payload.begin(), payload.end());
    bytes_to[peer] += payload.size();
    return true;
  }
  const std::byte* peek(Hop hop, int peer, std::size_t bytes) override {
    const Slot& slot = all_[peer].slots_.at(static_cast<int>(hop));
    const auto& message = is_remote(peer) ? all_[peer].remote_[tree_.rank()] : slot.payload;
    if (is_remote(peer) ? message.empty() : !slot.readers.contains(tree_.rank())) return nullptr;
    if (message.size() != bytes) throw std::runtime_error("a message has the wrong length");
    return message.data();
  }
  void take(Hop hop, int peer, std::size_t /*bytes*/) override {
    if (is_remote(peer)) return all_[peer].remote_[tree_.rank()].clear();
    all_[peer].slots_.at(static_cast<int>(hop)).readers.erase(tree_.rank());
  }

  std::size_t largest_;
  std::deque<SimulatedRank>& all_;
  std::array<Slot, 2> slots_;
  std::map<int, std::vector<std::byte>> remote_;
  mutable OwnedCall call_;
  mutable std::uint64_t calls_ = 0;
};

class Simulation {
 public:
  Simulation(const MoeCase& spec, const std::vector<int>& hosts, std::size_t chunk)
      : random_(spec.seed) {
    for (int rank = 0; rank < std::ssize(hosts); ++rank) {
      ranks.emplace_back(rank, hosts, chunk, ranks);
      data.emplace_back(spec, rank);
    }
  }

  // Makes one call on every rank. The counters then hold that call's bytes.
  template <class Start>
  void run(Start start) {
    std::vector<SimulatedRank*> running;
    for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
      std::ranges::fill(ranks[rank].bytes_to, ranks[rank].bytes_written = 0);
      start(data[rank], ranks[rank]);
      running.push_back(&ranks[rank]);
    }
    // A fragment moves without ending a step, so a stall must last for many turns.
    for (int idle = 0; !running.empty(); ++idle) {
      ASSERT_LT(idle, 20'000) << "the ranks are deadlocked";
      if (running[random_() % running.size()]->runner.advance()) idle = 0;
      std::erase_if(running, [](const SimulatedRank* each) { return each->runner.is_finished(); });
    }
    for (const SimulatedRank& each : ranks) {
      EXPECT_TRUE(each.is_drained());
      EXPECT_FALSE(each.runner.refusal()) << each.runner.refusal()->what();
    }
  }
  void route() {
    run([](MoeRank& each, auto& calls) { each.route(calls); });
  }
  void dispatch() {
    run([](MoeRank& each, auto& calls) { each.dispatch(calls); });
  }
  void combine() {
    run([](MoeRank& each, auto& calls) { each.combine(calls); });
  }

  std::deque<SimulatedRank> ranks;
  std::deque<MoeRank> data;

 private:
  std::mt19937_64 random_;
};

TEST(MoeFlows, NeverDeadlockAndAreRightOnAnyHosts) {
  for (std::uint64_t seed = 0; seed < 250 && !HasFailure(); ++seed) {
    std::mt19937 random(seed);
    std::vector<int> hosts{0};
    for (std::size_t more = random() % 9; more > 0; --more) {
      const int known = *std::ranges::max_element(hosts) + 1;
      hosts.push_back(static_cast<int>(random() % std::min<std::size_t>(known + 1, 1 + seed % 4)));
    }
    const MoeCase spec = MoeCase::random(seed, static_cast<int>(hosts.size()));
    Simulation simulation(spec, hosts, std::size_t{64} << random() % 7);
    simulation.route();
    simulation.dispatch();
    simulation.combine();
    for (const MoeRank& each : simulation.data) each.check();
  }
}

// Each rank's arguments reach each of its children.
constexpr std::size_t summary_bytes = 224;

TEST(MoeFlows, SendATokenToAHostOnceAndOneSumBack) {
  const std::vector hosts{0, 0, 0, 1, 1, 1};
  for (const bool quantizes : {false, true}) {
    const MoeCase spec{.tokens = {30, 30, 30, 30, 30, 30},
                       .hidden = 256,
                       .top_k = 4,
                       .experts = {24},
                       .quantizes = quantizes};
    Simulation simulation(spec, hosts, 4096);
    simulation.route();
    std::size_t out = 6 * summary_bytes;
    std::size_t back = 6 * summary_bytes;
    for (int rank = 0; rank < 6; ++rank) {
      for (std::size_t token = 0; token < 30; ++token) {
        const std::vector<int> rows = simulation.data[rank].rows_by_rank(token);
        const int there = rank < 3 ? rows[3] + rows[4] + rows[5] : rows[0] + rows[1] + rows[2];
        if (there == 0) continue;
        out += quantizes ? 256 + 4 : 256 * 2;
        back += 4 * there + (there == 1 ? 256 * 2 : 256 * 4);
      }
    }
    const auto between_hosts = [&] {
      std::size_t bytes = 0;
      for (int pair = 0; pair < 36; ++pair) {
        if (hosts[pair / 6] != hosts[pair % 6])
          bytes += simulation.ranks[pair / 6].bytes_to[pair % 6];
      }
      return bytes;
    };
    simulation.dispatch();
    EXPECT_EQ(between_hosts(), out);
    simulation.combine();
    EXPECT_EQ(between_hosts(), back);
  }
}

TEST(MoeFlows, WriteATokenOnceForAllRanksOfAHost) {
  const MoeCase spec{.tokens = {30, 0, 0, 0}, .hidden = 256, .top_k = 3, .experts = {8}};
  Simulation simulation(spec, {0, 0, 0, 0}, 4096);
  std::size_t out = summary_bytes;
  std::vector back(4, summary_bytes);
  for (std::size_t token = 0; token < 30; ++token) {
    const std::vector<int> rows = simulation.data[0].rows_by_rank(token);
    if (rows[0] != 3) out += 256 * 2;
    for (int rank = 1; rank < 4; ++rank) back[rank] += std::min(rows[rank], 2) * 256 * 2;
  }
  simulation.route();
  simulation.dispatch();
  EXPECT_EQ(simulation.ranks[0].bytes_written, out);
  simulation.combine();
  for (int rank = 1; rank < 4; ++rank) EXPECT_EQ(simulation.ranks[rank].bytes_to[0], back[rank]);
}

}  // namespace
}  // namespace shoal::test
