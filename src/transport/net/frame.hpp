// The header of everything that ranks send between hosts after the handshake. Both ends are
// little-endian, which the handshake's version proves.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "transport/channel.hpp"

namespace shoal::detail {

// The job's secret.
using Key = std::array<std::uint64_t, 2>;

// A path is one connection to a peer: a network, and one of its stripes.
inline constexpr int max_networks = 2;
inline constexpr int max_stripes = 2;
inline constexpr int max_paths = max_networks * max_stripes;
// Two more paths are the lower and the higher rank's half-duplex connections, which relieve path 0.
inline constexpr int all_paths = max_paths + 2;
constexpr int network_of(int path) { return path < max_paths ? path / max_stripes : 0; }

struct Frame {
  enum class Kind : std::uint8_t {
    connected,    // Opens a simplex connection that has nothing else to carry yet.
    data,         // A message in `channel_set` of `group`.
    credit,       // Carries only `taken`.
    probe,        // Asks for a snapshot of `group`.
    teardown,     // A `Teardown` follows. It precedes the snapshot in each answer to a probe.
    snapshot,     // A `StatusSnapshot` follows, or nothing if the sender has not created `group`.
    retired,      // The sender has destroyed `group`, and would like to forget it.
    retired_ack,  // Answers `retired`: the sender has destroyed `group` as well.
    lost_peer,    // The sender presumes dead the rank whose number is in `group`.
    blob,         // Bytes for the `MessageTransport`, if that is not TCP.
    close,        // The sender is leaving, so the end of its connections is no death.
    report_request,  // Asks for a `report`.
    report,          // The `RankReport`s of the sender's host follow.
  };
  static constexpr std::size_t largest_data = std::size_t{4} << 20;
  static constexpr std::size_t largest_report = std::size_t{64} << 20;

  // Returns nothing unless the header is complete and valid.
  static std::optional<Frame> decode(std::span<const std::byte> header);

  Kind kind;
  std::uint8_t channel_set = 0;
  std::uint16_t sequence = 0;  // A message's number in its channel, as paths overtake each other.
  std::uint32_t bytes = 0;     // The length of the payload that follows.
  std::uint64_t group = 0;
  std::uint64_t taken = 0;  // Returns credit: how much of the receiver's data has been consumed.
  Signature signature{};
  // The kernel packs a header and its payload into one buffer, and copies faster if the payload
  // keeps its alignment there.
  std::array<std::uint64_t, 3> padding{};
};
static_assert(sizeof(Frame) == 64);

}  // namespace shoal::detail
