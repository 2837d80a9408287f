// The side of the bootstrap that connects to the server.
#include <algorithm>

#include "base/fail.hpp"
#include "bootstrap/interfaces.hpp"
#include "bootstrap/roles.hpp"

namespace shoal::detail {
namespace {

using namespace std::chrono_literals;
using Kind = Packet::Kind;

// How long a client waits past its deadline for the server's error, which names the missing ranks.
constexpr auto grace_period = 2s;

class BootstrapClient {
 public:
  BootstrapClient(const Bootstrap& bootstrap, const Credentials& credentials, Socket server,
                  Clock::time_point deadline)
      : bootstrap_(bootstrap),
        credentials_(credentials),
        server_(std::move(server)),
        deadline_(deadline) {}

  std::optional<std::vector<Descriptor>> run() {
    if (!authenticate()) return std::nullopt;
    try {
      return follow_server();
    } catch (const Error&) {
      throw;
    } catch (...) {
      server_.send(interruption_packet(bootstrap_.rank), Clock::now());
      throw;
    }
  }

 private:
  Socket::Received receive_until(Clock::time_point deadline) const {
    pollfd readable = server_.readable();
    wait_for_any({&readable, 1}, deadline);
    return server_.receive();
  }

  [[noreturn]] void fail_unanswered() const {
    fail(ErrorCode::timeout, "init: timed out after {:g} s: {} does not answer.",
         bootstrap_.timeout.count(),
         server_rank_ ? fmt::format("rank {}", *server_rank_) : "the first rank to arrive");
  }

  bool authenticate() {
    const bool remote = server_.is_remote();
    if (!remote && !server_.peer_is_this_user()) {
      fail(ErrorCode::system, "init: the job's socket belongs to a process of another user.");
    }
    const Clock::time_point deadline = std::max(deadline_, deadline_after(grace_period));
    ClientHandshake handshake(
        credentials_, remote,
        {.kind = Kind::hello, .rank = bootstrap_.rank, .size = bootstrap_.size});
    if (!server_.send(handshake.hello(), deadline)) return false;
    while (handshake.state() == HandshakeState::pending) {
      const auto [closed, packet, files] = receive_until(deadline);
      if (closed) return false;
      if (!packet) {
        // Another service may hold the TCP port, while the server has started in this very host.
        if (remote && Socket::connect_local(credentials_.socket_name())) return false;
        if (Clock::now() >= deadline) fail_unanswered();
      } else if (remote && switch_to_local_socket(*packet)) {
        return authenticate();
      } else if (const auto reply = answer(handshake, *packet)) {
        server_.send(*reply, deadline);
      }
    }
    // A different token only means another job, which may soon free the port. So that is no error.
    if (handshake.state() == HandshakeState::wrong_secret &&
        credentials_.needs_user_secret(remote)) {
      fail(ErrorCode::mismatch, "init: rank {} and rank 0, at {}, do not have the same secret. {}",
           bootstrap_.rank, server_.peer_address().text(), how_to_share_the_secret());
    }
    return handshake.state() == HandshakeState::accepted;
  }

  // If this rank cannot read its secret, it tells the server before it throws.
  std::optional<Packet> answer(ClientHandshake& handshake, const Packet& packet) const {
    try {
      return handshake.answer(packet);
    } catch (const Error&) {
      server_.send({.kind = Kind::denial}, Clock::now());
      throw;
    }
  }

  // A server in this host whose address is spelt differently from ours has a different Unix socket
  // name. Its challenge gives that spelling.
  bool switch_to_local_socket(const Packet& challenge) {
    const auto address = ClientHandshake::address_in(challenge);
    if (!address || !is_in_this_host(server_.peer_address())) return false;
    std::optional<Socket> local = Socket::connect_local(credentials_.socket_name(*address));
    if (local) server_ = std::move(*local);
    return local.has_value();
  }

  std::optional<std::vector<Descriptor>> follow_server() {
    for (bool has_sent_timeout = false;;) {
      auto [closed, packet, attached] = receive_until(deadline_);
      if (closed && !server_rank_) return std::nullopt;
      if (closed)
        fail(ErrorCode::peer_died, "init: rank {} died while the job was starting.", *server_rank_);
      if (packet && packet->kind == Kind::start) {
        if (std::ssize(peer_infos_) == bootstrap_.size)
          bootstrap_.set_peer_table(peer_infos_, job_key_);
        return std::move(files_);
      }
      if (packet) {
        handle(*packet, std::move(attached));
      } else if (Clock::now() < deadline_) {
        if (server_rank_) pass_listeners();
      } else {
        if (std::exchange(has_sent_timeout, true)) fail_unanswered();
        deadline_ = deadline_after(grace_period);
        server_.send(
            {.kind = Kind::timeout, .text = fmt::format("{:g}", bootstrap_.timeout.count())},
            deadline_);
      }
    }
  }

  Packet ready() const { return {.kind = Kind::ready, .text = bootstrap_.encrypts ? "1" : "0"}; }

  void handle(const Packet& packet, std::vector<Descriptor> attached) {
    if (packet.kind == Kind::error) throw Error(packet.code, packet.text);
    if (packet.kind == Kind::welcome && attached.size() == 1) {
      server_rank_ = packet.rank;
      pass_listeners();
      const Descriptor own = bootstrap_.attach(std::move(attached.front()));
      server_.send(ready(), deadline_, {&own, 1});
    } else if (packet.kind == Kind::welcome && server_.is_remote()) {
      server_rank_ = packet.rank;
      server_.send(ready(), deadline_);
    } else if (packet.kind == Kind::probe) {
      probe(packet.text);
    } else if (packet.kind == Kind::peer_info_request && bootstrap_.make_peer_info &&
               packet.text.size() == sizeof(PeerInfoRequest)) {
      send_peer_info(from_bytes<PeerInfoRequest>(packet.text));
    } else if (packet.kind == Kind::peer_table && peer_info_bytes_ != 0) {
      for (std::size_t at = 0; at < packet.text.size(); at += peer_info_bytes_)
        peer_infos_.push_back(packet.text.substr(at, peer_info_bytes_));
    } else if (packet.kind == Kind::files) {
      std::move(attached.begin(), attached.end(), std::back_inserter(files_));
    }
  }

  void pass_listeners() const {
    if (!bootstrap_.open_listeners || server_.is_remote()) return;
    const std::vector<Descriptor> listeners = bootstrap_.open_listeners();
    if (!listeners.empty()) server_.send({.kind = Kind::listeners}, deadline_, listeners);
  }

  // Tells the server which of its addresses this rank can connect to.
  void probe(std::string_view addresses) {
    std::string reached;
    for (std::size_t at = 0; at + sizeof(Endpoint) <= addresses.size(); at += sizeof(Endpoint)) {
      const auto address = from_bytes<Endpoint>(addresses.substr(at));
      const auto socket = Socket::connect_tcp({address}, /*route_is_optional=*/true);
      if (socket) routes_.push_back({address.with_port(0), socket->own_address().with_port(0)});
      reached += socket ? '1' : '0';
    }
    server_.send({.kind = Kind::probe, .text = reached}, deadline_);
  }

  void send_peer_info(const PeerInfoRequest& request) {
    const bool remote = server_.is_remote();
    job_key_ = remote ? derive_job_key(credentials_.secret(true), request.key_or_salt)
                      : request.key_or_salt;
    Endpoint own = remote ? server_.own_address().with_port(0) : request.address;
    for (const ProbedRoute& route : routes_) {
      if (route.to == request.address) own = route.from;
    }
    const std::string info = bootstrap_.make_peer_info(own, !remote);
    peer_info_bytes_ = info.size();
    server_.send({.kind = Kind::peer_info, .text = info}, deadline_);
  }

  struct ProbedRoute {
    Endpoint to;
    Endpoint from;
  };

  const Bootstrap& bootstrap_;
  const Credentials& credentials_;
  Socket server_;
  Clock::time_point deadline_;
  std::optional<int> server_rank_;  // Known from the welcome.
  std::vector<ProbedRoute> routes_;
  Mac job_key_{};
  std::size_t peer_info_bytes_ = 0;
  std::vector<std::string> peer_infos_;
  std::vector<Descriptor> files_;
};

}  // namespace

std::optional<std::vector<Descriptor>> run_client(const Bootstrap& bootstrap,
                                                  const Credentials& credentials, Socket server,
                                                  Clock::time_point deadline) {
  return BootstrapClient(bootstrap, credentials, std::move(server), deadline).run();
}

}  // namespace shoal::detail
