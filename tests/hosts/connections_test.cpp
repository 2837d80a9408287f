// Rank 0's connections. The test plays its peers, so that it can force awkward orders of events.
#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include "base/wire.hpp"
#include "hosts/frames.hpp"
#include "support/ranks.hpp"
#include "transport/net/net_transport.hpp"

namespace shoal::test {
namespace {

using detail::ConnectionManager;
using detail::Endpoint;
using detail::Handshake;
using detail::Liveness;
using detail::MessageChannel;
using detail::NetTransport;
using detail::PeerConnection;

constexpr detail::Key job_key = {11, 12};
constexpr std::uint64_t some_group = 7;

// Counts frames, and runs out of memory at number `fails_at`.
struct CountingHandler final : detail::FrameHandler<PeerConnection> {
  void on_header(PeerConnection& /*connection*/, const Frame& /*frame*/) override {}
  void on_frame(PeerConnection& /*connection*/, const Frame& /*frame*/) override {
    if (++frames == fails_at) throw std::bad_alloc();
  }

  int frames = 0;
  int fails_at = 0;
};

class Connections : public testing::Test {
 protected:
  Connections() { own_.port = backend_->listen(own_, 0); }

  detail::Addresses addresses(int ranks) const {
    return detail::Addresses(ranks, {Endpoint::local_end(peers_listener_)});
  }
  Descriptor connect_to_rank_0() const {
    Descriptor socket = detail::start_connecting(own_);
    pollfd connected{socket.get(), POLLOUT, 0};
    checked(poll(&connected, 1, -1), "poll");
    return socket;
  }
  static void send_bytes(const Descriptor& socket, const std::string& bytes) {
    checked(send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL), "send");
  }
  // Plays one end of a handshake to its end. `progress` drives rank 0, if no thread does.
  static void run_handshake(Handshake& handshake, const Descriptor& socket,
                            const std::function<void()>& progress) {
    await([&] {
      if (!handshake.output().empty()) send_bytes(socket, take_output(handshake));
      progress();
      const auto room = handshake.input();
      handshake.received(std::max<ssize_t>(recv(socket.get(), room.data(), room.size(), 0), 0));
      return handshake.state() != Handshake::State::waiting;
    });
  }
  static void authenticate(const Descriptor& socket, int from, int path,
                           ConnectionManager* manager) {
    Handshake handshake = Handshake::dial(job_key, from, 0, path);
    run_handshake(handshake, socket, [&] { return manager != nullptr && manager->progress_all(); });
    ASSERT_EQ(handshake.verdict(), detail::Reply::Status::admitted);
  }
  Descriptor join(int path, ConnectionManager* manager = nullptr) const {
    Descriptor socket = connect_to_rank_0();
    authenticate(socket, 1, path, manager);
    return socket;
  }
  static std::string message(std::uint8_t channel_set, std::uint16_t sequence = 0) {
    return bytes_of(Frame{.kind = Kind::data,
                          .channel_set = channel_set,
                          .sequence = sequence,
                          .group = some_group,
                          .signature = {sequence, 0}});
  }
  ConnectionManager make_manager(int ranks = 2) {
    return {std::move(backend_), 0, job_key, addresses(ranks), 30s, handler_};
  }
  NetTransport make_net() {
    return {std::move(backend_), 0, job_key, addresses(2), {1}, record_, {}};
  }
  static void progress_until(ConnectionManager& manager, const std::function<bool()>& condition) {
    await([&] {
      manager.progress_all();
      return condition();
    });
  }

  std::unique_ptr<detail::NetBackend> backend_ = detail::make_tcp_backend(10s);
  Endpoint own_ = Endpoint::loopback();
  Descriptor peers_listener_ = detail::listen_at(Endpoint::loopback());
  detail::RankRecord record_{};
  CountingHandler handler_;
};

// An orderly close would prove that the peer has ended, and let a minority go on without it.
TEST_F(Connections, AResetIsNotTakenForACloseWhenReadAgain) {
  Descriptor socket = connect_to_rank_0();
  std::unique_ptr<detail::ByteStream> stream;
  await([&] { return (stream = backend_->accept(0)) != nullptr; });
  const linger at_once{1, 0};
  checked(setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once), "setsockopt");
  socket = {};
  char byte = 0;
  const iovec room{&byte, 1};
  await([&] {
    return stream->read({&room, 1}) == 0 && stream->state != detail::StreamState::open;
  });
  stream->read({&room, 1});
  EXPECT_EQ(stream->state, detail::StreamState::reset);
}

TEST_F(Connections, ASnapshotWaitsForEachPathsMessagesWhateverTheOtherPathsBring) {
  NetTransport net = make_net();
  const std::array paths = {join(0), join(1)};
  detail::StatusSnapshot snapshot{};
  snapshot.messages_sent = {0, 1};
  send_bytes(paths[0], bytes_of(Frame{
                           .kind = Kind::snapshot, .bytes = sizeof snapshot, .group = some_group}) +
                           bytes_of(snapshot) + message(0));
  await([&] { return net.messages().channel(some_group, 1, 0).peek(true) != nullptr; });
  EXPECT_FALSE(net.take_snapshot(some_group, 1));
  send_bytes(paths[1], message(1));
  EXPECT_TRUE(eventually([&] { return net.take_snapshot(some_group, 1) != nullptr; }, 10s));
}

TEST_F(Connections, MessagesAreTakenInOrderThoughPathsOvertakeEachOther) {
  NetTransport net = make_net();
  const Descriptor simplex = join(0);
  const Descriptor half_duplex = join(detail::max_paths + 1);
  MessageChannel& channel = net.messages().channel(some_group, 1, 0);
  send_bytes(simplex, message(0, 1) + message(0, 2) + message(1));
  await([&] { return net.messages().channel(some_group, 1, 1).peek(true) != nullptr; });
  EXPECT_EQ(channel.peek(true), nullptr);
  send_bytes(half_duplex, message(0, 0));
  send_bytes(simplex, message(0, 3));
  for (std::uint64_t sequence = 0; sequence < 4; ++sequence) {
    await([&] { return channel.peek(true) != nullptr; });
    EXPECT_EQ(channel.peek(false)->signature.count(), sequence);
    channel.take();
  }
}

TEST_F(Connections, APeerLivesUntilAllItsConnectionsHaveBeenReadToTheirEnds) {
  ConnectionManager manager = make_manager();
  const Descriptor first = join(0, &manager);
  const Descriptor second = join(1, &manager);
  send_bytes(first, message(0));
  shutdown(first.get(), SHUT_WR);
  progress_until(manager, [&] { return manager.connection_to(1, 0) == nullptr; });
  EXPECT_EQ(manager.liveness_of(1, Clock::now() + 10s), Liveness::alive);
  send_bytes(second, message(1) + bytes_of(Frame{.kind = Kind::close}));
  shutdown(second.get(), SHUT_WR);
  Liveness liveness = Liveness::alive;
  await([&] { return (liveness = manager.liveness_of(1, Clock::now() + 10s)) != Liveness::alive; });
  EXPECT_EQ(liveness, Liveness::left);
  EXPECT_EQ(handler_.frames, 2);
}

TEST_F(Connections, NoMessageIsDeliveredTwiceAfterMemoryRanOut) {
  ConnectionManager manager = make_manager();
  const Descriptor peer = join(0, &manager);
  send_bytes(peer, message(0));
  progress_until(manager, [&] { return handler_.frames == 1; });
  handler_.fails_at = 3;
  send_bytes(peer, message(0) + message(0));
  EXPECT_THROW(progress_until(manager, [] { return false; }), std::bad_alloc);
  manager.progress_all();
  EXPECT_EQ(handler_.frames, 3);
  EXPECT_EQ(manager.liveness_of(1, Clock::now() + 10s), Liveness::died);
}

TEST_F(Connections, AllPeersMayDialAtOnceAndBeSlowToAuthenticate) {
  constexpr int peers = 200;
  ConnectionManager manager = make_manager(1 + peers);
  std::vector<Descriptor> sockets;
  for (int peer = 0; peer < peers; ++peer) {
    sockets.push_back(connect_to_rank_0());
    manager.progress_all();
  }
  for (int peer = 0; peer < peers; ++peer) {
    authenticate(sockets[peer], 1 + peer, 0, &manager);
    send_bytes(sockets[peer], message(0));
  }
  progress_until(manager, [&] { return handler_.frames == peers; });
}

TEST_F(Connections, AProbeThatFoundNoFreeDescriptorCanBeMadeAgain) {
  isolated([&] {
    NetTransport net = make_net();
    set_limit(RLIMIT_NOFILE, 3);
    EXPECT_TRUE(throws([&] { net.probe(some_group, 1); }, ErrorCode::system, {"open files"}));
    set_limit(RLIMIT_NOFILE, 256);
    net.probe(some_group, 1);
    Descriptor socket;
    await([&] { return static_cast<bool>(socket = detail::accept_from(peers_listener_)); });
    Handshake handshake = Handshake::accept(job_key, 1, 2);
    run_handshake(handshake, socket, [] {});
    ASSERT_EQ(handshake.state(), Handshake::State::proven);
    handshake.decide(detail::Reply::Status::admitted);
    send_bytes(socket, take_output(handshake));
    std::string received(sizeof(Frame), '\0');
    await([&] {
      return recv(socket.get(), received.data(), received.size(), MSG_PEEK) == std::ssize(received);
    });
    EXPECT_EQ(received, bytes_of(Frame{.kind = Kind::probe, .group = some_group}));
  });
}

TEST_F(Connections, AListenerWithoutTheKeyGetsNoFrame) {
  ConnectionManager manager = make_manager();
  manager.send_control(1, {.kind = Kind::probe, .group = some_group});
  std::vector<Descriptor> dialers;
  // The listener follows the protocol, but makes up its MAC.
  progress_until(manager, [&] {
    if (Descriptor dialer = detail::accept_from(peers_listener_)) {
      using Status = detail::Reply::Status;
      send_bytes(dialer, bytes_of(detail::Reply{detail::wire_version, Status::challenge, {}}) +
                             bytes_of(detail::Reply{detail::wire_version, Status::admitted, {}}));
      dialers.push_back(std::move(dialer));
    }
    return manager.has_ended(1);
  });
  EXPECT_TRUE(contains(manager.cause_of_death(1), {"authenticated"}));
  for (const Descriptor& dialer : dialers) {
    std::string received(1000, '\0');
    EXPECT_EQ(recv(dialer.get(), received.data(), received.size(), 0),
              sizeof(detail::Hello) + sizeof(detail::Mac));
  }
}

TEST_F(Connections, ASurveyOfAPeerThatDoesNotAnswerCanBeInterrupted) {
  NetTransport net = make_net();
  set_interrupt_check([] { throw std::domain_error("interrupted"); });
  EXPECT_THROW(net.survey(std::array{1}, Clock::now() + 10s), std::domain_error);
  set_interrupt_check(nullptr);
  peers_listener_ = {};
}

// Exits under a peer's lock, as a signal handler that interrupts a call might.
struct ExitingBackend final : detail::NetBackend {
  std::unique_ptr<detail::ByteStream> dial(int /*network*/, const Endpoint& /*peer*/) override {
    std::exit(0);
  }
  std::uint16_t listen(const Endpoint& /*address*/, double /*rate*/) override { return 0; }
  void set_rate(int /*network*/, double /*rate*/) override {}
  std::size_t poll(std::span<detail::StreamTag> /*ready*/) override { return 0; }
  std::unique_ptr<detail::ByteStream> accept(int /*network*/) override { return nullptr; }
  int descriptor() const override { return -1; }
};

TEST_F(Connections, AnExitFromInsideACallDoesNotHang) {
  isolated([&] {
    alarm(20);
    backend_ = std::make_unique<ExitingBackend>();
    NetTransport net = make_net();
    net.probe(some_group, 1);
    ADD_FAILURE() << "the backend was not asked to dial";
  });
}

}  // namespace
}  // namespace shoal::test
