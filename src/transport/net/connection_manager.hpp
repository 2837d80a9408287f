// A rank's table of connections to other hosts: it dials, accepts and authenticates them, and tells
// from their ends which peers have gone.
#pragma once

#include <array>
#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <span>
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

// Connections are made on first need, and all groups share them. Any thread may use it. Each peer
// has a lock, which guards its connections and is held across their system calls.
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

  NetBackend& backend() const { return *backend_; }
  bool is_connected(int peer) const { return peers_[peer].is_connected; }
  bool has_ended(int peer) const { return peers_[peer].evidence != Evidence::none; }
  // Starts a connection that carries only this rank's close notice, and that `progress_all`
  // ignores.
  void dial_close_notice(PeerConnection& connection, int peer);

  // The caller of these must hold no peer's lock.
  PeerLock lock(int peer) { return PeerLock(peers_[peer].mutex); }
  bool can_lock(Clock::time_point deadline);
  // Moves what it can, and says whether anything moved.
  bool progress_all(IfBusy if_busy = IfBusy::wait);
  // Marks the output that a leaving rank waits for. Later output only answers the peers' probes,
  // which would go on for as long as it waited.
  void mark_final_output();
  Undelivered undelivered();
  // Call it often: it limits its own rate.
  void check_keepalives(Clock::time_point now);
  // A peer counts as alive until all that it sent has been read.
  Liveness liveness_of(int peer, Clock::time_point now);

  // The caller of the rest must hold the peer's lock, as `handler` does.
  bool progress(PeerConnection& connection);
  // The connection to the peer on this path, which may still be connecting. Null if it has gone.
  PeerConnection* connection_to(int peer, int path);
  // Sends a frame whose order among the data does not matter, unless the peer has gone.
  void send_control(int peer, const Frame& frame, const void* payload = nullptr) {
    if (PeerConnection* connection = connection_to(peer, 0)) connection->send(frame, payload);
  }
  // As `send_control`, for a frame that may be lost. If it has to dial and the network is down, the
  // peer is not presumed dead for that. It leaves the last descriptors to the job's own traffic.
  void send_optional(int peer, const Frame& frame, const void* payload = nullptr);
  // As `connection_to`, but it never dials, and returns only a connection that is ready.
  PeerConnection* ready_connection(int peer, int path) const;
  // A half-duplex connection on which the caller must now send exactly one message, or null.
  PeerConnection* claim_half_duplex(int peer);
  // Where the peer's next message on path 0 will probably come, or null.
  PeerConnection* likely_connection(int peer, bool is_small) const;
  // Throws if this rank or the peer has long lacked a descriptor for a connection between them.
  void check_descriptors(int peer, Clock::duration waited) const;
  Evidence evidence_of(int peer) const;
  bool is_leaving(int peer) const { return peers_[peer].leaving; }
  // When the end of a peer that has gone was noticed.
  Clock::time_point ended_at(int peer) const { return peers_[peer].ended_at; }
  std::string cause_of_death(int peer) const;
  // This is final. It resets the peer's connections, so the peer presumes the same of this rank.
  void presume_dead(int peer, StreamState cause, int path = 0);
  // Sends the peer a `lost_peer` frame for each rank presumed dead since the last such report.
  void report_losses(int peer);

 private:
  struct PeerState {
    std::mutex mutex;
    // Closed ones stay, since channels and tags refer to them.
    std::vector<std::unique_ptr<PeerConnection>> connections;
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
    std::atomic<bool> is_connected = false;
    std::atomic<bool> has_redials = false;

    bool leaving = false;
    bool drained = false;
    std::atomic<Evidence> evidence = Evidence::none;
    StreamState end_cause = StreamState::open;
    int ended_path = 0;
    Clock::time_point ended_at;
    PeerConnection* liveness_check = nullptr;  // Dialled after a reset, to see if the peer lives.
    bool has_new_input = false;
    Clock::time_point last_input;
  };

  // A peer's connection has this bit in its tag, beside the peer and its own position.
  static constexpr StreamTag peer_tag = StreamTag{1} << 63;

  static PeerLock take(std::mutex& mutex, IfBusy if_busy);
  static Descriptor any_descriptor();
  static bool has_descriptors_to_spare();
  StreamTag next_tag(int peer) const;
  void on_header(FrameStream& source, const Frame& frame) override;
  void on_frame(FrameStream& source, const Frame& frame) override;
  std::unique_ptr<ByteStream> dial_stream(int peer, int path);
  PeerConnection& dial(int peer, int path);
  void connect(PeerConnection& connection);
  void redial_later(PeerConnection& connection);
  void redial_if_due(IfBusy if_busy);
  void on_dialer_handshake(PeerConnection& connection);

  // In acceptor.cpp.
  bool progress_incoming(std::span<const StreamTag> tags, IfBusy if_busy);
  bool accept_incoming(int network);
  void reject_incoming(int network);
  bool progress_unauthenticated(StreamTag tag);
  void admit(std::unique_ptr<PeerConnection> incoming);
  Reply::Status decide_admission(const Hello& hello);

  // In liveness.cpp.
  void on_closed(PeerConnection& connection);
  void record_end(int peer, Evidence evidence, StreamState cause, int path);
  void read_what_has_come();
  bool is_draining(int peer, Clock::time_point now);

  std::unique_ptr<NetBackend> backend_;
  int rank_;
  Key key_;
  Addresses addresses_;
  Seconds keep_alive_;
  FrameHandler<PeerConnection>& handler_;
  std::vector<PeerState> peers_;
  std::atomic<bool> has_redials_ = false;
  std::atomic<Clock::time_point> next_redial_{};
  std::atomic<Clock::time_point> next_keepalive_{};
  // Dialers rejected for lack of a descriptor, since one was admitted.
  std::atomic<int> rejections_ = 0;

  std::mutex losses_mutex_;  // Guards the next, and is taken last.
  std::vector<int> presumed_dead_;

  std::mutex acceptor_mutex_;  // Guards the next three, and is taken before a peer's.
  std::map<StreamTag, std::unique_ptr<PeerConnection>> unauthenticated_;  // The oldest is first.
  StreamTag next_unauthenticated_ = max_networks;
  // A spare descriptor. It is closed for a moment to accept a dialer and say that none is free.
  Descriptor spare_descriptor_;
};

}  // namespace shoal::detail
