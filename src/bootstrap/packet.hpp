// The packets of the bootstrap protocol, and their encoding: a fixed header and a text.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/wire.hpp"
#include "shoal/error.hpp"

namespace shoal::detail {

// The encoding of the handshake and of `error` must never change, so that ranks of different
// versions can report their mismatch.
struct Packet {
  enum class Kind : std::uint32_t {
    hello,    // Client: its rank, the job's size, and the text that begins a handshake.
    error,    // Either side, when it fails: a code, and the message as text.
    welcome,  // Server: with the job's file.
    ready,    // Client: with its heap file. The text is its SHOAL_ENCRYPT.
    files,    // Server: with some of the local ranks' heap files.
    start,    // Server: the last packet.
    timeout,  // Client: its time is up, so the server should report who is missing.
    // Only if the job needs a network, between `ready` and `start`:
    peer_info_request,  // Server: a `PeerInfoRequest`.
    peer_info,          // Client: its own.
    peer_table,         // Server: the peer infos of some consecutive ranks.
    // Replaces `hello` when a server checks whether a second one is at the clients' address.
    server_hello,
    // The rest of a handshake:
    challenge,
    proof,
    denial,
    listeners,  // Client: with TCP listeners for the server to accept on.
    probe,      // Server: its addresses. Client: '1' for each that it reaches, and otherwise '0'.
  };
  static constexpr std::size_t header_bytes = 32;
  static constexpr std::size_t max_text_bytes = 4000;
  static constexpr std::size_t max_bytes = header_bytes + max_text_bytes;

  // The length of the packet that starts with this header, or `header_bytes` if that is invalid.
  static std::size_t length_of(std::string_view header);
  std::string encode() const;
  // Nothing unless `bytes` is exactly one valid packet.
  static std::optional<Packet> decode(std::string_view bytes);

  Kind kind;
  int rank = 0;
  int size = 1;
  ErrorCode code = ErrorCode::mismatch;
  std::string text{};
  std::uint32_t version = wire_version;
};

}  // namespace shoal::detail
