// The status that a rank publishes in shared memory for one group: where its FIFOs are, which calls
// it has made, and how it ended. Peers read it to connect, and to diagnose a stalled wait.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>
#include <span>

#include "call/signature.hpp"
#include "shoal/error.hpp"
#include "transport/channel_ids.hpp"
#include "transport/shm/segment.hpp"
#include "transport/shm/wait_log.hpp"

namespace shoal::detail {

inline constexpr int no_peer = -2;

// For a counter with one writer, which needs no locked instruction.
inline void add_to(std::atomic<std::uint64_t>& counter, std::uint64_t amount) {
  counter.store(counter.load(std::memory_order_relaxed) + amount, std::memory_order_relaxed);
}

class SharedSignature {
 public:
  void store(Signature signature) {
    words_[0].store(signature.words[0], std::memory_order_release);
    words_[1].store(signature.words[1], std::memory_order_release);
  }
  Signature load() const {
    return {words_[0].load(std::memory_order_acquire), words_[1].load(std::memory_order_acquire)};
  }

 private:
  std::array<std::atomic<std::uint64_t>, 2> words_;
};

// A rank's recent collectives, numbered from 1.
class CallLog {
 public:
  static constexpr std::uint64_t depth = 32;
  // Stands for a call that a snapshot from another host does not include.
  static constexpr Signature unknown_call{UINT64_MAX, UINT64_MAX};

  std::uint64_t started() const { return started_.load(std::memory_order_acquire); }
  std::uint64_t finished() const { return finished_.load(std::memory_order_acquire); }
  bool in_call() const { return started() > finished(); }
  void start(std::uint64_t number, Signature signature) {
    calls_[number % depth].store(signature);
    started_.store(number, std::memory_order_release);
  }
  void finish(std::uint64_t number) { finished_.store(number, std::memory_order_release); }

  std::optional<Signature> call(std::uint64_t number) const {
    if (number == 0 || number > started()) return std::nullopt;
    const Signature signature = calls_[number % depth].load();
    // The call after the last one started may be overwriting its entry right now.
    if (number + depth <= started() + 1 || signature == unknown_call) return std::nullopt;
    return signature;
  }

 private:
  std::atomic<std::uint64_t> started_{0};
  std::atomic<std::uint64_t> finished_{0};
  std::array<SharedSignature, depth> calls_;
};

// A send or a receive. Its two fields may be read torn, so it serves only for error reports.
struct PointToPointRecord {
  void set(Signature value, int rank) {
    signature.store(value);
    peer.store(rank, std::memory_order_release);
  }

  SharedSignature signature;
  std::atomic<int> peer{no_peer};
};

struct ControlBlock {
  struct Member {
    std::array<std::atomic<Address>, max_channel_sets> fifos{};  // The owner's, to this member.
    std::atomic<std::uint64_t> waited_ns{0};                     // The owner, for this member.
    int world_rank = 0;
    bool released = false;  // The owner has set its `detached` flag in this member's block.
    // The only word that the member writes. Once set, it never touches the owner's memory again.
    std::atomic<bool> detached{false};
  };

  static std::size_t bytes_for(std::size_t members) {
    return sizeof(ControlBlock) + members * sizeof(Member);
  }
  std::span<Member> members() {
    return {reinterpret_cast<Member*>(this + 1), static_cast<std::size_t>(size)};
  }
  std::span<const Member> members() const { return const_cast<ControlBlock*>(this)->members(); }
  bool failed() const { return has_failed.load(std::memory_order_acquire); }
  Error failure() const { return {failure_code, failure_text.data()}; }

  std::uint64_t id;
  std::uint64_t order;  // A hash of the members in order. The id ignores their order.
  int size;
  int rank;
  std::atomic<bool> retired{false};  // The rank has destroyed its communicator.
  std::atomic<bool> shrinks{false};  // It has called `shrink`. Never set after `retired`.
  std::atomic<bool> has_failed{false};
  ErrorCode failure_code;
  std::array<char, 96> name;
  std::array<char, 1024> failure_text;

  // These are written in every call, so they lie apart from what peers read while all is well.
  alignas(128) CallLog call_log;
  std::atomic<std::uint64_t> direct_reads{0};   // Odd while it reads a zero-copy message.
  std::atomic<int> waits_for{no_peer};          // The peer that it awaited at its last stall,
  std::atomic<std::uint64_t> waits_in{0};       // and the number of that call.
  std::atomic<std::uint64_t> stall_us{0};       // How long that stall has lasted.
  std::atomic<bool> has_blocked_thread{false};  // A thread waits for the stalled collective.
  std::atomic<std::uint64_t> bytes{0};          // The sum of each call's larger buffer.
  std::atomic<std::uint64_t> transfers{0};      // The sends and receives that have completed.
  PointToPointRecord last_transfer;
  PointToPointRecord pending_transfer;
  PointToPointRecord awaited_transfer;  // One for which a thread is blocked.
  WaitLog wait_log;
};

}  // namespace shoal::detail
