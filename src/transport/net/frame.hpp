// What travels between hosts. Both ends are little-endian, which the handshake's version proves.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "call/signature.hpp"
#include "transport/channel_ids.hpp"

namespace shoal::detail {

// The job's secret.
using Key = std::array<std::uint64_t, 2>;

// A path is one connection to a peer: a network, and one of its stripes.
inline constexpr int max_networks = 2;
inline constexpr int max_stripes = 2;
inline constexpr int max_paths = max_networks * max_stripes;
// Then come the half-duplex lines of the lower and the higher rank, which stand in for path 0.
inline constexpr int all_paths = max_paths + 2;
constexpr int network_of(int path) { return path < max_paths ? path / max_stripes : 0; }

using MessageCounts = std::array<std::uint64_t, all_paths>;

struct Frame {
  enum class Kind : std::uint8_t {
    connected,    // First on a simplex line that has nothing else to carry.
    data,         // A message of `lane` in `group`.
    credit,       // Only `taken`.
    probe,        // Asks for a report on `group`.
    teardown,     // A `Teardown` follows. It comes before the report, in each answer to a probe.
    report,       // A `Report` follows, or nothing if the rank has not created the group.
    retired,      // The rank has destroyed `group`, and would like to forget it.
    retired_too,  // The answer of a rank that has destroyed it as well.
    lost,         // The rank has given up on the rank in `group`.
    farewell,     // The rank is leaving, so the end of its connections is no death.
  };
  static constexpr std::size_t largest_data = std::size_t{4} << 20;

  // Nothing unless the header is valid, its length included.
  static std::optional<Frame> decode(std::span<const std::byte> header);

  Kind kind;
  std::uint8_t lane = 0;
  std::uint16_t sequence = 0;  // Of a message in its channel, since lines overtake each other.
  std::uint32_t bytes = 0;     // That follow.
  std::uint64_t group = 0;
  std::uint64_t taken = 0;  // The sender has finished with this much of the receiver's data.
  Signature signature{};
};

// A copy of what matters in a post.
struct Report {
  static constexpr std::size_t depth = 32;

  // To the receiver, on each path. It believes the rest once all have arrived.
  MessageCounts messages_sent;
  std::uint64_t order;
  std::uint64_t started;
  std::uint64_t finished;
  std::array<Signature, depth> calls;
  std::int32_t waits_for;
  std::uint8_t retired;
  std::uint8_t failure_code;  // 0 for none.
  std::uint8_t shrinks;
  std::array<char, 1025> failure_text;
};

}  // namespace shoal::detail
