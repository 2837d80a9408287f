// The side of the bootstrap that listens, and leads the other ranks through it.
#include <algorithm>
#include <set>

#include "base/fail.hpp"
#include "base/mapping.hpp"
#include "base/text.hpp"
#include "bootstrap/interfaces.hpp"
#include "bootstrap/listener.hpp"
#include "bootstrap/roles.hpp"

namespace shoal::detail {
namespace {

using namespace std::chrono_literals;
using Kind = Packet::Kind;

// How long a server that has failed stays to tell late ranks, which would otherwise time out.
constexpr auto linger_time = 1s;
// How long a rank may still take to join after a peer with the wrong secret has claimed to be it.
constexpr auto time_after_denial = 5s;

// If the clients are sent to another host's address, a second rank 0 may be serving there. This
// connects to it as a `server_hello`, so that both fail with "duplicate rank" and do not time out.
class SecondServerCheck {
 public:
  SecondServerCheck(const Bootstrap& bootstrap, const Credentials& credentials)
      : bootstrap_(bootstrap), credentials_(credentials) {}

  // Throws the other server's error, once there is one.
  void advance(Clock::time_point deadline) {
    if (attempt_) receive(deadline);
    if (Clock::now() < next_attempt_) return;
    if (!addresses_ && bootstrap_.server_may_be_local) addresses_ = bootstrap_.find_server();
    if (!attempt_ && addresses_ && std::ranges::none_of(*addresses_, is_in_this_host))
      connect(deadline);
    next_attempt_ = deadline_after(period);
  }
  void stop() {
    attempt_.reset();
    next_attempt_ = Clock::time_point::max();
  }

  // Adds what to poll, and returns when `advance` is due in any case.
  Clock::time_point watch(std::vector<pollfd>& sockets) const {
    if (attempt_) sockets.push_back(attempt_->socket.readable());
    return next_attempt_;
  }
  // NAT may lead that address back to this server. The nonce in the hello shows that.
  bool is_own(const Packet& hello) const {
    return hello.kind == Kind::server_hello && own_hellos_.contains(hello.text);
  }

 private:
  static constexpr auto period = 500ms;

  struct Attempt {
    Socket socket;
    ClientHandshake handshake;
  };

  void connect(Clock::time_point deadline) {
    auto socket = Socket::connect_tcp(*addresses_, /*route_is_optional=*/true, 100ms);
    if (!socket) return;
    const Packet claim{
        .kind = Kind::server_hello, .rank = bootstrap_.rank, .size = bootstrap_.size};
    attempt_.emplace(Attempt{std::move(*socket), {credentials_, /*remote=*/true, claim}});
    own_hellos_.insert(attempt_->handshake.hello().text);
    attempt_->socket.send(attempt_->handshake.hello(), deadline);
  }

  void receive(Clock::time_point deadline) {
    auto& [socket, handshake] = *attempt_;
    const auto [closed, packet, files] = socket.receive();
    if (closed) return attempt_.reset();
    if (!packet) return;
    if (handshake.state() == HandshakeState::accepted && packet->kind == Kind::error)
      throw Error(packet->code, packet->text);
    if (const auto reply = handshake.answer(*packet)) socket.send(*reply, deadline);
  }

  const Bootstrap& bootstrap_;
  const Credentials& credentials_;
  std::optional<std::vector<Endpoint>> addresses_;
  std::optional<Attempt> attempt_;
  std::set<std::string> own_hellos_;
  Clock::time_point next_attempt_ = deadline_after(period);
};

class BootstrapServer {
 public:
  BootstrapServer(const Bootstrap& bootstrap, const Credentials& credentials, Socket listener,
                  Clock::time_point deadline)
      : bootstrap_(bootstrap),
        credentials_(credentials),
        listener_(credentials, std::move(listener), bootstrap.size),
        second_server_(bootstrap, credentials),
        deadline_(deadline),
        max_claimed_size_(bootstrap.size),
        has_joined_(bootstrap.size),
        has_answered_(bootstrap.size) {}

  std::vector<Descriptor> run() {
    try {
      job_file_ = bootstrap_.make_job_file();
      has_joined_[bootstrap_.rank] = true;
      record_answer(bootstrap_.rank, bootstrap_.attach(duplicate(job_file_)));
      serve_until_all_answer();
      check_encryption();
      if (const std::vector<Endpoint> addresses = addresses_reached(); !addresses.empty()) {
        const Nonce salt = make_nonce();
        job_key_ = derive_job_key(credentials_.secret(true), salt);
        collect_peer_infos(most_reachable(addresses).with_port(0), salt);
      } else if (bootstrap_.needs_peer_table) {
        job_key_ = make_nonce();
        collect_peer_infos(Endpoint::loopback(), {});
      }
    } catch (const Error& error) {
      report_to_clients(error);
      throw;
    } catch (...) {
      for (const JoinedClient& client : clients_)
        client.socket.send(interruption_packet(bootstrap_.rank), Clock::now());
      throw;
    }
    // Close before any client starts, or one that goes on to another job with the same token could
    // connect to this server again.
    listener_.close();
    for (const JoinedClient& client : clients_) send_start(client);
    if (!peer_infos_.empty()) bootstrap_.set_peer_table(peer_infos_, job_key_);
    return std::move(heap_files_);
  }

 private:
  struct JoinedClient {
    Socket socket;
    int rank;
  };

  void serve_until_all_answer() {
    while (answer_count_ < bootstrap_.size) {
      if (Clock::now() >= deadline_) time_out(fmt::format("{:g}", bootstrap_.timeout.count()));
      if (stage_ == Kind::ready) {
        if (bootstrap_.open_listeners) listener_.add_listeners(bootstrap_.open_listeners());
        check_denials();
      }
      second_server_.advance(deadline_);
      serve();
    }
  }

  // It waits until all have joined, so that a late rank gets the error too.
  void check_encryption() const {
    if (!disagreeing_rank_) return;
    const int own = bootstrap_.rank;
    fail(
        ErrorCode::mismatch,
        "init: rank {} has SHOAL_ENCRYPT=1, but rank {} does not. Set it on every rank or on none.",
        bootstrap_.encrypts ? own : *disagreeing_rank_,
        bootstrap_.encrypts ? *disagreeing_rank_ : own);
  }

  // The distinct addresses of this host to which remote clients have connected. Loopback addresses
  // count only if there is no other.
  std::vector<Endpoint> addresses_reached() const {
    std::vector<Endpoint> addresses;
    for (const JoinedClient& client : clients_) {
      if (!client.socket.is_remote()) continue;
      const Endpoint address = client.socket.own_address();
      if (std::ranges::count(addresses, address) == 0) addresses.push_back(address);
    }
    const auto is_loopback = [](const Endpoint& each) { return each.is_loopback(); };
    if (!std::ranges::all_of(addresses, is_loopback)) std::erase_if(addresses, is_loopback);
    return addresses;
  }

  // A client may have used a network that the others are not on, so all of them probe each address.
  Endpoint most_reachable(const std::vector<Endpoint>& addresses) {
    if (addresses.size() == 1) return addresses.front();
    stage_ = Kind::probe;
    votes_.resize(std::min(addresses.size(), Packet::max_text_bytes / sizeof(Endpoint)));
    std::string text;
    for (std::size_t i = 0; i < votes_.size(); ++i) text += bytes_in(addresses[i]);
    for (const JoinedClient& client : clients_) {
      if (client.socket.is_remote()) ask(client, {.kind = Kind::probe, .text = text});
    }
    serve_until_all_answer();
    return addresses[std::ranges::max_element(votes_) - votes_.begin()];
  }

  void collect_peer_infos(const Endpoint& reachable, const Nonce& salt) {
    stage_ = Kind::peer_info;
    for (const JoinedClient& client : clients_) {
      const PeerInfoRequest request{reachable, client.socket.is_remote() ? salt : job_key_};
      ask(client, {.kind = Kind::peer_info_request, .text = std::string(bytes_in(request))});
    }
    peer_infos_.resize(bootstrap_.size);
    peer_infos_[bootstrap_.rank] = bootstrap_.make_peer_info(reachable, true);
    serve_until_all_answer();
  }

  void ask(const JoinedClient& client, const Packet& request) {
    has_answered_[client.rank] = false;
    --answer_count_;
    client.socket.send(request, deadline_);
  }

  // Polls once, and handles the new clients and the packets that have arrived.
  void serve() {
    std::vector<pollfd> sockets;
    listener_.watch(sockets);
    const std::size_t first_client = sockets.size();
    for (const JoinedClient& client : clients_) sockets.push_back(client.socket.readable());
    const Clock::time_point check_due = second_server_.watch(sockets);
    wait_for_any(sockets, std::min(deadline_, check_due));
    const std::size_t clients_polled = clients_.size();
    // All new clients are listed before `welcome` can throw, so that each of them gets the error.
    std::vector<Packet> hellos;
    for (auto& [socket, hello] : listener_.serve(std::span(sockets).first(first_client))) {
      if (second_server_.is_own(hello)) continue;
      ++arrival_count_;
      max_claimed_size_ = std::max(max_claimed_size_, hello.size);
      if (error_packet_) {
        socket.send(*error_packet_, deadline_);
      } else {
        clients_.push_back({std::move(socket), hello.rank});
        hellos.push_back(std::move(hello));
      }
    }
    for (std::size_t i = 0; i < clients_polled; ++i) {
      if (sockets[first_client + i].revents != 0) receive_from(clients_[i]);
    }
    for (std::size_t i = 0; i < hellos.size(); ++i)
      welcome(clients_[clients_polled + i], hellos[i]);
  }

  void welcome(const JoinedClient& client, const Packet& hello) {
    if (hello.version != wire_version) {
      fail(ErrorCode::mismatch,
           "init: rank {} speaks protocol {}, but rank {} speaks {}. Every rank needs the same "
           "version of Shoal.",
           hello.rank, hello.version, bootstrap_.rank, wire_version);
    }
    if (hello.size != bootstrap_.size) {
      fail(ErrorCode::mismatch, "init: rank {} has world size {}, but rank {} has world size {}.",
           hello.rank, hello.size, bootstrap_.rank, bootstrap_.size);
    }
    if (has_joined_[hello.rank]) {
      fail(ErrorCode::mismatch,
           "init: duplicate rank: two processes or threads claim to be rank {}. Each needs a rank "
           "of its own, and each job a token of its own.",
           hello.rank);
    }
    has_joined_[hello.rank] = true;
    client.socket.send({.kind = Kind::welcome, .rank = bootstrap_.rank, .size = bootstrap_.size},
                       deadline_, {&job_file_, client.socket.is_remote() ? 0U : 1U});
  }

  void receive_from(const JoinedClient& client) {
    auto [closed, packet, files] = client.socket.receive();
    if (closed)
      fail(ErrorCode::peer_died, "init: rank {} died or failed while the job was starting.",
           client.rank);
    if (!packet) return;
    if (packet->kind == Kind::timeout) time_out(packet->text);
    if (packet->kind == Kind::error) throw Error(packet->code, packet->text);
    if (packet->kind == Kind::listeners) return listener_.add_listeners(std::move(files));
    if (has_answered_[client.rank] || packet->kind != stage_) return;
    const std::string& text = packet->text;
    if (stage_ == Kind::ready && files.size() == (client.socket.is_remote() ? 0 : 1)) {
      if ((text == "1") != bootstrap_.encrypts) disagreeing_rank_ = client.rank;
      record_answer(client.rank, files.empty() ? Descriptor() : std::move(files.front()));
    } else if (stage_ == Kind::probe && text.size() == votes_.size()) {
      for (std::size_t i = 0; i < text.size(); ++i) votes_[i] += text[i] == '1' ? 1 : 0;
      record_answer(client.rank, {});
    } else if (stage_ == Kind::peer_info && text.size() == peer_infos_[bootstrap_.rank].size()) {
      peer_infos_[client.rank] = text;
      record_answer(client.rank, {});
    }
  }

  void record_answer(int rank, Descriptor file) {
    has_answered_[rank] = true;
    ++answer_count_;
    if (file && heap_inodes_.insert(inode_of(file)).second) heap_files_.push_back(std::move(file));
  }

  // A client that has died by now is noticed by the first call that needs it.
  void send_start(const JoinedClient& client) const {
    const Clock::time_point deadline = deadline_after(bootstrap_.timeout);
    for (auto info = peer_infos_.begin(); info != peer_infos_.end();) {
      std::string batch;
      while (info != peer_infos_.end() && batch.size() + info->size() <= Packet::max_text_bytes)
        batch += *info++;
      if (!client.socket.send({.kind = Kind::peer_table, .text = batch}, deadline)) return;
    }
    for (std::span rest(heap_files_); !rest.empty() && !client.socket.is_remote();) {
      const auto batch = rest.first(std::min(rest.size(), Socket::max_files));
      if (!client.socket.send({.kind = Kind::files}, deadline, batch)) return;
      rest = rest.subspan(batch.size());
    }
    client.socket.send({.kind = Kind::start}, deadline);
  }

  // Empty unless a peer with the wrong secret has claimed to be a rank that is still missing.
  std::string describe_denials() const {
    std::vector<int> ranks;
    for (const auto& [rank, time] : listener_.denied_ranks()) {
      if (!has_joined_[rank]) ranks.push_back(rank);
    }
    if (ranks.empty()) return "";
    if (!listener_.secret_problem().empty()) return listener_.secret_problem();
    return fmt::format("init: {} and rank {} do not have the same secret. {}", rank_phrase(ranks),
                       bootstrap_.rank, how_to_share_the_secret());
  }

  // Anybody can send a claim with a wrong secret, so such claims end the start only if they account
  // for every missing rank.
  void check_denials() const {
    int denied = 0;
    for (const auto& [rank, time] : listener_.denied_ranks()) {
      if (!has_joined_[rank] && Clock::now() >= time + time_after_denial) ++denied;
    }
    if (denied == 0 || answer_count_ + denied < bootstrap_.size) return;
    throw Error(ErrorCode::mismatch, describe_denials());
  }

  [[noreturn]] void time_out(const std::string& seconds) const {
    std::vector<int> missing;
    for (int rank = 0; rank < bootstrap_.size; ++rank) {
      if (!has_answered_[rank]) missing.push_back(rank);
    }
    const std::string cause = describe_denials();
    const std::string addresses = listener_.addresses();
    fail(ErrorCode::timeout,
         "init: timed out after {} s: {} of {} never joined. Every rank needs the same token and "
         "address, and a way to this host{}.{}",
         seconds, rank_phrase(missing), bootstrap_.size,
         addresses.empty() ? "" : ", which listens at " + addresses,
         cause.empty() ? "" : "\n" + cause);
  }

  // Sends the error to all clients, and lingers to send it to those that have yet to connect.
  void report_to_clients(const Error& error) {
    error_packet_ = {.kind = Kind::error, .code = error.code(), .text = error.what()};
    if (error.code() == ErrorCode::system) {
      error_packet_->text = fmt::format("init: rank {} failed: {}", bootstrap_.rank, error.what());
    }
    deadline_ = deadline_after(linger_time);
    second_server_.stop();
    for (const JoinedClient& client : clients_) client.socket.send(*error_packet_, deadline_);
    clients_.clear();
    while (error.code() != ErrorCode::timeout && arrival_count_ < max_claimed_size_ &&
           Clock::now() < deadline_) {
      serve();
    }
  }

  const Bootstrap& bootstrap_;
  const Credentials& credentials_;
  BootstrapListener listener_;
  SecondServerCheck second_server_;
  Clock::time_point deadline_;
  Kind stage_ = Kind::ready;  // The packet that the server needs from every client to go on.
  Descriptor job_file_;
  std::optional<int> disagreeing_rank_;  // One whose SHOAL_ENCRYPT is not the server's.
  Mac job_key_{};
  std::vector<int> votes_;  // For each probed address, how many clients reach it.
  std::vector<std::string> peer_infos_;
  std::vector<JoinedClient> clients_;
  int arrival_count_ = 1;  // Includes the server, and clients that only got the error.
  int max_claimed_size_;
  int answer_count_ = 0;
  std::vector<bool> has_joined_;
  std::vector<bool> has_answered_;       // In the current stage.
  std::set<std::uint64_t> heap_inodes_;  // Ranks of one process share a heap file.
  std::vector<Descriptor> heap_files_;
  std::optional<Packet> error_packet_;
};

}  // namespace

std::vector<Descriptor> run_server(const Bootstrap& bootstrap, const Credentials& credentials,
                                   Socket listener, Clock::time_point deadline) {
  return BootstrapServer(bootstrap, credentials, std::move(listener), deadline).run();
}

}  // namespace shoal::detail
