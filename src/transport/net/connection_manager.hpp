// A rank's table of connections to other hosts: it dials, accepts and authenticates them, and tells
// from their ends which peers have gone.
#pragma once

#include <array>
#include <atomic>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "support/descriptor.hpp"
#include "transport/net/peer_connection.hpp"
#include "transport/shm/segment.hpp"

namespace shoal::detail {

// Where each rank listens, on each network.
using Addresses = std::vector<std::array<Endpoint, max_networks>>;

// A notice for more peers than this goes only to those already connected. The others probe for it.
inline constexpr std::size_t max_dials_per_notice = 64;

// Why a peer is taken to be gone. Where ranks disagree, the greater value holds.
enum class Evidence : std::uint8_t {
  none,
  refusal,   // Its port refuses connections, which a firewall could also cause.
  presumed,  // It is silent or has reset a connection, so it may well be running.
  certain,   // It sent a close notice, or its kernel closed a connection in order.
};

using PeerLock = std::unique_lock<std::mutex>;

// Whether the mutex is free at some moment before the deadline.
bool can_lock_by(std::mutex& mutex, Clock::time_point deadline);

// Connections are made on first need, and all groups share them.
class ConnectionManager final : private FrameHandler<FrameStream> {
 public:
  // Bytes that have yet to reach their hosts.
  struct Undelivered {
    std::uint64_t committed = 0;  // The output of completed calls.
    std::uint64_t all = 0;        // Those, and whatever was queued at `mark_final_output`.
  };

  // `handler` gets the frames that concern groups, and only from authenticated peers.
  ConnectionManager(std::unique_ptr<NetBackend> backend, int rank, Key key, Addresses addresses,
                    Seconds keep_alive, FrameHandler<PeerConnection>& handler);

  // What to do about a peer whose lock another thread holds.
  enum class IfBusy : std::uint8_t { skip, wait };
  PeerLock lock(int /*peer*/) { return PeerLock(mutex_); }
  bool can_lock(Clock::time_point deadline) { return can_lock_by(mutex_, deadline); }
  int arm() {
    const PeerLock lock(mutex_);
    return backend_->arm();
  }
  void stop() {
    const PeerLock lock(mutex_);
    backend_->stop();
  }
  void set_rate(int network, double bytes_per_second) {
    const PeerLock lock(mutex_);
    backend_->set_rate(network, bytes_per_second);
  }
  // The connection to the peer on this path, which may still be connecting. Null if it has gone.
  PeerConnection* connection_to(int peer, int path);
  // Sends a frame whose order among the data does not matter, unless the peer has gone.
  void send_control(int peer, const Frame& frame, const void* payload = nullptr) {
    if (PeerConnection* connection = connection_to(peer, 0)) connection->send(frame, payload);
  }
  // As `connection_to`, but it never dials, and returns only a connection that is ready.
  PeerConnection* ready_connection(int peer, int path) const;
  bool is_connected(int peer) const { return peers_[peer].is_connected; }
  // A half-duplex connection on which the caller must now send exactly one message, or null.
  PeerConnection* claim_half_duplex(int peer);
  // Where the peer's next message on path 0 will probably come, or null.
  PeerConnection* likely_connection(int peer, bool is_small) const;
  // Throws if this rank or the peer has long lacked a descriptor for a connection between them.
  void check_descriptors(int peer, Clock::duration waited) const;
  // Starts a connection that carries only this rank's close notice.
  void dial_close_notice(PeerConnection& connection, int peer);

  // Both move what they can, and say whether anything moved.
  bool progress(PeerConnection& connection);
  bool progress_all(IfBusy /*if_busy*/ = IfBusy::wait) {
    const PeerLock lock(mutex_);
    return progress_ready();
  }
  // Marks the output that a leaving rank waits for. Later output only answers the peers' probes,
  // which would go on for as long as it waited.
  void mark_final_output();
  Undelivered undelivered();

  // The rest is in liveness.cpp. Call `check_keepalives` often: it limits its own rate.
  void check_keepalives(Clock::time_point now);
  // A peer counts as alive until all that it sent has been read.
  Liveness liveness_of(int peer, Clock::time_point now);
  Evidence evidence_of(int peer) const;
  bool has_ended(int peer) const { return peers_[peer].evidence != Evidence::none; }
  // When the end of a peer that has gone was noticed.
  Clock::time_point ended_at(int peer) const { return peers_[peer].ended_at; }
  std::string cause_of_death(int peer) const;
  // This is final. It resets the peer's connections, so the peer presumes the same of this rank.
  void presume_dead(int peer, StreamState cause, int path = 0);
  // Sends the peer a `lost_peer` frame for each rank presumed dead since the last such report.
  void report_losses(int peer);

 private:
  struct PeerState {
    std::vector<PeerConnection*> connections;
    std::array<PeerConnection*, all_paths> out{};
    PeerConnection* in = nullptr;  // The peer's simplex connection on path 0.
    // The half-duplex connections on which this rank, or the peer, may write next. Each end uses
    // the one that it has held longest.
    std::vector<PeerConnection*> half_duplex_out;
    std::vector<PeerConnection*> half_duplex_in;
    std::uint64_t simplex_sends = 0;
    bool tried_half_duplex = false;
    std::uint64_t messages_in = 0;
    std::size_t losses_reported = 0;

    bool leaving = false;
    bool drained = false;
    std::atomic<bool> is_connected = false;
    std::atomic<Evidence> evidence = Evidence::none;
    StreamState end_cause = StreamState::open;
    int ended_path = 0;
    Clock::time_point ended_at;
    PeerConnection* liveness_check = nullptr;  // Dialled after a reset, to see if the peer lives.
    bool has_new_input = false;
    Clock::time_point last_input;
  };

  bool progress_ready();
  void on_header(FrameStream& source, const Frame& frame) override;
  void on_frame(FrameStream& source, const Frame& frame) override;
  std::unique_ptr<ByteStream> dial_stream(int peer, int path);
  PeerConnection& dial(int peer, int path);
  void connect(PeerConnection& connection);
  void redial_if_due();
  bool accept_incoming();
  void reject_incoming();
  void on_dialer_handshake(PeerConnection& connection);
  void on_acceptor_handshake(PeerConnection& connection);
  Reply::Status decide_admission(const Hello& hello);

  void on_closed(PeerConnection& connection);
  void record_end(int peer, Evidence evidence, StreamState cause, int path);
  bool is_draining(int peer, Clock::time_point now);

  std::mutex mutex_;
  std::unique_ptr<NetBackend> backend_;
  int rank_;
  Key key_;
  Addresses addresses_;
  Seconds keep_alive_;
  FrameHandler<PeerConnection>& handler_;
  std::vector<PeerState> peers_;
  std::vector<int> presumed_dead_;
  std::list<PeerConnection> unauthenticated_;
  std::list<PeerConnection> peer_connections_;  // Closed ones stay, since channels point at them.
  std::vector<ByteStream*> ready_streams_;
  std::vector<PeerConnection*> ready_;
  std::vector<PeerConnection*> to_redial_;
  Clock::time_point next_redial_;
  Clock::time_point next_keepalive_;
  // A spare descriptor. It is closed for a moment to accept a dialer and say that none is free.
  Descriptor spare_descriptor_;
  int rejections_ = 0;  // Dialers rejected for lack of a descriptor, since one was admitted.
};

}  // namespace shoal::detail
