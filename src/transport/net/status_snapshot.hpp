// Copies a rank's control block to other hosts, where peers keep a local copy in its place.
#pragma once

#include <array>
#include <cstdint>

#include "transport/net/frame.hpp"
#include "transport/shm/control_block.hpp"

namespace shoal::detail {

// What peers need of a `ControlBlock` to diagnose a stall.
struct StatusSnapshot {
  // The messages sent to the receiver on each path. It uses the snapshot once all have arrived.
  MessageCounts messages_sent;
  std::uint64_t order;
  std::uint64_t started;
  std::uint64_t finished;
  std::array<Signature, CallLog::depth> calls;
  std::int32_t waits_for;
  std::uint8_t retired;
  std::uint8_t failure_code;  // 0 for none.
  std::uint8_t shrinks;
  std::array<char, 1025> failure_text;
};

StatusSnapshot snapshot_of(const ControlBlock& control_block);
void apply_snapshot(ControlBlock& copy, const StatusSnapshot& snapshot);

}  // namespace shoal::detail
