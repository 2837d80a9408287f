// What ranks say to each other while a job starts.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/wire.hpp"
#include "shoal/error.hpp"

namespace shoal::detail {

// The encoding of the handshake and of `refusal` never changes, so that two versions part cleanly.
struct Packet {
  enum class Kind : std::uint32_t {
    hello,    // From a guest: its rank, the job's size, and the text that begins a handshake.
    refusal,  // From a rank that fails: a code, and the message as text.
    welcome,  // From the host, with the job's file.
    ready,    // From a guest, with its own file.
    files,    // From the host, with some of the guests' files.
    start,    // From the host.
    give_up,  // From a guest whose time is up.
    // Only where the job needs a network, between `ready` and `start`:
    card_wanted,  // From the host, with a `CardRequest`.
    card,         // From a guest.
    cards,        // From the host, with some of all ranks' cards, which have one length.
    rival,        // From a host to the door that guests are sent to, in place of `hello`.
    // The rest of a handshake:
    challenge,
    proof,
    denial,
    listeners,  // From a guest, with TCP listeners for the host to serve.
    probe,      // From the host, with its addresses. From a guest, '1' for each that it reaches.
  };
  static constexpr std::size_t longest_text = 4000;
  static constexpr std::size_t longest = longest_text + 32;

  static constexpr std::size_t head_bytes = 32;
  // Of a packet that starts with this head, or of the head alone if that is absurd.
  static std::size_t length_of(std::string_view head);

  std::string encode() const;
  // Nothing for anything but a valid packet.
  static std::optional<Packet> decode(std::string_view bytes);

  Kind kind;
  int rank = 0;
  int size = 1;
  ErrorCode code = ErrorCode::mismatch;
  std::string text{};
  std::uint32_t version = wire_version;
};

}  // namespace shoal::detail
