// The header of every active message that ranks send each other through UCX.
#pragma once

#include <cstddef>
#include <cstdint>

#include "call/signature.hpp"

namespace shoal::detail::ucx {

// A message of at least this size goes by UCX's rendezvous protocol.
inline constexpr std::size_t rendezvous_bytes = std::size_t{32} << 10;
inline constexpr std::size_t largest_message = std::size_t{4} << 20;

// One end's running totals for a channel. Every header has them, so losing one does no harm.
struct ChannelStatus {
  std::uint64_t confirmed = 0;  // Its messages that were read while their buffers were still valid.
  std::uint64_t arrived = 0;    // The other end's messages that it holds whole, or has taken.
  std::uint64_t taken = 0;      // The credit of those that it has taken.
};

struct Header {
  enum class Kind : std::uint8_t {
    status,
    query,     // A status that asks for one in return.
    eager,     // A whole message.
    buffered,  // A part of a message, by rendezvous. The receiver fetches it at once.
    deferred,  // The same, but it is fetched only once the receiver posts or peeks the message.
  };

  bool has_payload() const { return kind > Kind::query; }
  bool is_rendezvous() const { return kind > Kind::eager; }

  std::uint64_t cookie = 0;  // The receiver's random number, which only the job's ranks are told.
  std::uint64_t epoch = 0;   // Which of the sender's workers this comes from.
  std::uint64_t group = 0;
  std::int32_t source = 0;
  std::uint16_t channel_set = 0;
  Kind kind = Kind::status;
  std::uint8_t unused = 0;
  ChannelStatus status{};
  // The rest describes the message to which the payload belongs.
  std::uint64_t sequence = 0;
  Signature signature{};
  std::uint32_t bytes = 0;
  std::uint32_t offset = 0;
};

}  // namespace shoal::detail::ucx
