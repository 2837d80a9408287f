// A rank's connections to other hosts, and what they tell of its peers' lives.
#pragma once

#include <array>
#include <list>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "support/descriptor.hpp"
#include "transport/net/line.hpp"
#include "transport/shm/segment.hpp"

namespace shoal::detail {

// Where each rank listens, on each network.
using Addresses = std::vector<std::array<Endpoint, max_networks>>;

// Among more peers than this, news goes only to those that are connected. The others learn by
// asking.
inline constexpr std::size_t max_dialled_for_news = 64;
// How often `check_pulses` should be called.
inline constexpr std::chrono::milliseconds pulse_period(250);

// Why a peer is taken to be gone. Where ranks differ, the later value holds.
enum class Evidence : std::uint8_t {
  none,
  refusal,   // Its port refuses a rank that it had never reached. A firewall could do that too.
  presumed,  // Silence or a reset, so it may well be running.
  certain,   // It said so, or its kernel closed a connection, which a live rank never does.
};

// Connections are made on first need, and all groups share them. For one thread at a time.
class Switchboard final : private Connection::Listener {
 public:
  // Gets the frames that concern groups, from peers that have proved themselves.
  class Client {
   public:
    virtual std::byte* begin(Line& line, const Frame& frame) = 0;
    virtual void end(Line& line, const Frame& frame) = 0;

   protected:
    ~Client() = default;
  };
  // Bytes that have yet to reach their hosts.
  struct Undelivered {
    std::uint64_t promised = 0;  // Of calls that have completed.
    std::uint64_t all = 0;       // Those, and whatever was queued at `mark_final_output`.
  };

  Switchboard(std::unique_ptr<NetBackend> backend, int rank, Key key, Addresses addresses,
              Seconds keep_alive, Client& client);

  NetBackend& backend() const { return *backend_; }
  // The simplex line to the peer on this path, which may still be connecting. Null if it has gone.
  Line* route(int peer, int path);
  // For frames whose order does not matter. Null if the peer has gone.
  Line* any_line(int peer) { return route(peer, 0); }
  // As `route`, but it never dials, and gives only a line that is ready.
  Line* ready_line(int peer, int path) const;
  bool is_connected(int peer) const { return peers_[peer].out[0] != nullptr; }
  // A half-duplex line on which the caller must now send exactly one message, or null.
  Line* take_turn(int peer);
  // Where the peer's next message on path 0 will probably come, or null.
  Line* likely_line(int peer, bool is_small) const;
  // Throws if this rank or the peer has long lacked a descriptor for a line between them.
  void check_descriptors(int peer, Clock::duration waited) const;
  // Starts a connection that carries only this rank's farewell.
  void dial_farewell(Line& line, int peer);

  // Both move what they can, and say whether anything moved.
  bool pump(Line& line);
  bool pump_all();
  // Later output only answers the peers' probes, which would go on for as long as we waited.
  void mark_final_output();
  Undelivered undelivered();

  // These are in liveness.cpp.
  void check_pulses(Clock::time_point now);
  // A peer counts as alive until all that it sent has been read.
  Liveness liveness_of(int peer, Clock::time_point now);
  Evidence evidence_of(int peer) const;
  bool has_ended(int peer) const { return peers_[peer].evidence != Evidence::none; }
  // Of a peer that has gone: when that was noticed.
  Clock::time_point ended_at(int peer) const { return peers_[peer].ended_at; }
  std::string cause_of_death(int peer) const;
  // Presumes the peer dead for good, and resets its lines, from which it learns the same of us.
  void give_up(int peer, Wire::State cause, int path = 0);
  // Sends the peer a `lost` frame for each rank given up since the last time.
  void tell_of_losses(int peer);

 private:
  struct Peer {
    std::vector<Line*> lines;
    std::array<Line*, all_paths> out{};
    Line* in = nullptr;  // On path 0.
    // The half-duplex lines, by whose turn it is. Both ends use the one that they have held
    // longest.
    std::vector<Line*> own_turns;
    std::vector<Line*> peer_turns;
    std::uint64_t missed_turns = 0;
    bool tried_half_duplex = false;
    std::uint64_t messages_in = 0;
    std::size_t losses_told = 0;

    bool leaving = false;
    bool drained = false;
    Evidence evidence = Evidence::none;
    Wire::State ending = Wire::State::open;
    int ended_path = 0;
    Clock::time_point ended_at;
    Line* check = nullptr;  // Dialled after a reset, to learn whether the process lives.
    bool has_new_input = false;
    Clock::time_point last_input;
  };

  std::byte* begin(Connection& connection, const Frame& frame) override;
  void end(Connection& connection, const Frame& frame) override;
  std::unique_ptr<Wire> dial_wire(int peer, int path);
  Line& dial(int peer, int path);
  void connect(Line& line);
  void redial_if_due();
  bool has_descriptors_to_spare() const;
  bool accept_callers();
  void turn_away_caller();
  void on_dialler_handshake(Line& line);
  void on_acceptor_handshake(Line& line);
  Reply::Status judge(const Hello& hello);

  void note_end(Line& line);
  void note_ending(int peer, Evidence evidence, Wire::State cause, int path);
  bool is_draining(int peer, Clock::time_point now);

  std::unique_ptr<NetBackend> backend_;
  int rank_;
  Key key_;
  Addresses addresses_;
  Seconds keep_alive_;
  Client& client_;
  std::vector<Peer> peers_;
  std::vector<int> given_up_;
  std::list<Line> strangers_;
  std::list<Line> lines_;  // They stay when they have closed, since others point at them.
  std::vector<Wire*> ready_wires_;
  std::vector<Line*> ready_;
  std::vector<Line*> to_redial_;
  Clock::time_point next_redial_;
  // Closed for a moment to accept a caller, and tell it that no other descriptor is free.
  Descriptor reserve_;
  int turned_away_ = 0;  // Since a caller was last admitted.
};

}  // namespace shoal::detail
