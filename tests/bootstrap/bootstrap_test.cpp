#include <gmock/gmock.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <future>
#include <random>

#include "base/mapping.hpp"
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
        static_cast<Kind>(below(16)),         below(size), size,
        static_cast<ErrorCode>(1 + below(9)), text,        static_cast<std::uint32_t>(below(4))};
  }

  void mutate(std::string& bytes) {
    static constexpr std::array<std::uint32_t, 12> edges = {
        0, 1, 15, 16, 9, 10, 4000, 4001, 65536, 65537, 0x80000000, 0xffffffff};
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

TEST(Proofs, HoldOnlyIfNoBitOfTheHandshakeIsFlipped) {
  for (char packet = 0; packet < 4; ++packet) {
    ASSERT_NO_THROW(feed({&packet, 1}));
    for (std::size_t bit = 0; bit < 8 * (Packet::head_bytes + 64); ++bit) {
      const std::string flips = std::string(bit / 8, '\0') + static_cast<char>(1 << bit % 8);
      ASSERT_NO_THROW(feed(packet + flips)) << "bit " << bit << " of packet " << +packet;
    }
  }
}

TEST(Proofs, AreNotMadeByRandomPackets) {
  constexpr std::array kinds = {Kind::hello, Kind::rival, Kind::challenge, Kind::proof,
                                Kind::denial};
  Dice dice;
  for (int trial = 0; trial < 2000; ++trial) {
    std::string stream;
    for (int left = 1 + dice.below(3); left > 0; --left) {
      Packet packet = dice.packet();
      packet.kind = kinds.at(dice.below(kinds.size()));
      packet.text.resize(32 * dice.below(3) + dice.below(8) / 7, 'x');
      stream += packet.encode();
    }
    if (dice.below(4) == 0) dice.mutate(stream);
    ASSERT_NO_THROW(feed(stream)) << "trial " << trial;
  }
}

TEST(Proofs, CannotBeUsedTwiceOrByTheOtherSide) {
  const Credentials job{.token = "secret"};
  const Packet claim{.kind = Kind::hello, .rank = 1, .size = 2};
  ClientHandshake client(job, true, claim);
  ServerHandshake server(job, true);
  const Packet challenge = server.answer(client.hello()).value();
  const Packet clients_proof = client.answer(challenge).value();
  const Packet servers_proof = server.answer(clients_proof).value();
  ASSERT_EQ(server.state(), HandshakeState::accepted);

  ServerHandshake later_server(job, true);
  later_server.answer(client.hello());
  EXPECT_EQ(later_server.answer(clients_proof).value().kind, Kind::denial);
  ClientHandshake later_client(job, true, claim);
  later_client.answer(challenge);
  later_client.answer(servers_proof);
  EXPECT_EQ(later_client.state(), HandshakeState::stranger);
  client.answer(clients_proof);
  EXPECT_EQ(client.state(), HandshakeState::stranger);
}

TEST(Proofs, AReleaseThatSendsItsTokenIsToldToUpgrade) {
  const Credentials job{.token = "secret"};
  ServerHandshake server(job, true);
  const auto reply = server.answer({.kind = Kind::hello, .text = "secret", .version = 2});
  EXPECT_EQ(reply.value().kind, Kind::refusal);
  EXPECT_THAT(reply.value().text, HasSubstr("speaks protocol 2"));
  EXPECT_EQ(server.state(), HandshakeState::stranger);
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
            .credentials = [this] { return job_; },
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
    return std::async(std::launch::async, host, meeting(0, size), job_,
                      Socket::listen(name_).value(), deadline_);
  }
  Socket say(const Packet& packet) const {
    Socket guest = Socket::connect(name_).value();
    EXPECT_TRUE(guest.send(packet, deadline_));
    return guest;
  }
  Socket::Arrival hear(const Socket& guest) {
    for (;;) {
      pollfd readable = guest.readable();
      wait_for_any({&readable, 1}, deadline_);
      auto arrival = guest.receive();
      if (arrival.packet) traffic_ += arrival.packet->encode();
      if (arrival.closed || arrival.packet || Clock::now() >= deadline_) return arrival;
    }
  }

  // Goes through the handshake as far as the host lets it.
  HandshakeState greet(const Socket& guest, const Packet& claim, const Credentials& credentials) {
    ClientHandshake handshake(credentials, guest.is_remote(), claim);
    for (std::optional<Packet> next = handshake.hello(); next;) {
      traffic_ += next->encode();
      guest.send(*next, deadline_);
      const auto packet = hear(guest).packet;
      next = packet ? handshake.answer(*packet) : std::nullopt;
    }
    return handshake.state();
  }
  Socket join(const Packet& claim) {
    Socket guest = Socket::connect(name_).value();
    EXPECT_EQ(greet(guest, claim, job_), HandshakeState::accepted);
    return guest;
  }

  std::string traffic_;
  const Credentials job_{.token = fresh_token(), .identity = "job"};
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
  const auto early = join({.kind = Kind::hello, .rank = 1, .size = 4});
  ASSERT_EQ(hear(early).packet.value().kind, Kind::welcome);
  const auto newer = join({.kind = Kind::hello, .rank = 2, .size = 4, .version = 1234});
  const auto late = join({.kind = Kind::hello, .rank = 3, .size = 4});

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
  const std::vector<Credentials> others = {
      {fresh_token(), job_.identity},
      {job_.token.substr(0, job_.token.size() - 1), job_.identity},
      {job_.token + 'x', job_.identity},
      {"", job_.identity},
      {job_.token, "another job"},
  };
  // With the token, all but the first would fail the job.
  const std::vector<Packet> claims = {
      {.kind = Kind::hello, .rank = 1, .size = 2},
      {.kind = Kind::hello, .rank = 0, .size = 2},
      {.kind = Kind::hello, .rank = 7, .size = 8},
      {.kind = Kind::hello, .rank = 1, .size = 2, .version = 1234},
  };
  for (const Credentials& other : others) {
    for (const Packet& claim : claims) {
      const Socket stranger = Socket::connect(name_).value();
      EXPECT_NE(greet(stranger, claim, other), HandshakeState::accepted);
      const auto [closed, packet, files] = hear(stranger);
      EXPECT_TRUE(closed && files.empty());
    }
  }
  for (const Kind kind : {Kind::give_up, Kind::refusal, Kind::hello}) {
    EXPECT_TRUE(hear(say({.kind = kind, .rank = 1, .size = 2, .text = job_.token})).closed);
  }

  const auto guest = join({.kind = Kind::hello, .rank = 1, .size = 2});
  ASSERT_EQ(hear(guest).packet.value().kind, Kind::welcome);
  const Descriptor own = make_file();
  ASSERT_TRUE(guest.send({.kind = Kind::ready}, deadline_, {&own, 1}));
  EXPECT_EQ(hear(guest).files.size(), 2);
  EXPECT_EQ(hear(guest).packet.value().kind, Kind::start);
  EXPECT_EQ(inode_of(hosting.get().at(1)), inode_of(own));
}

TEST_F(Handshake, SendsNeitherTheTokenNorTheJobsKeyOverTcp) {
  std::vector<Descriptor> door;
  const Endpoint address = Endpoint::local_end(door.emplace_back(listen_at(Endpoint::loopback())));
  Mac key{};
  Meeting hosts = meeting(0, 2);
  hosts.open_door = [&] { return std::exchange(door, {}); };
  hosts.make_card = [](const Endpoint& /*own*/, bool /*with_host*/) { return "card"; };
  hosts.read_cards = [&](const auto& /*cards*/, const Mac& given) { key = given; };
  auto hosting = std::async(std::launch::async, meet, hosts);

  const Socket guest = Socket::dial({address}, false).value();
  ASSERT_EQ(greet(guest, {.kind = Kind::hello, .rank = 1, .size = 2}, job_),
            HandshakeState::accepted);
  ASSERT_EQ(hear(guest).packet.value().kind, Kind::welcome);
  guest.send({.kind = Kind::ready}, deadline_);
  CardRequest request;
  hear(guest).packet.value().text.copy(reinterpret_cast<char*>(&request), sizeof request);
  guest.send({.kind = Kind::card, .text = "mine"}, deadline_);
  EXPECT_EQ(hear(guest).packet.value().text, "cardmine");
  EXPECT_EQ(hear(guest).packet.value().kind, Kind::start);
  hosting.get();
  EXPECT_EQ(key, derive_job_key(job_.token, request.key_or_salt));
  EXPECT_EQ(traffic_.find(bytes_in(key).substr(0, 8)), traffic_.npos);
  EXPECT_EQ(traffic_.find(job_.token.substr(0, 8)), traffic_.npos);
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
