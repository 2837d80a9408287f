// Rank 0's connections, with the test as its peers, so that things happen in awkward orders.
#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include "base/wire.hpp"
#include "hosts/frames.hpp"
#include "support/ranks.hpp"
#include "transport/net/exchange.hpp"

namespace shoal::test {
namespace {

using detail::Clock;
using detail::Descriptor;
using detail::Endpoint;
using detail::Exchange;
using detail::Life;
using detail::Switchboard;

constexpr detail::Key job_key = {11, 12};
constexpr std::uint64_t some_group = 7;

// Takes in data, or fails to.
struct Sink final : Switchboard::Client {
  std::byte* begin(Switchboard::Line& /*line*/, const Frame& /*frame*/) override { return nullptr; }
  void end(Switchboard::Line& /*line*/, const Frame& /*frame*/) override {
    if (++frames == fails_at) throw std::bad_alloc();
  }

  int frames = 0;
  int fails_at = 0;
};

class Lines : public testing::Test {
 protected:
  Lines() { own_.port = carrier_->listen(own_, 0); }

  detail::Addresses addresses(int ranks) const {
    return detail::Addresses(ranks, {Endpoint::local_end(peers_door_)});
  }
  Descriptor call() const {
    Descriptor socket = detail::start_connecting(own_);
    pollfd connected{socket.get(), POLLOUT, 0};
    checked(poll(&connected, 1, -1), "poll");
    return socket;
  }
  static void say(const Descriptor& socket, const std::string& bytes) {
    checked(send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL), "send");
  }
  static std::string greeting(std::uint32_t from, std::uint32_t path) {
    return bytes_of(Frame{.kind = Kind::greeting, .bytes = sizeof(detail::Greeting)}) +
           bytes_of(detail::Greeting{job_key, detail::wire_version, from, 0, path});
  }
  static std::string message(std::uint8_t lane) {
    return bytes_of(Frame{.kind = Kind::data, .lane = lane, .group = some_group});
  }
  static void pump_until(Switchboard& board, const std::function<bool()>& condition) {
    await([&] {
      board.pump_all();
      return condition();
    });
  }

  std::unique_ptr<detail::Carrier> carrier_ = detail::make_tcp_carrier(10s);
  Endpoint own_ = Endpoint::loopback();
  Descriptor peers_door_ = detail::listen_at(Endpoint::loopback());
  detail::RankRecord record_{};
  Sink sink_;
};

TEST_F(Lines, AReportWaitsForEachPathsMessagesWhateverTheOtherPathsBring) {
  Exchange exchange(std::move(carrier_), 0, job_key, addresses(2), {1}, record_);
  const std::array paths = {call(), call()};
  detail::Report report{};
  report.messages_sent = {0, 1};
  say(paths[0],
      greeting(1, 0) +
          bytes_of(Frame{.kind = Kind::report, .bytes = sizeof report, .group = some_group}) +
          bytes_of(report) + message(0));
  await([&] { return exchange.peek(exchange.channel(some_group, 1, 0), true) != nullptr; });
  EXPECT_FALSE(exchange.take_report(some_group, 1));
  say(paths[1], greeting(1, 1) + message(1));
  EXPECT_TRUE(eventually([&] { return exchange.take_report(some_group, 1) != nullptr; }, 10s));
}

TEST_F(Lines, APeersLastWordsAreReadBeforeItIsBlamed) {
  Switchboard board(std::move(carrier_), 0, job_key, addresses(2), sink_);
  const Descriptor first = call();
  const Descriptor second = call();
  say(first, greeting(1, 0) + message(0));
  say(second, greeting(1, 1) + message(1));
  pump_until(board, [&] { return sink_.frames == 2; });
  shutdown(first.get(), SHUT_WR);
  pump_until(board, [&] { return board.any_line(1) == nullptr; });
  // The rank then does not run for a long time.
  say(second, bytes_of(Frame{.kind = Kind::farewell}));
  Life life = Life::alive;
  await([&] { return (life = board.life_of(1, Clock::now() + 10s)) != Life::alive; });
  EXPECT_EQ(life, Life::left);
}

TEST_F(Lines, NoMessageIsDeliveredTwiceAfterMemoryRanOut) {
  Switchboard board(std::move(carrier_), 0, job_key, addresses(2), sink_);
  const Descriptor peer = call();
  say(peer, greeting(1, 0) + message(0));
  pump_until(board, [&] { return sink_.frames == 1; });
  sink_.fails_at = 3;
  say(peer, message(0) + message(0));
  EXPECT_THROW(pump_until(board, [] { return false; }), std::bad_alloc);
  say(peer, message(0));
  board.pump_all();
  EXPECT_EQ(sink_.frames, 3);
  EXPECT_EQ(board.life_of(1, Clock::now() + 10s), Life::died);
}

TEST_F(Lines, AllPeersMayCallAtOnceAndBeSlowToGreet) {
  constexpr int peers = 200;
  Switchboard board(std::move(carrier_), 0, job_key, addresses(1 + peers), sink_);
  std::vector<Descriptor> sockets;
  for (int peer = 0; peer < peers; ++peer) {
    sockets.push_back(call());
    board.pump_all();
  }
  for (int peer = 0; peer < peers; ++peer) say(sockets[peer], greeting(1 + peer, 0) + message(0));
  pump_until(board, [&] { return sink_.frames == peers; });
}

TEST_F(Lines, AProbeThatFoundNoFreeDescriptorCanBeMadeAgain) {
  isolated([&] {
    Exchange exchange(std::move(carrier_), 0, job_key, addresses(2), {}, record_);
    set_limit(RLIMIT_NOFILE, 3);
    EXPECT_TRUE(throws([&] { exchange.probe(some_group, 1); }, ErrorCode::system, {"open files"}));
    set_limit(RLIMIT_NOFILE, 256);
    exchange.probe(some_group, 1);
    Descriptor socket;
    await([&] { return static_cast<bool>(socket = detail::accept_from(peers_door_)); });
    std::string heard(greeting(0, 0).size() + sizeof(Frame), '\0');
    await([&] {
      return recv(socket.get(), heard.data(), heard.size(), MSG_PEEK) == std::ssize(heard);
    });
    EXPECT_TRUE(heard.ends_with(bytes_of(Frame{.kind = Kind::probe, .group = some_group})));
  });
}

// As a signal handler would that interrupts it, under the exchange's lock.
struct ExitingCarrier final : detail::Carrier {
  std::unique_ptr<detail::Wire> dial(int /*network*/, const Endpoint& /*peer*/) override {
    std::exit(0);
  }
  std::uint16_t listen(const Endpoint& /*address*/, double /*rate*/) override { return 0; }
  void set_rate(int /*network*/, double /*rate*/) override {}
  void poll(std::vector<detail::Wire*>& /*ready*/) override {}
  std::unique_ptr<detail::Wire> accept() override { return nullptr; }
  int arm() override { return -1; }
};

TEST_F(Lines, AnExitFromInsideACallDoesNotHang) {
  isolated([&] {
    alarm(20);
    Exchange exchange(std::make_unique<ExitingCarrier>(), 0, job_key, addresses(2), {1}, record_);
    exchange.probe(some_group, 1);
    ADD_FAILURE() << "the carrier was not asked to dial";
  });
}

}  // namespace
}  // namespace shoal::test
