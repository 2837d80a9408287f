// One connection to a peer, and its place among that peer's connections.
//
// When a process ends, the kernel goes on delivering its sockets' output, unless a socket has
// unread input or gets more: then it resets the connection and discards the output. So a rank never
// writes to a connection on which the peer may have something under way:
//
// - A *simplex* line carries frames only from the rank that dialled it.
// - A *half-duplex* line carries one message at a time, whose arrival gives the receiver the
//   turn to write. Ranks that trade small messages add these, because an answer on the same
//   connection carries TCP's acknowledgement, which would otherwise cost a packet of its own.
#pragma once

#include <memory>
#include <optional>

#include "transport/net/connection.hpp"
#include "transport/net/handshake.hpp"
#include "transport/net/parcel.hpp"
#include "transport/shm/teardown.hpp"

namespace shoal::detail {

struct Line : Connection {
  bool is_half_duplex() const { return path >= max_paths; }
  bool brings_input() const { return is_started() && (!dialled || is_half_duplex()); }
  // Moves the handshake's bytes both ways, and says whether any moved.
  bool advance_handshake();

  int peer = -1;  // Until an incoming one has proved itself.
  int path = 0;
  bool dialled = false;   // By this rank.
  bool is_served = true;  // By the switchboard, when its wire has news.
  bool heard = false;     // A frame has come, so the peer has read all of the handshake.
  int failed_handshakes = 0;
  int turned_away = 0;             // By a peer that had no free descriptor.
  std::uint64_t promised = 0;      // Calls that have completed sent this much.
  std::uint64_t final_output = 0;  // So much had been queued when this rank began to leave.
  std::optional<Handshake> handshake;
  // Whatever is on its way in.
  Teardown teardown;
  std::unique_ptr<Report> report;
  std::unique_ptr<Parcel> parcel;
};

}  // namespace shoal::detail
