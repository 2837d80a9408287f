#include "bootstrap/meeting.hpp"

#include <algorithm>
#include <cstring>

#include "base/fail.hpp"
#include "bootstrap/host.hpp"
#include "bootstrap/interfaces.hpp"
#include "bootstrap/socket.hpp"

namespace shoal::detail {
namespace {

using namespace std::chrono_literals;
using Kind = Packet::Kind;

// How long past its own deadline a rank waits for the host, which knows who is missing.
constexpr auto last_answer_time = 2s;

// The part of a rank that connects to the host.
class Client {
 public:
  Client(const Meeting& meeting, const Credentials& credentials, Socket host,
         Clock::time_point deadline)
      : meeting_(meeting), credentials_(credentials), host_(std::move(host)), deadline_(deadline) {}

  // Nothing if the host is another job's, or went before it had let us in.
  std::optional<std::vector<Descriptor>> join() {
    if (!authenticate()) return std::nullopt;
    try {
      return follow_host();
    } catch (const Error&) {
      throw;
    } catch (...) {
      host_.send(interruption_of(meeting_.rank), Clock::now());
      throw;
    }
  }

 private:
  Socket::Arrival await_packet(Clock::time_point deadline) const {
    pollfd readable = host_.readable();
    wait_for_any({&readable, 1}, deadline);
    return host_.receive();
  }

  [[noreturn]] void fail_for_silence() const {
    fail(ErrorCode::timeout, "init: timed out after {:g} s: {} does not answer.",
         meeting_.timeout.count(),
         host_rank_ ? fmt::format("rank {}", *host_rank_) : "the first rank to arrive");
  }

  bool authenticate() {
    const bool remote = host_.is_remote();
    if (!remote && !host_.peer_is_this_user()) {
      fail(ErrorCode::system, "init: the job's socket belongs to a process of another user.");
    }
    const Clock::time_point deadline = std::max(deadline_, deadline_after(last_answer_time));
    ClientHandshake handshake(credentials_, remote,
                              {.kind = Kind::hello, .rank = meeting_.rank, .size = meeting_.size});
    if (!host_.send(handshake.hello(), deadline)) return false;
    while (handshake.state() == HandshakeState::pending) {
      const auto [closed, packet, files] = await_packet(deadline);
      if (closed) return false;
      if (!packet) {
        // Some other service may hold the port, while the host starts right here.
        if (remote && Socket::connect(credentials_.socket_name())) return false;
        if (Clock::now() >= deadline) fail_for_silence();
      } else if (remote && switch_to_local_socket(*packet)) {
        return authenticate();
      } else if (const auto reply = answer(handshake, *packet)) {
        host_.send(*reply, deadline);
      }
    }
    // Another token means another job, whose port may soon be free.
    if (handshake.state() == HandshakeState::wrong_secret &&
        credentials_.needs_user_secret(remote)) {
      fail(ErrorCode::mismatch, "init: rank {} and rank 0, at {}, do not have the same secret. {}",
           meeting_.rank, host_.peer_address().text(), how_to_share_the_secret());
    }
    return handshake.state() == HandshakeState::accepted;
  }

  std::optional<Packet> answer(ClientHandshake& handshake, const Packet& packet) const {
    try {
      return handshake.answer(packet);
    } catch (const Error&) {
      host_.send({.kind = Kind::denial}, Clock::now());
      throw;
    }
  }

  // A host in this machine that spells its address in another way has another local name.
  bool switch_to_local_socket(const Packet& challenge) {
    const auto address = ClientHandshake::address_in(challenge);
    if (!address || !is_in_this_host(host_.peer_address())) return false;
    std::optional<Socket> local = Socket::connect(credentials_.socket_name(*address));
    if (local) host_ = std::move(*local);
    return local.has_value();
  }

  std::optional<std::vector<Descriptor>> follow_host() {
    for (bool gave_up = false;;) {
      auto [closed, packet, attached] = await_packet(deadline_);
      if (closed && !host_rank_) return std::nullopt;
      if (closed)
        fail(ErrorCode::peer_died, "init: rank {} died while the job was starting.", *host_rank_);
      if (packet && packet->kind == Kind::start) {
        if (std::ssize(cards_) == meeting_.size) meeting_.read_cards(cards_, key_);
        return std::move(files_);
      }
      if (packet) {
        handle(*packet, std::move(attached));
      } else if (Clock::now() < deadline_) {
        if (host_rank_) pass_door();
      } else {
        if (std::exchange(gave_up, true)) fail_for_silence();
        deadline_ = deadline_after(last_answer_time);
        host_.send({.kind = Kind::give_up, .text = fmt::format("{:g}", meeting_.timeout.count())},
                   deadline_);
      }
    }
  }

  void handle(const Packet& packet, std::vector<Descriptor> attached) {
    if (packet.kind == Kind::refusal) throw Error(packet.code, packet.text);
    if (packet.kind == Kind::welcome && attached.size() == 1) {
      host_rank_ = packet.rank;
      pass_door();
      const Descriptor own = meeting_.enter(std::move(attached.front()));
      host_.send({.kind = Kind::ready}, deadline_, {&own, 1});
    } else if (packet.kind == Kind::welcome && host_.is_remote()) {
      host_rank_ = packet.rank;
      host_.send({.kind = Kind::ready}, deadline_);
    } else if (packet.kind == Kind::probe) {
      probe(packet.text);
    } else if (packet.kind == Kind::card_wanted && meeting_.make_card &&
               packet.text.size() == sizeof(CardRequest)) {
      CardRequest request;
      packet.text.copy(reinterpret_cast<char*>(&request), sizeof request);
      send_card(request);
    } else if (packet.kind == Kind::cards && card_bytes_ != 0) {
      for (std::size_t at = 0; at < packet.text.size(); at += card_bytes_)
        cards_.push_back(packet.text.substr(at, card_bytes_));
    } else if (packet.kind == Kind::files) {
      std::move(attached.begin(), attached.end(), std::back_inserter(files_));
    }
  }

  void pass_door() const {
    if (!meeting_.open_door || host_.is_remote()) return;
    const std::vector<Descriptor> listeners = meeting_.open_door();
    if (!listeners.empty()) host_.send({.kind = Kind::listeners}, deadline_, listeners);
  }

  void probe(const std::string& addresses) {
    std::string reached;
    for (std::size_t at = 0; at + sizeof(Endpoint) <= addresses.size(); at += sizeof(Endpoint)) {
      Endpoint address;
      addresses.copy(reinterpret_cast<char*>(&address), sizeof address, at);
      const auto socket = Socket::dial({address}, /*route_is_optional=*/true);
      if (socket) routes_.push_back({address.with_port(0), socket->own_address().with_port(0)});
      reached += socket ? '1' : '0';
    }
    host_.send({.kind = Kind::probe, .text = reached}, deadline_);
  }

  void send_card(const CardRequest& request) {
    const bool remote = host_.is_remote();
    key_ = remote ? derive_job_key(credentials_.secret(true), request.key_or_salt)
                  : request.key_or_salt;
    Endpoint own = remote ? host_.own_address().with_port(0) : request.address;
    for (const Route& route : routes_) {
      if (route.to == request.address) own = route.from;
    }
    const std::string card = meeting_.make_card(own, !remote);
    card_bytes_ = card.size();
    host_.send({.kind = Kind::card, .text = card}, deadline_);
  }

  struct Route {
    Endpoint to;
    Endpoint from;
  };

  const Meeting& meeting_;
  const Credentials& credentials_;
  Socket host_;
  Clock::time_point deadline_;
  std::optional<int> host_rank_;
  std::vector<Route> routes_;
  Mac key_{};
  std::size_t card_bytes_ = 0;
  std::vector<std::string> cards_;
  std::vector<Descriptor> files_;
};

// Sets `door` to where it looked, if the host is not at its local name.
std::optional<Socket> connect_to_host(const Meeting& meeting, const std::string& name,
                                      std::vector<Endpoint>& door) {
  if (auto local = Socket::connect(name)) return local;
  if (meeting.find_door) door = meeting.find_door();
  std::optional<Socket> remote = Socket::dial(door, meeting.may_be_here);
  if (!remote) return std::nullopt;
  // The door opens after the name, so if the host is here, this finds it now.
  if (auto local = Socket::connect(name)) return local;
  return remote;
}

}  // namespace

std::vector<Descriptor> meet(const Meeting& meeting) {
  const Clock::time_point deadline = deadline_after(meeting.timeout);
  // The ranks of a large job must not swamp a store with their questions.
  const std::chrono::microseconds longest_pause = 50ms + meeting.size * 20us;
  for (std::chrono::microseconds pause = 100us;; pause = std::min(2 * pause, longest_pause)) {
    const std::optional<Credentials> credentials = meeting.credentials();
    std::vector<Endpoint> door;
    if (credentials) {
      const std::string name = credentials->socket_name();
      if (auto listener = meeting.may_host ? Socket::listen(name) : std::nullopt) {
        return host(meeting, *credentials, std::move(*listener), deadline);
      }
      if (auto socket = connect_to_host(meeting, name, door)) {
        if (auto files = Client(meeting, *credentials, std::move(*socket), deadline).join())
          return std::move(*files);
      }
    }
    if (Clock::now() >= deadline) {
      fail(ErrorCode::timeout, "init: timed out after {:g} s: {} never started, {}.",
           meeting.timeout.count(), meeting.may_host ? "the rest of the job" : "rank 0",
           !credentials   ? "or uses another store: its key is missing"
           : door.empty() ? "or is in a host whose address is unknown"
                          : fmt::format("has another token or version of Shoal, or cannot be "
                                        "reached at {}",
                                        door.front().text()));
    }
    sleep_interruptibly(pause);
  }
}

}  // namespace shoal::detail
