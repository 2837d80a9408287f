// Writes one rank's trace file. What has been written stays there if the process is killed.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/mapping.hpp"
#include "base/process.hpp"
#include "support/trace_format.hpp"

namespace shoal::detail {

// Any thread may use it. A record belongs to the one that added it, until its `release`.
class TraceFile {
 public:
  using CallRecord = trace_format::CallRecord;
  using GroupRecord = trace_format::GroupRecord;
  struct Owner {
    std::uint64_t job;     // Equal on all ranks, and no secret.
    std::uint64_t kernel;  // As `kernel_id` gives it.
    int rank;
    int ranks;
  };

  // Makes the folder if need be. If the file cannot be made, warns and returns null.
  static std::unique_ptr<TraceFile> create(const std::string& folder, const Owner& owner);
  // Takes a new, empty file.
  TraceFile(std::string path, Descriptor file, const Owner& owner);
  ~TraceFile();

  static std::int64_t now();

  // Overwrites the oldest record that has been released. Null if there is none.
  CallRecord* add(const CallRecord& call) { return add_to(calls_, call); }
  GroupRecord* add(const GroupRecord& group) { return add_to(groups_, group); }
  // Call it after changing a record.
  void save(const CallRecord& call) { save(&call, sizeof call); }
  void release(const CallRecord& call) { release_in(calls_, call); }
  void release(const GroupRecord& group) { release_in(groups_, group); }

 private:
  template <class Record>
  struct Ring {
    Record* slots = nullptr;
    std::vector<std::uint8_t> is_held;
    std::size_t held = 0;
    std::size_t next = 0;
    std::uint64_t added = 0;
  };

  template <class Record>
  Record* add_to(Ring<Record>& ring, Record record);
  template <class Record>
  void release_in(Ring<Record>& ring, const Record& record) {
    const std::lock_guard lock(mutex_);
    ring.is_held[&record - ring.slots] = false;
    --ring.held;
  }
  void save(const void* data, std::size_t bytes) {
    if (!is_mapped_) write_to_file(data, bytes);
  }
  void write_to_file(const void* data, std::size_t bytes);
  void mark_as_left();

  std::string path_;
  Descriptor file_;
  // Its lock tells a reader that the rank still runs. A mapping of `file_` would keep that one's
  // lock alive in a forked child.
  UninheritedDescriptor lock_file_;
  bool is_mapped_ = false;  // Otherwise `contents_` is a private copy, and each change is written.
  Mapping contents_;
  std::atomic<bool> has_failed_{false};
  std::mutex mutex_;
  Ring<GroupRecord> groups_;
  Ring<CallRecord> calls_;
  std::optional<ExitHook> exit_hook_;
};

template <class Record>
Record* TraceFile::add_to(Ring<Record>& ring, Record record) {
  std::unique_lock lock(mutex_);
  const std::uint64_t serial = ++ring.added;
  if (ring.held == ring.is_held.size()) return nullptr;
  std::size_t index = 0;
  do {
    index = ring.next;
    if (++ring.next == ring.is_held.size()) ring.next = 0;
  } while (std::exchange(ring.is_held[index], true));
  ++ring.held;
  lock.unlock();
  // The process may be killed at any instruction, and must leave no half of a record behind.
  Record& slot = ring.slots[index];
  slot.serial = record.serial = 0;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  slot = record;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  slot.serial = serial;
  save(&slot, sizeof slot);
  return &slot;
}

}  // namespace shoal::detail
