// What travels between hosts. Both ends are little-endian, which the greeting's version proves.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "transport/signature.hpp"

namespace shoal::detail {

// The job's secret.
using Key = std::array<std::uint64_t, 2>;

// A path is one connection to a peer: a network, and one of its stripes.
inline constexpr int most_networks = 2;
inline constexpr int most_stripes = 2;
inline constexpr int most_paths = most_networks * most_stripes;

struct Frame {
  enum class Kind : std::uint8_t {
    greeting,  // First on every connection. A `Greeting` follows.
    adopted,   // The lower rank will use this connection, so the higher one may too.
    data,      // A message of `lane` in `group`.
    credit,    // Only `taken`.
    probe,     // Asks for a report on `group`.
    teardown,  // A `Teardown` follows. It comes before the report, in each answer to a probe.
    report,    // A `Report` follows, or nothing if the rank has not created the group.
    farewell,  // The rank is leaving, so the end of its connections is no death.
  };
  static constexpr std::size_t largest_data = std::size_t{4} << 20;

  // Nothing unless the header is valid, its length included.
  static std::optional<Frame> decode(std::span<const std::byte> header);

  Kind kind;
  std::uint8_t lane = 0;
  std::uint16_t unused = 0;
  std::uint32_t bytes = 0;  // That follow.
  std::uint64_t group = 0;
  std::uint64_t taken = 0;  // The sender has finished with this much of the receiver's data.
  Signature signature{};
};

struct Greeting {
  Key key;
  std::uint32_t version;
  std::uint32_t from;
  std::uint32_t to;
  std::uint32_t path;
};

// A copy of what matters in a post.
struct Report {
  static constexpr std::size_t depth = 32;

  // To the receiver, on each path. It believes the rest once all have arrived.
  std::array<std::uint64_t, most_paths> messages_sent;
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
