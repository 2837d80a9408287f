#include "cuda/sync_state.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <new>

#include "base/hash.hpp"
#include "base/mapping.hpp"
#include "engine/diagnose/report.hpp"

namespace shoal::detail::gpu {
namespace {

// Epochs wrap, and the device compares them in the same way.
bool has_reached(const std::atomic<std::uint32_t>& flag, std::uint32_t epoch) {
  return static_cast<std::int32_t>(flag - epoch) >= 0;
}

// How long to wait for a kernel that had already started when it was cancelled: the timeout, but at
// least the minimum. If its process has gone, the driver ends it, so a short wait is enough.
constexpr Seconds min_wait_for_kernel(10);
constexpr Seconds wait_for_dead_kernel(0.25);

}  // namespace

std::size_t SyncState::slab_bytes() {
  static const std::size_t bytes = std::max<std::size_t>(system_page_bytes(), 16 << 10);
  return bytes;
}

SyncState::SyncState(CommImpl& control, bool is_private)
    : progress_thread_(control.progress_thread),
      name_(control.name),
      world_ranks_(control.world_ranks),
      timeout_(control.settings.timeout),
      transport_(control.context.allocator, nullptr, 0,
                 control.children->next(Hash().add("cuda sync").value()),
                 is_private ? std::span(world_ranks_).subspan(control.rank, 1) : world_ranks_,
                 is_private ? 0 : control.rank, control.name) {}

bool SyncState::is_gone(int rank) {
  const ControlBlock* control_block = transport_.control_block_of(rank);
  return !is_alive(rank) || (control_block != nullptr && control_block->retired);
}

std::uint64_t SyncState::start(Signature signature) {
  const std::lock_guard lock(mutex_);
  CallLog& call_log = transport_.control_block().call_log;
  const std::uint64_t number = call_log.started() + 1;
  call_log.start(number, signature);
  return number;
}

void SyncState::finish(std::uint64_t number) {
  const std::lock_guard lock(mutex_);
  transport_.control_block().call_log.finish(number);
}

SlotHandle SyncState::allocate_slot() {
  const std::lock_guard lock(mutex_);
  const auto idle = std::ranges::find_if(idle_slots_, [&](SlotHandle each) {
    return slot(each).done == each.epoch && slot(each).ready == each.epoch;
  });
  SlotHandle handle{};
  if (idle != idle_slots_.end()) {
    handle = *idle;
    idle_slots_.erase(idle);
  } else {
    const Address slab = transport_.allocate(slab_bytes());
    for (std::size_t at = 0; at < slab_bytes(); at += sizeof(Slot)) {
      new (transport_.segment().at(slab + at)) Slot;
      if (at != 0) idle_slots_.push_front({slab + at, 0});
    }
    handle = {slab, 0};
  }
  slot(handle).cancelled = handle.epoch;
  slot(handle).state = ExportState::exported;
  return {handle.address, handle.epoch + 1};
}

void SyncState::free_slot(SlotHandle handle) {
  const std::lock_guard lock(mutex_);
  idle_slots_.push_back(handle);
}

Address SyncState::allocate_word() {
  const std::lock_guard lock(mutex_);
  if (idle_words_.empty()) {
    constexpr std::size_t bytes = 4096;
    const Address block = transport_.allocate(bytes);
    for (Address at = block; at < block + bytes; at += sizeof(std::uint64_t)) {
      new (transport_.segment().at(at)) std::atomic<std::uint64_t>(0);
      idle_words_.push_back(at);
    }
  }
  const Address address = idle_words_.back();
  idle_words_.pop_back();
  return address;
}

void SyncState::free_word(Address address) {
  const std::lock_guard lock(mutex_);
  idle_words_.push_back(address);
}

bool SyncState::cancel(SlotHandle kernel) const {
  // A compare-and-swap, because the slot may already belong to a later kernel.
  std::uint32_t before = kernel.epoch - 1;
  slot(kernel).cancelled.compare_exchange_strong(before, kernel.epoch);
  return !has_reached(slot(kernel).ready, kernel.epoch);
}

bool SyncState::has_ended(SlotHandle kernel) const {
  const Slot& state = slot(kernel);
  return (state.cancelled == kernel.epoch && !has_reached(state.ready, kernel.epoch)) ||
         has_reached(state.done, kernel.epoch);
}

void SyncState::watch_flag(std::atomic<std::uint32_t>& flag, std::uint32_t epoch, int rank,
                           SlotHandle kernel, const CallId& id) {
  const std::lock_guard lock(mutex_);
  watched_.push_back({&flag, epoch, rank, kernel, id});
}

bool SyncState::check_peers() {
  const std::lock_guard lock(mutex_);
  // Read liveness before the flags, or a rank that sets its flag and then leaves could be blamed.
  std::vector<bool> gone(transport_.size());
  for (int rank = 0; !watched_.empty() && rank < transport_.size(); ++rank) {
    gone[rank] = is_gone(rank);
  }
  const std::size_t arrived = std::erase_if(
      watched_, [](const WatchedFlag& each) { return has_reached(*each.flag, each.epoch); });
  if (arrived != 0 || watched_.empty()) last_progress_ = Clock::now();
  const Seconds timeout = timeout_;
  const bool late = Clock::now() - last_progress_ > timeout;
  bool gave_up = false;
  for (WatchedFlag& each : watched_) {
    if (gone[each.rank] || (late && !each.release_by)) {
      gave_up = true;
      // Publish the error before releasing the stream, so that whoever sees it go on also sees why.
      if (!error_) publish(explain_missing(each));
      cancel(each.kernel);
      const Seconds limit =
          gone[each.rank] ? wait_for_dead_kernel : std::max(timeout, min_wait_for_kernel);
      each.release_by =
          std::min(each.release_by.value_or(Clock::time_point::max()), deadline_after(limit));
    }
    if (each.release_by && (has_ended(each.kernel) || Clock::now() > *each.release_by)) {
      *each.flag = each.epoch;
    }
  }
  return gave_up;
}

Error SyncState::explain_missing(const WatchedFlag& wait) {
  if (auto failure = find_failure()) return *failure;
  const std::string name = name_of(wait.rank);
  if (transport_.segment().liveness_of(transport_.world_rank(wait.rank)) == Liveness::died) {
    return error(wait.id, ErrorCode::peer_died,
                 name +
                     " died before the GPU had done its part. The survivors can go on with "
                     "shrink().");
  }
  if (is_gone(wait.rank)) {
    return error(wait.id, ErrorCode::peer_left,
                 name +
                     " left before the GPU had done its part. A rank must synchronize its "
                     "stream or destroy its communicator before it exits.");
  }
  return error(wait.id, ErrorCode::timeout,
               fmt::format("{} timed out after {:g} s, waiting for the stream of {}.",
                           name_of(transport_.rank()), timeout_.load().count(), name));
}

std::optional<Error> SyncState::find_failure() {
  for (int rank = 0; rank < transport_.size(); ++rank) {
    const ControlBlock* control_block = transport_.control_block_of(rank);
    if (control_block != nullptr && control_block->failed()) return control_block->failure();
  }
  return std::nullopt;
}

void SyncState::publish(const Error& error) {
  error_ = std::make_exception_ptr(error);
  transport_.fail(error);
}

void SyncState::fail(const Error& error) {
  const std::lock_guard lock(mutex_);
  if (!error_) publish(error);
}

std::exception_ptr SyncState::error() {
  const std::lock_guard lock(mutex_);
  if (error_) return error_;
  if (const auto failure = find_failure()) publish(*failure);
  return error_;
}

Error SyncState::explain(const CallId& id, const Error& symptom) {
  const std::lock_guard lock(mutex_);
  const bool is_collective = id.peer == no_peer;
  const PointToPoint::Pending transfer{id.signature, id.peer};
  const auto pending = is_collective ? std::nullopt : std::optional(transfer);
  if (auto cause = Diagnosis(transport_, pending, id.peer).find_fault()) return *cause;
  if (auto failure = find_failure()) return *failure;
  if (symptom.code() != ErrorCode::timeout) return symptom;
  int waits_for = id.peer;
  for (int rank = transport_.size() - 1; is_collective && rank >= 0; --rank) {
    const ControlBlock* control_block = transport_.control_block_of(rank);
    if (control_block == nullptr || control_block->call_log.started() < id.number) waits_for = rank;
  }
  return Diagnosis(transport_, pending, waits_for).timeout(timeout_);
}

Error SyncState::error(const CallId& id, ErrorCode code, const std::string& cause) const {
  const std::string title = id.peer == no_peer ? collective_title(id.signature, id.number)
                                               : transfer_title(id.signature, id.peer);
  return {code, fmt::format("{} on \"{}\": {}", title, name_, cause)};
}

std::string SyncState::name_of(int rank) const {
  if (world_ranks_[rank] == rank) return fmt::format("rank {}", rank);
  return fmt::format("rank {} (rank {} of the job)", rank, world_ranks_[rank]);
}

void SyncState::retire() {
  const std::lock_guard lock(mutex_);
  transport_.control_block().retired = true;
}

}  // namespace shoal::detail::gpu
