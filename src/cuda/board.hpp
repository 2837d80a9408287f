// What a GPU rank shows its peers in shared memory: its calls, its failure, and a slot for each
// loan of its buffers. With those it explains errors in the engine's own words.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "comm/comm_impl.hpp"
#include "engine/diagnose/diagnosis.hpp"

namespace shoal::detail::gpu {

// A lender moves it to `offered`, and from there to `withdrawn`. Its executor moves it from
// `offered` to `claimed`, and then to `launched` or `declined`.
enum class Claim : std::uint32_t { offered, withdrawn, claimed, launched, declined };

// One use of a slot.
struct Ticket {
  Address slot;
  std::uint32_t turn;
};

// Between processes, streams raise the two flags to the loan's turn, and wait for that. They are in
// host memory so that the host can raise them for a rank that never will.
//
// The executor has a slot for its kernel too, with which any rank can stop a kernel that is still
// queued. The stream raises `ready` and then reads `cancelled`, and the rank writes `cancelled` and
// then reads `ready`. So either the kernel does nothing, or the rank knows to wait for it.
struct alignas(32) Slot {
  std::atomic<std::uint32_t> ready{0};  // The owner's stream has reached the call.
  std::atomic<std::uint32_t> done{0};   // The executor's kernel has ended.
  std::atomic<std::uint32_t> cancelled{0};
  std::atomic<Claim> claim{Claim::withdrawn};
  Ticket kernel{};  // In a lender's slot. The executor writes it before it claims the offer.
};

// A call, for messages. A collective has a number, and a transfer has a peer.
struct Label {
  Signature signature;
  std::uint64_t number = 0;
  int peer = no_peer;
};

// Any thread may use it. It never calls the device, which may block while a stream is stuck.
class Board {
 public:
  // Slots come in aligned sheets of whole pages.
  static std::size_t sheet_bytes();

  // A private board shows no peers. It only numbers the rank's calls, and keeps its error.
  Board(CommImpl& carrier, bool is_private);
  Board(const Board&) = delete;
  Board& operator=(const Board&) = delete;
  ~Board() { transport_.close(); }

  bool shares_process(int rank) const { return processes_[rank] == processes_[transport_.rank()]; }
  bool within_process() const { return transport_.within_process(); }
  Seconds timeout() const { return timeout_; }
  void set_timeout(Seconds timeout) { timeout_ = timeout; }
  // Whether it has left the group, or else the job.
  bool is_gone(int rank);
  bool is_alive(int rank) const { return transport_.liveness_of(rank) == Liveness::alive; }

  // Returns the collective's number.
  std::uint64_t start(Signature signature);
  void finish(std::uint64_t number);

  // A slot that is `offered`. It is used again after `give_back`, once both flags have its turn.
  Ticket take_slot();
  void give_back(Ticket ticket);
  Slot& slot(Ticket ticket) const {
    return *reinterpret_cast<Slot*>(transport_.segment().at(ticket.slot));
  }

  // A word of shared memory, which peers may use for as long as they or this board exist.
  Address take_word();
  void give_back_word(Address address);
  std::atomic<std::uint64_t>& word(Address address) const {
    return *reinterpret_cast<std::atomic<std::uint64_t>*>(transport_.segment().at(address));
  }

  // Keeps a queued kernel from doing anything. False if it is too late for that.
  bool cancel(Ticket kernel) const;
  // Whether the kernel will not touch any buffer from now on.
  bool has_ended(Ticket kernel) const;

  // Notes that one of our streams waits for `rank` to raise a flag, before or after `kernel`.
  void watch(std::atomic<std::uint32_t>& flag, std::uint32_t turn, int rank, Ticket kernel,
             const Label& label);
  // Raises the flags that their ranks have left or are too late for, once their kernels are
  // cancelled or have ended. True if it gave up on any, and so failed.
  bool inspect();

  // Publishes the rank's first error, and returns that.
  std::exception_ptr fail(const Error& error);
  // Ours, or else any member's.
  std::exception_ptr error();
  // The cause behind an error of the carrier, told of the call that it carried.
  Error explain(const Label& label, const Error& symptom);
  Error error(const Label& label, ErrorCode code, const std::string& cause) const;
  std::string name_of(int rank) const;

  // Says that none of our streams will raise a flag any more.
  void give_up();

 private:
  struct Watched {
    std::atomic<std::uint32_t>* flag;
    std::uint32_t turn;
    int rank;
    Ticket kernel;
    Label label;
    std::optional<Clock::time_point> release_by{};  // Once we have given up on it.
  };
  bool is_gone_locked(int rank);
  std::optional<Error> find_failure();
  Error explain_missing(const Watched& wait);
  void publish(const Error& error);

  const std::shared_ptr<ProgressThread>
      progress_thread_;  // Keeps the shared memory after the group has gone.
  const std::string name_;
  const std::vector<int> world_ranks_;
  std::atomic<Seconds> timeout_;
  std::vector<std::uint64_t> processes_;
  std::mutex mutex_;
  GroupTransport transport_;
  std::exception_ptr error_;
  std::deque<Ticket> idle_;
  std::vector<Address> idle_words_;
  std::vector<Watched> watched_;
  Clock::time_point last_progress_ = Clock::now();
};

}  // namespace shoal::detail::gpu
