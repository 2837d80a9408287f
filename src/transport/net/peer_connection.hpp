// One connection to a peer, and its role among that peer's connections.
//
// When a process ends, the kernel goes on delivering its sockets' output, unless a socket has
// unread input or gets more: then it resets the connection and discards the output. So a rank never
// writes to a connection on which the peer may have something in flight:
//
// - A *simplex* connection carries frames only from the rank that dialled it.
// - A *half-duplex* connection carries one message at a time, whose arrival gives the receiver the
//   right to write. Ranks that trade small messages add these, because a reply on the same
//   connection carries TCP's acknowledgement, which would otherwise cost a packet of its own.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "transport/net/frame_stream.hpp"
#include "transport/net/handshake.hpp"
#include "transport/net/recv_buffer.hpp"

namespace shoal::detail {

class TcpChannel;

struct PeerConnection : FrameStream {
  bool is_half_duplex() const { return path >= max_paths; }
  bool brings_input() const { return is_started() && (!dialled || is_half_duplex()); }
  // Moves the handshake's bytes both ways, and says whether any moved.
  bool advance_handshake();

  int peer = -1;  // -1 until an incoming connection is authenticated.
  int path = 0;
  StreamTag tag = 0;
  bool dialled = false;      // This rank made the connection.
  bool is_optional = false;  // So far, only frames that may be lost have needed it.
  bool awaits_redial = false;
  bool has_received = false;  // A frame has come, so the peer has read all of the handshake.
  unsigned polls = 0;
  int failed_handshakes = 0;
  int rejections = 0;              // How often the peer has rejected it for lack of a descriptor.
  std::uint64_t committed = 0;     // The output of completed calls ends at this byte.
  std::uint64_t final_output = 0;  // The bytes queued when this rank began to leave.
  std::optional<Handshake> handshake;
  // The payload of the frame that is being received.
  std::vector<std::byte> control_payload;
  std::unique_ptr<RecvBuffer> buffer;
  TcpChannel* channel = nullptr;  // Null if a data frame's payload is being dropped.
};

inline bool PeerConnection::advance_handshake() {
  bool moved = false;
  while (is_open()) {
    std::size_t written = 0;
    if (const auto output = handshake->output(); !output.empty()) {
      const iovec piece{const_cast<std::byte*>(output.data()), output.size()};
      handshake->sent(written = stream()->write({&piece, 1}));
      stream()->watch_writable(!handshake->output().empty());
    }
    std::size_t read = 0;
    if (const auto input = handshake->input(); !input.empty()) {
      const iovec piece{input.data(), input.size()};
      handshake->received(read = stream()->read({&piece, 1}));
    }
    moved |= written + read != 0;
    if (read == 0) break;
  }
  return moved;
}

}  // namespace shoal::detail
