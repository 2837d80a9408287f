#include <gmock/gmock.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <future>
#include <random>

#include "bootstrap/host.hpp"
#include "bootstrap/token.hpp"
#include "fuzz_target.hpp"

namespace shoal::detail {
namespace {

using namespace std::chrono_literals;
using Kind = Packet::Kind;
using testing::HasSubstr;

// In a block of just its size, so that a sanitizer sees a read past the end.
void feed(std::string_view bytes) {
  const std::vector<std::uint8_t> exact(bytes.begin(), bytes.end());
  LLVMFuzzerTestOneInput(exact.data(), exact.size());
}

class Dice {
 public:
  int below(std::size_t bound) { return static_cast<int>(engine_() % bound); }

  Packet packet() {
    const int size = 1 + below(below(2) == 0 ? 4 : 65536);
    std::string text(below(16) == 0 ? Packet::longest_text - below(2) : below(40), '\0');
    for (char& each : text) each = static_cast<char>(below(256));
    return {
        static_cast<Kind>(below(7)),          below(size), size,
        static_cast<ErrorCode>(1 + below(9)), text,        static_cast<std::uint32_t>(below(4))};
  }

  void mutate(std::string& bytes) {
    static constexpr std::array<std::uint32_t, 12> edges = {
        0, 1, 6, 7, 9, 10, 4000, 4001, 65536, 65537, 0x80000000, 0xffffffff};
    switch (below(4)) {
      case 0: bytes[below(bytes.size())] = static_cast<char>(below(256)); break;
      case 1: bytes.append(1 + below(3), 'x'); break;
      default: std::memcpy(&bytes[4 * below(8)], &edges.at(below(edges.size())), 4);
    }
  }

 private:
  std::mt19937_64 engine_{20240611};
};

TEST(Packet, SurvivesARoundTripButNoTruncation) {
  Dice dice;
  for (int trial = 0; trial < 500; ++trial) {
    const Packet sent = dice.packet();
    const std::string bytes = sent.encode();
    const auto got = Packet::decode(bytes);
    ASSERT_TRUE(got) << "trial " << trial;
    ASSERT_TRUE(std::tie(got->kind, got->rank, got->size, got->code, got->text, got->version) ==
                std::tie(sent.kind, sent.rank, sent.size, sent.code, sent.text, sent.version));
    for (std::size_t length = 0; length < bytes.size(); ++length) {
      ASSERT_FALSE(Packet::decode({bytes.data(), length})) << "trial " << trial;
    }
    feed(bytes);
    feed(bytes.substr(0, dice.below(bytes.size())));
  }
}

TEST(Packet, HoldsNoMoreThanTheLongestText) {
  std::string bytes = Packet{.kind = Kind::refusal, .text = std::string(9000, 'x')}.encode();
  EXPECT_EQ(Packet::decode(bytes).value().text, std::string(Packet::longest_text, 'x'));
  const std::uint32_t one_more = Packet::longest_text + 1;
  std::memcpy(&bytes[28], &one_more, sizeof one_more);
  EXPECT_FALSE(Packet::decode(bytes + 'x'));
}

TEST(Packet, DecodesAfterMutationJustWhenItIsInRange) {
  constexpr int trials = 5000;
  Dice dice;
  int decoded = 0;
  for (int trial = 0; trial < trials; ++trial) {
    std::string bytes = dice.packet().encode();
    for (int left = 1 + dice.below(2); left > 0; --left) dice.mutate(bytes);
    ASSERT_NO_THROW(feed(bytes)) << "trial " << trial;
    decoded += Packet::decode(bytes).has_value();
  }
  EXPECT_GT(decoded, trials / 10);
  EXPECT_LT(decoded, trials / 2);
}

std::string fresh_token() { return read_token(make_token(), "a fresh token"); }

TEST(Token, IsNewEachTime) { EXPECT_NE(fresh_token(), fresh_token()); }

// The target also mends the checksum, which makes other formats and other hosts of some of these.
TEST(Token, IsRefusedAfterAnyFlippedBit) {
  feed("");
  for (std::size_t bit = 0; bit < 8 * sizeof(RootInfo); ++bit) {
    ASSERT_NO_THROW(feed(std::string(bit / 8, '\0') + static_cast<char>(1 << bit % 8))) << bit;
  }
}

TEST(Token, IsRefusedIfItsTailIsLost) {
  const RootInfo whole = make_token();
  for (std::size_t kept = 0; kept < whole.bytes.size(); ++kept) {
    for (const std::byte filler : {std::byte{0}, std::byte{0xff}}) {
      RootInfo cut = whole;
      std::fill(cut.bytes.begin() + kept, cut.bytes.end(), filler);
      if (cut.bytes == whole.bytes) continue;
      EXPECT_THROW(read_token(cut, "a cut token"), Error) << kept;
    }
  }
}

Descriptor make_file() { return make_memory_file("bootstrap test", 4096); }

class Handshake : public testing::Test {
 protected:
  // Only rank 0 hosts. `on_entry` runs once the rank has the job's file, before it is ready.
  Meeting meeting(
      int rank, int size, const std::function<void()>& on_entry = [] {}) const {
    return {.rank = rank,
            .size = size,
            .token = [this] { return token_; },
            .may_host = rank == 0,
            .timeout = 20s,
            .make_job_file = make_file,
            .enter =
                [on_entry](const Descriptor& /*job_file*/) {
                  on_entry();
                  return make_file();
                }};
  }

  // At a name of our own, for guests that the test plays itself.
  std::future<std::vector<Descriptor>> start_host(int size) const {
    return std::async(std::launch::async, host, meeting(0, size), token_,
                      Socket::listen(name_).value(), deadline_);
  }
  Socket say(const Packet& packet) const {
    Socket guest = Socket::connect(name_).value();
    EXPECT_TRUE(guest.send(packet, deadline_));
    return guest;
  }
  Socket::Arrival hear(const Socket& guest) const {
    for (;;) {
      pollfd readable = guest.readable();
      wait_for_any({&readable, 1}, deadline_);
      auto arrival = guest.receive();
      if (arrival.closed || arrival.packet || Clock::now() >= deadline_) return arrival;
    }
  }

  const std::string token_ = fresh_token();
  const std::string name_ = "shoal-test-" + std::to_string(std::random_device()());
  const Clock::time_point deadline_ = deadline_after(20s);
};

void expect_error(const std::function<void()>& action, ErrorCode code, const std::string& words) {
  try {
    action();
    ADD_FAILURE() << "no error, instead of: " << words;
  } catch (const Error& error) {
    EXPECT_EQ(error.code(), code);
    EXPECT_THAT(error.what(), HasSubstr(words));
  }
}

// Fork before starting a thread.
pid_t meet_in_a_child(const Meeting& meeting) {
  const pid_t child = fork();
  if (child < 0) throw std::system_error(errno, std::generic_category(), "fork");
  if (child > 0) return child;
  try {
    meet(meeting);
  } catch (...) {
    _exit(1);
  }
  _exit(0);
}

void kill_and_reap(pid_t child) {
  kill(child, SIGKILL);
  waitpid(child, nullptr, 0);
}

TEST_F(Handshake, RefusesAnotherWireVersionByNameAndTellsEverybody) {
  auto hosting = start_host(4);
  const auto early = say({.kind = Kind::hello, .rank = 1, .size = 4, .text = token_});
  ASSERT_EQ(hear(early).packet.value().kind, Kind::welcome);
  const auto newer =
      say({.kind = Kind::hello, .rank = 2, .size = 4, .text = token_, .version = 1234});
  const auto late = say({.kind = Kind::hello, .rank = 3, .size = 4, .text = token_});

  const std::string words =
      "rank 2 speaks protocol 1234, but rank 0 speaks " + std::to_string(wire_version) + ".";
  for (const Socket* guest : {&early, &newer, &late}) {
    const auto [closed, packet, files] = hear(*guest);
    ASSERT_TRUE(packet);
    EXPECT_EQ(packet->kind, Kind::refusal);
    EXPECT_EQ(packet->code, ErrorCode::mismatch);
    EXPECT_THAT(packet->text, HasSubstr(words));
    EXPECT_TRUE(files.empty());
  }
  expect_error([&] { hosting.get(); }, ErrorCode::mismatch, words);
}

TEST_F(Handshake, IgnoresAGuestWithoutTheTokenAndKeepsItsRankFree) {
  auto hosting = start_host(2);
  const std::vector<Packet> strangers = {
      {.kind = Kind::hello, .rank = 1, .size = 2, .text = fresh_token()},
      {.kind = Kind::hello, .rank = 1, .size = 2, .text = token_.substr(0, token_.size() - 1)},
      {.kind = Kind::hello, .rank = 1, .size = 2, .text = token_ + '\0'},
      {.kind = Kind::hello, .rank = 1, .size = 2},
      // With the token, each of these would fail the job.
      {.kind = Kind::hello, .rank = 0, .size = 2, .text = fresh_token()},
      {.kind = Kind::hello, .rank = 7, .size = 8, .text = fresh_token()},
      {.kind = Kind::hello, .rank = 1, .size = 2, .text = fresh_token(), .version = 1234},
      {.kind = Kind::give_up, .text = "1"},
  };
  for (const Packet& stranger : strangers) {
    const auto [closed, packet, files] = hear(say(stranger));
    EXPECT_TRUE(closed && files.empty()) << "stranger " << &stranger - strangers.data();
  }

  const auto guest = say({.kind = Kind::hello, .rank = 1, .size = 2, .text = token_});
  ASSERT_EQ(hear(guest).packet.value().kind, Kind::welcome);
  const Descriptor own = make_file();
  ASSERT_TRUE(guest.send({.kind = Kind::ready}, deadline_, {&own, 1}));
  EXPECT_EQ(hear(guest).files.size(), 2);
  EXPECT_EQ(hear(guest).packet.value().kind, Kind::start);
  EXPECT_EQ(hosting.get().at(1).inode(), own.inode());
}

TEST_F(Handshake, HostAndGuestsNameAGuestThatIsKilledAfterItsWelcome) {
  const pid_t victim = meet_in_a_child(meeting(2, 3, [] { raise(SIGSTOP); }));
  auto hosting = std::async(std::launch::async, meet, meeting(0, 3));
  int status = 0;
  ASSERT_EQ(waitpid(victim, &status, WUNTRACED), victim);
  ASSERT_TRUE(WIFSTOPPED(status));
  const Meeting survivor = meeting(1, 3, [&] { kill(victim, SIGKILL); });
  expect_error([&] { meet(survivor); }, ErrorCode::peer_died, "rank 2 died");
  expect_error([&] { hosting.get(); }, ErrorCode::peer_died, "rank 2 died");
  kill_and_reap(victim);
}

TEST_F(Handshake, AGuestNamesAHostThatIsKilledAfterItsWelcome) {
  Meeting hosts = meeting(2, 3);
  hosts.may_host = true;
  const pid_t victim = meet_in_a_child(hosts);
  const Meeting survivor = meeting(1, 3, [&] { kill(victim, SIGKILL); });
  expect_error([&] { meet(survivor); }, ErrorCode::peer_died, "rank 2 died");
  kill_and_reap(victim);
}

}  // namespace
}  // namespace shoal::detail
