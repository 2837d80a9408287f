// The handshake of a connection between ranks, with a network that damages, repeats and makes up
// its messages.
#include <algorithm>
#include <cstring>
#include <random>

#include "hosts/frames.hpp"
#include "support/ranks.hpp"

namespace shoal::test {
namespace {

using detail::Handshake;
using Status = detail::Reply::Status;
using Stage = Handshake::State;

constexpr detail::Key secret = {0x0123456789abcdef, 0x7766554433221100};

// Gives `end` the bytes in pieces of random sizes, for as long as it takes input.
void feed(Handshake& end, std::string_view bytes, std::mt19937_64& random) {
  while (!bytes.empty() && !end.input().empty()) {
    const auto room = end.input();
    ASSERT_LE(room.size(), sizeof(detail::Hello));
    const std::size_t length = 1 + random() % std::min(room.size(), bytes.size());
    std::memcpy(room.data(), bytes.data(), length);
    bytes.remove_prefix(length);
    end.received(length);
  }
}

struct Conversation {
  using Network = std::function<void(int number, std::string& message)>;

  void run(std::mt19937_64& random, const Network& network = {},
           Status verdict = Status::admitted) {
    for (int number = 0; number < 4; ++number) {
      if (acceptor.state() == Stage::proven) acceptor.decide(verdict);
      std::string message = sent.at(number) = take_output(number % 2 == 0 ? dialer : acceptor);
      if (network) network(number, message);
      feed(number % 2 == 0 ? acceptor : dialer, message, random);
    }
  }
  bool dialer_accepts() const {
    return dialer.state() == Stage::decided && dialer.verdict() != Status::no_descriptor;
  }
  bool acceptor_accepts() const {
    return acceptor.state() != Stage::waiting && acceptor.state() != Stage::failed;
  }

  Handshake dialer = Handshake::dial(secret, 3, 1, 2);
  Handshake acceptor = Handshake::accept(secret, 1, 8);
  std::array<std::string, 4> sent{};
};

TEST(DataHandshake, ProvesBothEndsWithoutSendingTheKey) {
  std::mt19937_64 random(1);
  for (const Status verdict : {Status::admitted, Status::rejected}) {
    Conversation talk;
    talk.run(random, {}, verdict);
    EXPECT_TRUE(talk.dialer_accepts() && talk.acceptor_accepts());
    EXPECT_EQ(talk.dialer.verdict(), verdict);
    EXPECT_EQ(talk.acceptor.hello().from, 3U);
    EXPECT_EQ(talk.acceptor.hello().path, 2U);
    for (const std::string& message : talk.sent) {
      for (const std::uint64_t word : secret)
        EXPECT_EQ(message.find(bytes_of(word)), std::string::npos);
    }
  }
}

TEST(DataHandshake, FailsWithAnotherKeyOrRankAndGivesThatDialerNoMac) {
  std::mt19937_64 random(2);
  for (const Handshake& dialer :
       {Handshake::dial({secret[0], 0}, 3, 1, 2), Handshake::dial(secret, 3, 2, 2),
        Handshake::dial(secret, 8, 1, 2), Handshake::dial(secret, 1, 1, 2),
        Handshake::dial(secret, 3, 1, detail::all_paths), Handshake::close_notice({1, 2}, 3, 1)}) {
    Conversation talk{dialer};
    talk.run(random);
    EXPECT_EQ(talk.acceptor.state(), Stage::failed);
    EXPECT_FALSE(talk.dialer_accepts());
    EXPECT_EQ(talk.sent[3], "");
  }
}

// This covers the ranks, the path, both nonces and the verdict.
TEST(DataHandshake, FailsIfAnyOneBitIsChanged) {
  std::mt19937_64 random(3);
  Conversation intact_run;
  intact_run.run(random);
  for (int target = 0; target < 4; ++target) {
    for (std::size_t bit = 0; bit < 8 * intact_run.sent.at(target).size(); ++bit) {
      Conversation talk;
      talk.run(random, [&](int number, std::string& message) {
        if (number == target) message[bit / 8] = static_cast<char>(message[bit / 8] ^ 1 << bit % 8);
      });
      ASSERT_FALSE(talk.dialer_accepts()) << "message " << target << ", bit " << bit;
      ASSERT_EQ(talk.acceptor_accepts(), target == 3) << "message " << target << ", bit " << bit;
    }
  }
  for (std::size_t bit = 0; bit <= 8 * sizeof(detail::Hello); ++bit) {
    Conversation talk{Handshake::close_notice(secret, 3, 1)};
    const bool intact = bit == 8 * sizeof(detail::Hello);
    talk.run(random, [&](int number, std::string& message) {
      if (number == 0 && !intact)
        message[bit / 8] = static_cast<char>(message[bit / 8] ^ 1 << bit % 8);
    });
    ASSERT_EQ(talk.acceptor_accepts(), intact) << "bit " << bit;
  }
}

TEST(DataHandshake, SucceedsOnlyAtAnEndThatGotExactlyWhatTheOtherSent) {
  int accepted = 0;
  for (std::uint64_t seed = 0; seed < 5000; ++seed) {
    std::mt19937_64 random(seed);
    Conversation earlier;
    earlier.run(random);
    Conversation talk;
    std::array<std::string, 2> received;
    talk.run(random, [&](int number, std::string& message) {
      switch (random() % 12) {
        case 0: message = earlier.sent.at(number); break;
        case 1: message = earlier.sent.at(random() % 4); break;
        case 2: message = talk.sent.at(random() % 4); break;
        case 3: message.resize(random() % 100, static_cast<char>(random())); break;
        case 4: std::generate(message.begin(), message.end(), std::ref(random)); break;
        default: break;
      }
      received.at(number % 2) += message;
    });
    const auto& sent = talk.sent;
    const bool reached_acceptor = !sent[2].empty() && received[0].starts_with(sent[0] + sent[2]);
    const bool reached_dialer =
        !sent[1].empty() && !sent[3].empty() && received[1].starts_with(sent[1] + sent[3]);
    ASSERT_EQ(talk.acceptor_accepts(), reached_acceptor && received[1].starts_with(sent[1]))
        << "seed " << seed;
    ASSERT_EQ(talk.dialer_accepts(), reached_dialer) << "seed " << seed;
    accepted += talk.dialer_accepts() ? 1 : 0;
  }
  EXPECT_GT(accepted, 500);
  EXPECT_LT(accepted, 2500);
}

}  // namespace
}  // namespace shoal::test
