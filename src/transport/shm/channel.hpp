// Ordered messages between two ranks that share memory: one FIFO of cells in each direction, each
// written by one rank only. tests/model/channel.pml checks it under weak memory ordering.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "call/signature.hpp"

namespace shoal::detail {

// Where a message's payload lies. The sender chooses for each message.
enum class Protocol : std::uint32_t {
  inlined,      // In the cell.
  staged,       // In the sender's staging ring.
  exclusive,    // As `staged`, but the one reader writes to each cache line that it read.
  ping_pong,    // In a buffer that passes to the reader, to carry its next message back.
  direct_heap,  // In the user's buffer, at an offset in the sender's heap.
  direct,       // In the user's buffer, at an address in this process.
};

constexpr bool is_zero_copy(Protocol protocol) { return protocol >= Protocol::direct_heap; }

// One message. Its flag, signature and a small payload share cache lines, and so arrive together.
struct alignas(256) Cell {
  static constexpr std::size_t inline_bytes = 224;

  std::atomic<std::uint32_t> sequence{0};
  Protocol protocol;
  Signature signature;
  std::uint64_t taken;  // A copy of `SendFifo::taken`, which saves the peer a read in a sendrecv.
  union {
    std::byte payload[inline_bytes];
    std::uint64_t location;
  };
};

// The half of a channel that one rank writes.
struct SendFifo {
  static constexpr unsigned cell_count = 15;
  // Counts start here so that the cells' 32-bit sequence numbers wrap early in every job.
  static constexpr std::uint64_t first_count = (std::uint64_t{1} << 32) - 40;

  std::array<Cell, cell_count> cells;
  alignas(256) std::atomic<std::uint64_t> taken{first_count};  // The peer's messages consumed.
};
static_assert(sizeof(SendFifo) == 4096);

// One rank's private cursors into both FIFOs. It can send once open, and receive once connected.
class Channel {
 public:
  bool is_open() const { return ours_ != nullptr; }
  void open(SendFifo& ours) { ours_ = &ours; }
  bool is_connected() const { return theirs_ != nullptr; }
  void connect(const SendFifo& theirs) { theirs_ = &theirs; }

  std::uint64_t sent() const { return sent_; }
  // Whether the peer has consumed the messages up to number `count`. The peer keeps writing its
  // counter's cache line, so we read that only when the cached value is not enough.
  bool delivered(std::uint64_t count) {
    if (count <= delivered_) return true;
    if (is_connected()) delivered_ = theirs_->taken.load(std::memory_order_acquire);
    return count <= delivered_;
  }
  bool has_room() { return delivered(sent_ + 1 - SendFifo::cell_count); }

  // To send, check `has_room`, fill in the draft's payload or location, and then `post` it.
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

  // The cell of the next incoming message, whether or not that has arrived.
  const Cell& next() const { return theirs_->cells[read_at_]; }
  bool has_arrived() const {
    return next().sequence.load(std::memory_order_acquire) ==
           static_cast<std::uint32_t>(taken_ + 1);
  }
  // Prefetches the second cache line of an awaited message of `bytes`, beside the polled one.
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
  static unsigned following(unsigned at) { return at + 1 == SendFifo::cell_count ? 0 : at + 1; }

  SendFifo* ours_ = nullptr;
  const SendFifo* theirs_ = nullptr;
  std::uint64_t sent_ = SendFifo::first_count;
  std::uint64_t delivered_ = SendFifo::first_count;
  std::uint64_t taken_ = SendFifo::first_count;
  unsigned write_at_ = 0;
  unsigned read_at_ = 0;
};

}  // namespace shoal::detail
