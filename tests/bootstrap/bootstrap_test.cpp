// The bootstrap's packets, handshake and root info, and the server as its clients see it.
#include <gmock/gmock.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <future>
#include <random>

#include "base/mapping.hpp"
#include "bootstrap/roles.hpp"
#include "bootstrap/root_info.hpp"
#include "fuzz_target.hpp"

namespace shoal::detail {
namespace {

using namespace std::chrono_literals;
using Kind = Packet::Kind;
using testing::HasSubstr;

// Copies the bytes to a block of exactly their size, so that a sanitizer sees a read past the end.
void feed(std::string_view bytes) {
  const std::vector<std::uint8_t> exact(bytes.begin(), bytes.end());
  LLVMFuzzerTestOneInput(exact.data(), exact.size());
}

class PacketFuzzer {
 public:
  int below(std::size_t bound) { return static_cast<int>(engine_() % bound); }

  Packet packet() {
    const int size = 1 + below(below(2) == 0 ? 4 : 65536);
    std::string text(below(16) == 0 ? Packet::max_text_bytes - below(2) : below(40), '\0');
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
  PacketFuzzer fuzzer;
  for (int trial = 0; trial < 500; ++trial) {
    const Packet sent = fuzzer.packet();
    const std::string bytes = sent.encode();
    const auto got = Packet::decode(bytes);
    ASSERT_TRUE(got) << "trial " << trial;
    ASSERT_TRUE(std::tie(got->kind, got->rank, got->size, got->code, got->text, got->version) ==
                std::tie(sent.kind, sent.rank, sent.size, sent.code, sent.text, sent.version));
    for (std::size_t length = 0; length < bytes.size(); ++length) {
      ASSERT_FALSE(Packet::decode({bytes.data(), length})) << "trial " << trial;
    }
    feed(bytes);
    feed(bytes.substr(0, fuzzer.below(bytes.size())));
  }
}

TEST(Packet, HoldsNoMoreThanTheLongestText) {
  std::string bytes = Packet{.kind = Kind::error, .text = std::string(9000, 'x')}.encode();
  EXPECT_EQ(Packet::decode(bytes).value().text, std::string(Packet::max_text_bytes, 'x'));
  const std::uint32_t one_more = Packet::max_text_bytes + 1;
  std::memcpy(&bytes[28], &one_more, sizeof one_more);
  EXPECT_FALSE(Packet::decode(bytes + 'x'));
}

TEST(Packet, DecodesAfterMutationJustWhenItIsInRange) {
  constexpr int trials = 5000;
  PacketFuzzer fuzzer;
  int decoded = 0;
  for (int trial = 0; trial < trials; ++trial) {
    std::string bytes = fuzzer.packet().encode();
    for (int left = 1 + fuzzer.below(2); left > 0; --left) fuzzer.mutate(bytes);
    ASSERT_NO_THROW(feed(bytes)) << "trial " << trial;
    decoded += Packet::decode(bytes).has_value();
  }
  EXPECT_GT(decoded, trials / 10);
  EXPECT_LT(decoded, trials / 2);
}

TEST(HandshakeProofs, HoldOnlyIfNoBitOfTheHandshakeIsFlipped) {
  for (char packet = 0; packet < 4; ++packet) {
    ASSERT_NO_THROW(feed({&packet, 1}));
    for (std::size_t bit = 0; bit < 8 * (Packet::header_bytes + 64); ++bit) {
      const std::string flips = std::string(bit / 8, '\0') + static_cast<char>(1 << bit % 8);
      ASSERT_NO_THROW(feed(packet + flips)) << "bit " << bit << " of packet " << +packet;
    }
  }
}

TEST(HandshakeProofs, AreNotMadeByRandomPackets) {
  constexpr std::array kinds = {Kind::hello, Kind::server_hello, Kind::challenge, Kind::proof,
                                Kind::denial};
  PacketFuzzer fuzzer;
  for (int trial = 0; trial < 2000; ++trial) {
    std::string stream;
    for (int left = 1 + fuzzer.below(3); left > 0; --left) {
      Packet packet = fuzzer.packet();
      packet.kind = kinds.at(fuzzer.below(kinds.size()));
      packet.text.resize(32 * fuzzer.below(3) + fuzzer.below(8) / 7, 'x');
      stream += packet.encode();
    }
    if (fuzzer.below(4) == 0) fuzzer.mutate(stream);
    ASSERT_NO_THROW(feed(stream)) << "trial " << trial;
  }
}

TEST(HandshakeProofs, CannotBeUsedTwiceOrByTheOtherSide) {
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
  EXPECT_EQ(later_client.state(), HandshakeState::unrelated);
  client.answer(clients_proof);
  EXPECT_EQ(client.state(), HandshakeState::unrelated);
}

TEST(HandshakeProofs, AReleaseThatSendsItsTokenIsToldToUpgrade) {
  const Credentials job{.token = "secret"};
  ServerHandshake server(job, true);
  const auto reply = server.answer({.kind = Kind::hello, .text = "secret", .version = 2});
  EXPECT_EQ(reply.value().kind, Kind::error);
  EXPECT_THAT(reply.value().text, HasSubstr("speaks protocol 2"));
  EXPECT_EQ(server.state(), HandshakeState::unrelated);
}

std::string fresh_token() { return token_of(new_root_info(), "fresh root info"); }

TEST(RootInfoFormat, HasANewTokenEachTime) { EXPECT_NE(fresh_token(), fresh_token()); }

// The fuzz target also repairs the checksum, so some flips give another format or another host.
TEST(RootInfoFormat, IsRefusedAfterAnyFlippedBit) {
  feed("");
  for (std::size_t bit = 0; bit < 8 * sizeof(RootInfo); ++bit) {
    ASSERT_NO_THROW(feed(std::string(bit / 8, '\0') + static_cast<char>(1 << bit % 8))) << bit;
  }
}

TEST(RootInfoFormat, IsRefusedIfItsTailIsLost) {
  const RootInfo whole = new_root_info();
  for (std::size_t kept = 0; kept < whole.bytes.size(); ++kept) {
    for (const std::byte filler : {std::byte{0}, std::byte{0xff}}) {
      RootInfo cut = whole;
      std::fill(cut.bytes.begin() + kept, cut.bytes.end(), filler);
      if (cut.bytes == whole.bytes) continue;
      EXPECT_THROW(token_of(cut, "truncated root info"), Error) << kept;
    }
  }
}

Descriptor make_file() { return make_memory_file("bootstrap test", 4096); }

class BootstrapProtocol : public testing::Test {
 protected:
  // Only rank 0 may serve. `on_attach` runs once the rank has the job's file, before it is ready.
  Bootstrap bootstrap(
      int rank, int size, const std::function<void()>& on_attach = [] {}) const {
    return {.rank = rank,
            .size = size,
            .credentials = [this] { return job_; },
            .may_serve = rank == 0,
            .timeout = 20s,
            .make_job_file = make_file,
            .attach =
                [on_attach](const Descriptor& /*job_file*/) {
                  on_attach();
                  return make_file();
                }};
  }

  // Starts a server at a private socket name, for clients that the test plays itself.
  std::future<std::vector<Descriptor>> start_server(int size) const {
    return std::async(std::launch::async, run_server, bootstrap(0, size), job_,
                      Socket::listen_local(name_).value(), deadline_);
  }
  Socket connect_and_send(const Packet& packet) const {
    Socket client = Socket::connect_local(name_).value();
    EXPECT_TRUE(client.send(packet, deadline_));
    return client;
  }
  Socket::Received receive(const Socket& client) {
    for (;;) {
      pollfd readable = client.readable();
      wait_for_any({&readable, 1}, deadline_);
      auto received = client.receive();
      if (received.packet) traffic_ += received.packet->encode();
      if (received.closed || received.packet || Clock::now() >= deadline_) return received;
    }
  }

  // Runs the client's handshake as far as the server lets it.
  HandshakeState authenticate(const Socket& client, const Packet& claim,
                              const Credentials& credentials) {
    ClientHandshake handshake(credentials, client.is_remote(), claim);
    for (std::optional<Packet> next = handshake.hello(); next;) {
      traffic_ += next->encode();
      client.send(*next, deadline_);
      const auto packet = receive(client).packet;
      next = packet ? handshake.answer(*packet) : std::nullopt;
    }
    return handshake.state();
  }
  Socket join(const Packet& claim) {
    Socket client = Socket::connect_local(name_).value();
    EXPECT_EQ(authenticate(client, claim, job_), HandshakeState::accepted);
    return client;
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

// Call it before starting any thread, since it forks.
pid_t bootstrap_in_a_child(const Bootstrap& bootstrap) {
  const pid_t child = fork();
  if (child < 0) throw std::system_error(errno, std::generic_category(), "fork");
  if (child > 0) return child;
  try {
    run_bootstrap(bootstrap);
  } catch (...) {
    _exit(1);
  }
  _exit(0);
}

void kill_and_reap(pid_t child) {
  kill(child, SIGKILL);
  waitpid(child, nullptr, 0);
}

TEST_F(BootstrapProtocol, RefusesAnotherWireVersionByNameAndTellsEverybody) {
  auto serving = start_server(4);
  const auto early = join({.kind = Kind::hello, .rank = 1, .size = 4});
  ASSERT_EQ(receive(early).packet.value().kind, Kind::welcome);
  const auto newer = join({.kind = Kind::hello, .rank = 2, .size = 4, .version = 1234});
  const auto late = join({.kind = Kind::hello, .rank = 3, .size = 4});

  const std::string words =
      "rank 2 speaks protocol 1234, but rank 0 speaks " + std::to_string(wire_version) + ".";
  for (const Socket* client : {&early, &newer, &late}) {
    const auto [closed, packet, files] = receive(*client);
    ASSERT_TRUE(packet);
    EXPECT_EQ(packet->kind, Kind::error);
    EXPECT_EQ(packet->code, ErrorCode::mismatch);
    EXPECT_THAT(packet->text, HasSubstr(words));
    EXPECT_TRUE(files.empty());
  }
  expect_error([&] { serving.get(); }, ErrorCode::mismatch, words);
}

TEST_F(BootstrapProtocol, IgnoresAClientWithoutTheTokenAndKeepsItsRankFree) {
  auto serving = start_server(2);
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
      const Socket outsider = Socket::connect_local(name_).value();
      EXPECT_NE(authenticate(outsider, claim, other), HandshakeState::accepted);
      const auto [closed, packet, files] = receive(outsider);
      EXPECT_TRUE(closed && files.empty());
    }
  }
  for (const Kind kind : {Kind::timeout, Kind::error, Kind::hello}) {
    EXPECT_TRUE(
        receive(connect_and_send({.kind = kind, .rank = 1, .size = 2, .text = job_.token})).closed);
  }

  const auto client = join({.kind = Kind::hello, .rank = 1, .size = 2});
  ASSERT_EQ(receive(client).packet.value().kind, Kind::welcome);
  const Descriptor own = make_file();
  ASSERT_TRUE(client.send({.kind = Kind::ready}, deadline_, {&own, 1}));
  EXPECT_EQ(receive(client).files.size(), 2);
  EXPECT_EQ(receive(client).packet.value().kind, Kind::start);
  EXPECT_EQ(inode_of(serving.get().at(1)), inode_of(own));
}

TEST_F(BootstrapProtocol, SendsNeitherTheTokenNorTheJobsKeyOverTcp) {
  std::vector<Descriptor> listeners;
  const Endpoint address =
      Endpoint::local_end(listeners.emplace_back(listen_at(Endpoint::loopback())));
  Mac key{};
  Bootstrap server = bootstrap(0, 2);
  server.open_listeners = [&] { return std::exchange(listeners, {}); };
  server.make_peer_info = [](const Endpoint& /*own*/, bool /*is_near_server*/) { return "info"; };
  server.set_peer_table = [&](const auto& /*infos*/, const Mac& given) { key = given; };
  auto serving = std::async(std::launch::async, run_bootstrap, server);

  const Socket client = Socket::connect_tcp({address}, false).value();
  ASSERT_EQ(authenticate(client, {.kind = Kind::hello, .rank = 1, .size = 2}, job_),
            HandshakeState::accepted);
  ASSERT_EQ(receive(client).packet.value().kind, Kind::welcome);
  client.send({.kind = Kind::ready}, deadline_);
  const auto request = from_bytes<PeerInfoRequest>(receive(client).packet.value().text);
  client.send({.kind = Kind::peer_info, .text = "mine"}, deadline_);
  EXPECT_EQ(receive(client).packet.value().text, "infomine");
  EXPECT_EQ(receive(client).packet.value().kind, Kind::start);
  serving.get();
  EXPECT_EQ(key, derive_job_key(job_.token, request.key_or_salt));
  EXPECT_EQ(traffic_.find(bytes_in(key).substr(0, 8)), traffic_.npos);
  EXPECT_EQ(traffic_.find(job_.token.substr(0, 8)), traffic_.npos);
}

TEST_F(BootstrapProtocol, ServerAndClientsNameAClientThatIsKilledAfterItsWelcome) {
  const pid_t victim = bootstrap_in_a_child(bootstrap(2, 3, [] { raise(SIGSTOP); }));
  auto serving = std::async(std::launch::async, run_bootstrap, bootstrap(0, 3));
  int status = 0;
  ASSERT_EQ(waitpid(victim, &status, WUNTRACED), victim);
  ASSERT_TRUE(WIFSTOPPED(status));
  const Bootstrap survivor = bootstrap(1, 3, [&] { kill(victim, SIGKILL); });
  expect_error([&] { run_bootstrap(survivor); }, ErrorCode::peer_died, "rank 2 died");
  expect_error([&] { serving.get(); }, ErrorCode::peer_died, "rank 2 died");
  kill_and_reap(victim);
}

TEST_F(BootstrapProtocol, AClientNamesAServerThatIsKilledAfterItsWelcome) {
  Bootstrap server = bootstrap(2, 3);
  server.may_serve = true;
  const pid_t victim = bootstrap_in_a_child(server);
  const Bootstrap survivor = bootstrap(1, 3, [&] { kill(victim, SIGKILL); });
  expect_error([&] { run_bootstrap(survivor); }, ErrorCode::peer_died, "rank 2 died");
  kill_and_reap(victim);
}

}  // namespace
}  // namespace shoal::detail
