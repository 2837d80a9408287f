// Ordered messages between two ranks: a ring of cells each way, each written by one rank only.
// tests/model checks it for weak memory.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "base/doorbell.hpp"
#include "call/signature.hpp"
#include "transport/shm/segment.hpp"

namespace shoal::detail {

// The sender chooses, message by message.
enum class Protocol : std::uint32_t {
  inlined,      // In the cell.
  staged,       // In the sender's staging ring.
  claimed,      // As `staged`, with one reader, who writes to each line after reading it.
  shuttled,     // In a block that becomes the reader's, to carry its next message back.
  received,     // From another host, at an address in this process.
  direct_heap,  // In the user's buffer, at an offset in the sender's heap.
  direct,       // In the user's buffer, at an address in this process.
};

constexpr bool is_zero_copy(Protocol protocol) { return protocol >= Protocol::direct_heap; }

// Flag, signature and a small payload share cache lines, so one transfer brings them all.
struct alignas(256) Cell {
  static constexpr std::size_t inline_bytes = 224;

  std::atomic<std::uint32_t> sequence{0};
  Protocol protocol;
  Signature signature;
  std::uint64_t taken;  // A copy of `Port::taken`, which saves reading that in an exchange.
  union {
    std::byte payload[inline_bytes];
    std::uint64_t location;
  };
};

// One rank's half of a channel.
struct Port {
  static constexpr unsigned cell_count = 15;
  // So that the cells' 32-bit sequence numbers wrap early in every job, and not only in long ones.
  static constexpr std::uint64_t first_count = (std::uint64_t{1} << 32) - 40;

  std::array<Cell, cell_count> cells;
  alignas(256) std::atomic<std::uint64_t> taken{first_count};  // Of the peer's messages.
};
static_assert(sizeof(Port) == 4096);

class Channel {
 public:
  bool is_open() const { return ours_ != nullptr; }
  void open(Port& ours) { ours_ = &ours; }
  bool is_connected() const { return theirs_ != nullptr; }
  void connect(const Port& theirs) { theirs_ = &theirs; }

  std::uint64_t sent() const { return sent_; }
  // Whether the peer has finished with the messages up to `count`. Its counter is in a line that it
  // keeps writing, so we read it only when what we already know is not enough.
  bool delivered(std::uint64_t count) {
    if (count <= delivered_) return true;
    if (is_connected()) delivered_ = theirs_->taken.load(std::memory_order_acquire);
    return count <= delivered_;
  }
  bool has_room() { return delivered(sent_ + 1 - Port::cell_count); }

  // With room: fill in the draft's payload or location, then post it.
  Cell& draft() { return ours_->cells[write_at_]; }
  void post(Protocol protocol, Signature signature) {
    Cell& cell = draft();
    cell.protocol = protocol;
    cell.signature = signature;
    cell.taken = taken_;
    // Release: the payload must be visible before the sequence number that announces it.
    cell.sequence.store(static_cast<std::uint32_t>(++sent_), std::memory_order_release);
    write_at_ = following(write_at_);
  }

  // When connected: the next message, whether or not it has arrived.
  const Cell& next() const { return theirs_->cells[read_at_]; }
  bool has_arrived() const {
    return next().sequence.load(std::memory_order_acquire) ==
           static_cast<std::uint32_t>(taken_ + 1);
  }
  // While waiting for a message of `bytes`: fetches its second cache line beside the first.
  void expect(std::size_t bytes) const {
    constexpr std::size_t first_line = 64 - offsetof(Cell, payload);
    if (bytes > first_line && bytes <= Cell::inline_bytes && is_connected()) {
      __builtin_prefetch(next().payload + first_line);
    }
  }
  void take() {
    delivered_ = std::max(delivered_, next().taken);
    read_at_ = following(read_at_);
    // Release: we must have read the payload before the peer overwrites it.
    ours_->taken.store(++taken_, std::memory_order_release);
  }

 private:
  static unsigned following(unsigned at) { return at + 1 == Port::cell_count ? 0 : at + 1; }

  Port* ours_ = nullptr;
  const Port* theirs_ = nullptr;
  std::uint64_t sent_ = Port::first_count;
  std::uint64_t delivered_ = Port::first_count;
  std::uint64_t taken_ = Port::first_count;
  unsigned write_at_ = 0;
  unsigned read_at_ = 0;
};

}  // namespace shoal::detail
