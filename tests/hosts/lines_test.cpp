// Rank 0's connections, with the test as its peers, so that things happen in awkward orders.
#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include "base/wire.hpp"
#include "hosts/frames.hpp"
#include "support/ranks.hpp"
#include "transport/net/net_transport.hpp"

namespace shoal::test {
namespace {

using detail::Endpoint;
using detail::Handshake;
using detail::Line;
using detail::Liveness;
using detail::NetTransport;
using detail::Switchboard;

constexpr detail::Key job_key = {11, 12};
constexpr std::uint64_t some_group = 7;

// Takes in data, or fails to.
struct Sink final : Switchboard::Client {
  std::byte* begin(Line& /*line*/, const Frame& /*frame*/) override { return nullptr; }
  void end(Line& /*line*/, const Frame& /*frame*/) override {
    if (++frames == fails_at) throw std::bad_alloc();
  }

  int frames = 0;
  int fails_at = 0;
};

class Lines : public testing::Test {
 protected:
  Lines() { own_.port = backend_->listen(own_, 0); }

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
  // Plays one end of a handshake until it awaits no more. `serve` runs rank 0, if no thread does.
  static void shake(Handshake& end, const Descriptor& socket, const std::function<void()>& serve) {
    await([&] {
      if (!end.output().empty()) say(socket, take_output(end));
      serve();
      const auto room = end.input();
      end.received(std::max<ssize_t>(recv(socket.get(), room.data(), room.size(), 0), 0));
      return end.state() != Handshake::State::waiting;
    });
  }
  static void greet(const Descriptor& socket, int from, int path, Switchboard* board) {
    Handshake end = Handshake::dial(job_key, from, 0, path);
    shake(end, socket, [&] { return board != nullptr && board->pump_all(); });
    ASSERT_EQ(end.verdict(), detail::Reply::Status::admitted);
  }
  Descriptor join(int path, Switchboard* board = nullptr) const {
    Descriptor socket = call();
    greet(socket, 1, path, board);
    return socket;
  }
  static std::string message(std::uint8_t lane, std::uint16_t sequence = 0) {
    return bytes_of(Frame{.kind = Kind::data,
                          .lane = lane,
                          .sequence = sequence,
                          .group = some_group,
                          .signature = {sequence, 0}});
  }
  Switchboard make_board(int ranks = 2) {
    return {std::move(backend_), 0, job_key, addresses(ranks), 30s, sink_};
  }
  NetTransport make_net() {
    return {std::move(backend_), 0, job_key, addresses(2), {1}, record_, {}};
  }
  static void pump_until(Switchboard& board, const std::function<bool()>& condition) {
    await([&] {
      board.pump_all();
      return condition();
    });
  }

  std::unique_ptr<detail::NetBackend> backend_ = detail::make_tcp_backend(10s);
  Endpoint own_ = Endpoint::loopback();
  Descriptor peers_door_ = detail::listen_at(Endpoint::loopback());
  detail::RankRecord record_{};
  Sink sink_;
};

TEST_F(Lines, AReportWaitsForEachPathsMessagesWhateverTheOtherPathsBring) {
  NetTransport net = make_net();
  const std::array paths = {join(0), join(1)};
  detail::Report report{};
  report.messages_sent = {0, 1};
  say(paths[0], bytes_of(Frame{.kind = Kind::report, .bytes = sizeof report, .group = some_group}) +
                    bytes_of(report) + message(0));
  await([&] { return net.peek(net.channel(some_group, 1, 0), true) != nullptr; });
  EXPECT_FALSE(net.take_report(some_group, 1));
  say(paths[1], message(1));
  EXPECT_TRUE(eventually([&] { return net.take_report(some_group, 1) != nullptr; }, 10s));
}

TEST_F(Lines, MessagesAreTakenInOrderThoughLinesOvertakeEachOther) {
  NetTransport net = make_net();
  const Descriptor simplex = join(0);
  const Descriptor half_duplex = join(detail::max_paths + 1);
  NetTransport::Channel& channel = net.channel(some_group, 1, 0);
  say(simplex, message(0, 1) + message(0, 2) + message(1));
  await([&] { return net.peek(net.channel(some_group, 1, 1), true) != nullptr; });
  EXPECT_EQ(net.peek(channel, true), nullptr);
  say(half_duplex, message(0, 0));
  say(simplex, message(0, 3));
  for (std::uint64_t sequence = 0; sequence < 4; ++sequence) {
    await([&] { return net.peek(channel, true) != nullptr; });
    EXPECT_EQ(net.peek(channel, false)->signature.count(), sequence);
    net.take(channel);
  }
}

TEST_F(Lines, APeerLivesUntilAllItsLinesHaveBeenReadToTheirEnds) {
  Switchboard board = make_board();
  const Descriptor first = join(0, &board);
  const Descriptor second = join(1, &board);
  say(first, message(0));
  shutdown(first.get(), SHUT_WR);
  pump_until(board, [&] { return board.any_line(1) == nullptr; });
  EXPECT_EQ(board.liveness_of(1, Clock::now() + 10s), Liveness::alive);
  say(second, message(1) + bytes_of(Frame{.kind = Kind::farewell}));
  shutdown(second.get(), SHUT_WR);
  Liveness liveness = Liveness::alive;
  await([&] { return (liveness = board.liveness_of(1, Clock::now() + 10s)) != Liveness::alive; });
  EXPECT_EQ(liveness, Liveness::left);
  EXPECT_EQ(sink_.frames, 2);
}

TEST_F(Lines, NoMessageIsDeliveredTwiceAfterMemoryRanOut) {
  Switchboard board = make_board();
  const Descriptor peer = join(0, &board);
  say(peer, message(0));
  pump_until(board, [&] { return sink_.frames == 1; });
  sink_.fails_at = 3;
  say(peer, message(0) + message(0));
  EXPECT_THROW(pump_until(board, [] { return false; }), std::bad_alloc);
  board.pump_all();
  EXPECT_EQ(sink_.frames, 3);
  EXPECT_EQ(board.liveness_of(1, Clock::now() + 10s), Liveness::died);
}

TEST_F(Lines, AllPeersMayCallAtOnceAndBeSlowToGreet) {
  constexpr int peers = 200;
  Switchboard board = make_board(1 + peers);
  std::vector<Descriptor> sockets;
  for (int peer = 0; peer < peers; ++peer) {
    sockets.push_back(call());
    board.pump_all();
  }
  for (int peer = 0; peer < peers; ++peer) {
    greet(sockets[peer], 1 + peer, 0, &board);
    say(sockets[peer], message(0));
  }
  pump_until(board, [&] { return sink_.frames == peers; });
}

TEST_F(Lines, AProbeThatFoundNoFreeDescriptorCanBeMadeAgain) {
  isolated([&] {
    NetTransport net = make_net();
    set_limit(RLIMIT_NOFILE, 3);
    EXPECT_TRUE(throws([&] { net.probe(some_group, 1); }, ErrorCode::system, {"open files"}));
    set_limit(RLIMIT_NOFILE, 256);
    net.probe(some_group, 1);
    Descriptor socket;
    await([&] { return static_cast<bool>(socket = detail::accept_from(peers_door_)); });
    Handshake end = Handshake::accept(job_key, 1, 2);
    shake(end, socket, [] {});
    ASSERT_EQ(end.state(), Handshake::State::proven);
    end.decide(detail::Reply::Status::admitted);
    say(socket, take_output(end));
    std::string heard(sizeof(Frame), '\0');
    await([&] {
      return recv(socket.get(), heard.data(), heard.size(), MSG_PEEK) == std::ssize(heard);
    });
    EXPECT_EQ(heard, bytes_of(Frame{.kind = Kind::probe, .group = some_group}));
  });
}

TEST_F(Lines, AListenerWithoutTheKeyGetsNoFrame) {
  Switchboard board = make_board();
  board.any_line(1)->send({.kind = Kind::probe, .group = some_group});
  std::vector<Descriptor> callers;
  // It plays along, and makes up its MAC.
  pump_until(board, [&] {
    if (Descriptor caller = detail::accept_from(peers_door_)) {
      using Status = detail::Reply::Status;
      say(caller, bytes_of(detail::Reply{detail::wire_version, Status::challenge, {}}) +
                      bytes_of(detail::Reply{detail::wire_version, Status::admitted, {}}));
      callers.push_back(std::move(caller));
    }
    return board.has_ended(1);
  });
  EXPECT_TRUE(contains(board.cause_of_death(1), {"authenticated"}));
  for (const Descriptor& caller : callers) {
    std::string heard(1000, '\0');
    EXPECT_EQ(recv(caller.get(), heard.data(), heard.size(), 0),
              sizeof(detail::Hello) + sizeof(detail::Mac));
  }
}

TEST_F(Lines, ASurveyOfAPeerThatDoesNotAnswerCanBeInterrupted) {
  NetTransport net = make_net();
  set_interrupt_check([] { throw std::domain_error("interrupted"); });
  EXPECT_THROW(net.survey(std::array{1}, Clock::now() + 10s), std::domain_error);
  set_interrupt_check(nullptr);
  peers_door_ = {};
}

// As a signal handler would that interrupts it, under the exchange's lock.
struct ExitingBackend final : detail::NetBackend {
  std::unique_ptr<detail::Wire> dial(int /*network*/, const Endpoint& /*peer*/) override {
    std::exit(0);
  }
  std::uint16_t listen(const Endpoint& /*address*/, double /*rate*/) override { return 0; }
  void set_rate(int /*network*/, double /*rate*/) override {}
  bool poll(std::vector<detail::Wire*>& /*ready*/) override { return false; }
  std::unique_ptr<detail::Wire> accept() override { return nullptr; }
  int arm() override { return -1; }
};

TEST_F(Lines, AnExitFromInsideACallDoesNotHang) {
  isolated([&] {
    alarm(20);
    backend_ = std::make_unique<ExitingBackend>();
    NetTransport net = make_net();
    net.probe(some_group, 1);
    ADD_FAILURE() << "the carrier was not asked to dial";
  });
}

}  // namespace
}  // namespace shoal::test
