// The state that a GPU rank publishes in shared memory: its call log, its first error, and the
// flags with which streams of different processes wait for each other. The watchdog uses it to
// release streams whose peer has failed, and errors are worded from it as on the CPU.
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

// The exporter sets `exported`, and may move from there to `revoked`. The executor moves from
// `exported` to `claimed`, and then to `launched` or `declined`.
enum class ExportState : std::uint32_t { exported, revoked, claimed, launched, declined };

// One use of a slot. Each reuse has the next epoch, so flags never need resetting.
struct SlotHandle {
  Address address;
  std::uint32_t epoch;
};

// The flags of one buffer export. A stream signals by writing the handle's epoch to a flag. Flags
// are in host memory, so that the watchdog can write one for a rank that never will.
//
// The executor also has a slot for its kernel, through which any rank can cancel that while it is
// queued. The stream writes `ready` and then reads `cancelled`; the rank writes `cancelled` and
// then reads `ready`. So either the kernel does nothing, or the rank knows to wait for it.
struct alignas(32) Slot {
  std::atomic<std::uint32_t> ready{0};  // The owner's stream has reached the call.
  std::atomic<std::uint32_t> done{0};   // The executor's kernel has ended.
  std::atomic<std::uint32_t> cancelled{0};
  std::atomic<ExportState> state{ExportState::revoked};
  SlotHandle kernel{};  // In an exporter's slot. The executor writes it before its claim.
};

// Names a call in errors. A collective has a number, and a send or receive has a peer.
struct CallId {
  Signature signature;
  std::uint64_t number = 0;
  int peer = no_peer;
};

// Any thread may use it. It never calls the device, which may block while a stream is stuck.
class SyncState {
 public:
  // Slots are allocated in aligned slabs of whole pages, since only whole pages can be pinned.
  static std::size_t slab_bytes();

  // A private state, for a group that spans hosts, sees no peers. It only numbers this rank's calls
  // and keeps its error.
  SyncState(CommImpl& control, bool is_private);
  ~SyncState() { transport_.close(); }

  bool shares_process(int rank) const { return process_of(rank) == process_of(transport_.rank()); }
  bool within_process() const { return transport_.within_process(); }
  void set_timeout(Seconds timeout) { timeout_ = timeout; }
  bool is_alive(int rank) const { return transport_.liveness_of(rank) == Liveness::alive; }

  // Logs the start of a collective, and returns its number.
  std::uint64_t start(Signature signature);
  void finish(std::uint64_t number);

  // The slot starts as `exported`. Once freed, it is reused when both flags have reached its epoch.
  SlotHandle allocate_slot();
  void free_slot(SlotHandle handle);
  Slot& slot(SlotHandle handle) const {
    return *reinterpret_cast<Slot*>(transport_.segment().at(handle.address));
  }

  // A word of shared memory, which peers may use for as long as they or this object exist.
  Address allocate_word();
  void free_word(Address address);
  std::atomic<std::uint64_t>& word(Address address) const {
    return *reinterpret_cast<std::atomic<std::uint64_t>*>(transport_.segment().at(address));
  }

  // Keeps a queued kernel from doing anything. False if it is too late for that.
  bool cancel(SlotHandle kernel) const;
  // Whether the kernel will not touch any buffer from now on.
  bool has_ended(SlotHandle kernel) const;

  // Tells the watchdog that a stream here waits for a flag of `rank`, before or after `kernel`.
  void watch_flag(std::atomic<std::uint32_t>& flag, std::uint32_t epoch, int rank,
                  SlotHandle kernel, const CallId& id);
  // One pass of the watchdog. If a flag's rank has gone or timed out, it cancels the kernel, and
  // sets the flag once that can touch no buffer. True if this failed the communicator.
  bool check_peers();

  // Publishes the error, unless the rank has failed already.
  void fail(const Error& error);
  // This rank's error, or else any peer's.
  std::exception_ptr error();
  // Turns an error of a control message into its cause, worded for the user's call.
  Error explain(const CallId& id, const Error& symptom);
  Error error(const CallId& id, ErrorCode code, const std::string& cause) const;
  std::string name_of(int rank) const;

  // Tells the peers that this rank's streams will set no more flags.
  void retire();

 private:
  struct WatchedFlag {
    std::atomic<std::uint32_t>* flag;
    std::uint32_t epoch;
    int rank;
    SlotHandle kernel;
    CallId id;
    std::optional<Clock::time_point> release_by{};  // Set once the watchdog has given up.
  };
  std::uint64_t process_of(int rank) const {
    return transport_.segment().record(world_ranks_[rank]).process;
  }
  // These need `mutex_`. A rank is gone once it has left this group or the job.
  bool is_gone(int rank);
  std::optional<Error> find_failure();
  Error explain_missing(const WatchedFlag& wait);
  void publish(const Error& error);

  // Keeps the shared memory mapped after the group has gone.
  const std::shared_ptr<ProgressThread> progress_thread_;
  const std::string name_;
  const std::vector<int> world_ranks_;
  std::atomic<Seconds> timeout_;
  std::mutex mutex_;
  GroupTransport transport_;
  std::exception_ptr error_;
  std::deque<SlotHandle> idle_slots_;
  std::vector<Address> idle_words_;
  std::vector<WatchedFlag> watched_;
  Clock::time_point last_progress_ = Clock::now();
};

}  // namespace shoal::detail::gpu
