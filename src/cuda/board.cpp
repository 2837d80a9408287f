#include "cuda/board.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <new>

#include "base/fail.hpp"
#include "base/hash.hpp"
#include "engine/diagnose/report.hpp"

namespace shoal::detail::gpu {
namespace {

// Turns wrap, and the device compares them in the same way.
bool has_reached(const std::atomic<std::uint32_t>& flag, std::uint32_t turn) {
  return static_cast<std::int32_t>(flag - turn) >= 0;
}

// How long a kernel that had started when it was cancelled may take: at least this, and else the
// timeout. The driver ends that of a process that has gone.
constexpr Seconds least_wait_for_kernel(10);
constexpr Seconds wait_for_dead_kernel(0.25);

}  // namespace

std::size_t Board::sheet_bytes() {
  static const std::size_t bytes = std::max<std::size_t>(sysconf(_SC_PAGESIZE), 16 << 10);
  return bytes;
}

Board::Board(CommImpl& carrier, bool is_private)
    : progress_thread_(carrier.progress_thread),
      name_(carrier.name),
      world_ranks_(carrier.world_ranks),
      timeout_(carrier.settings.timeout),
      transport_(carrier.context.allocator, nullptr, 0,
                 carrier.children.next(Hash().add("board").value()),
                 is_private ? std::span(world_ranks_).subspan(carrier.rank, 1) : world_ranks_,
                 is_private ? 0 : carrier.rank, carrier.name) {
  processes_.reserve(carrier.size());
  for (const int rank : carrier.world_ranks) {
    processes_.push_back(transport_.segment().record(rank).process);
  }
}

bool Board::is_gone(int rank) {
  const std::lock_guard lock(mutex_);
  return is_gone_locked(rank);
}

bool Board::is_gone_locked(int rank) {
  const ControlBlock* control_block = transport_.control_block_of(rank);
  return !is_alive(rank) || (control_block != nullptr && control_block->retired);
}

std::uint64_t Board::start(Signature signature) {
  const std::lock_guard lock(mutex_);
  CallLog& call_log = transport_.control_block().call_log;
  const std::uint64_t number = call_log.started() + 1;
  call_log.start(number, signature);
  return number;
}

void Board::finish(std::uint64_t number) {
  const std::lock_guard lock(mutex_);
  transport_.control_block().call_log.finish(number);
}

Ticket Board::take_slot() {
  const std::lock_guard lock(mutex_);
  const auto idle = std::find_if(idle_.begin(), idle_.end(), [&](Ticket each) {
    return slot(each).done == each.turn && slot(each).ready == each.turn;
  });
  Ticket ticket{};
  if (idle != idle_.end()) {
    ticket = *idle;
    idle_.erase(idle);
  } else {
    const Address sheet = transport_.allocate(sheet_bytes());
    for (std::size_t at = 0; at < sheet_bytes(); at += sizeof(Slot)) {
      new (transport_.segment().at(sheet + at)) Slot;
      if (at != 0) idle_.push_front({sheet + at, 0});
    }
    ticket = {sheet, 0};
  }
  slot(ticket).cancelled = ticket.turn;
  slot(ticket).claim = Claim::offered;
  return {ticket.slot, ticket.turn + 1};
}

void Board::give_back(Ticket ticket) {
  const std::lock_guard lock(mutex_);
  idle_.push_back(ticket);
}

Address Board::take_word() {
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

void Board::give_back_word(Address address) {
  const std::lock_guard lock(mutex_);
  idle_words_.push_back(address);
}

bool Board::cancel(Ticket kernel) const {
  // The slot may have gone on to a later kernel.
  std::uint32_t before = kernel.turn - 1;
  slot(kernel).cancelled.compare_exchange_strong(before, kernel.turn);
  return !has_reached(slot(kernel).ready, kernel.turn);
}

bool Board::has_ended(Ticket kernel) const {
  const Slot& state = slot(kernel);
  return (state.cancelled == kernel.turn && !has_reached(state.ready, kernel.turn)) ||
         has_reached(state.done, kernel.turn);
}

void Board::watch(std::atomic<std::uint32_t>& flag, std::uint32_t turn, int rank, Ticket kernel,
                  const Label& label) {
  const std::lock_guard lock(mutex_);
  watched_.push_back({&flag, turn, rank, kernel, label});
}

bool Board::inspect() {
  const std::lock_guard lock(mutex_);
  // Before the flags: a rank that goes after this has not missed any yet.
  std::vector<bool> gone(transport_.size());
  for (int rank = 0; !watched_.empty() && rank < transport_.size(); ++rank) {
    gone[rank] = is_gone_locked(rank);
  }
  const std::size_t raised = std::erase_if(
      watched_, [](const Watched& each) { return has_reached(*each.flag, each.turn); });
  if (raised != 0 || watched_.empty()) last_progress_ = Clock::now();
  const bool late = Clock::now() - last_progress_ > timeout();
  bool gave_up = false;
  for (Watched& each : watched_) {
    if (gone[each.rank] || (late && !each.release_by)) {
      gave_up = true;
      // First, so that whoever sees a stream go on can also see why.
      if (!error_) publish(explain_missing(each));
      cancel(each.kernel);
      const Seconds limit =
          gone[each.rank] ? wait_for_dead_kernel : std::max(timeout(), least_wait_for_kernel);
      each.release_by =
          std::min(each.release_by.value_or(Clock::time_point::max()), deadline_after(limit));
    }
    if (each.release_by && (has_ended(each.kernel) || Clock::now() > *each.release_by)) {
      *each.flag = each.turn;
    }
  }
  return gave_up;
}

Error Board::explain_missing(const Watched& wait) {
  if (auto failure = find_failure()) return *failure;
  const std::string name = name_of(wait.rank);
  if (transport_.segment().liveness_of(transport_.world_rank(wait.rank)) == Liveness::died) {
    return error(wait.label, ErrorCode::peer_died,
                 name +
                     " died before the GPU had done its part. The survivors can go on with "
                     "shrink().");
  }
  if (is_gone_locked(wait.rank)) {
    return error(wait.label, ErrorCode::peer_left,
                 name +
                     " left before the GPU had done its part. A rank must synchronize its "
                     "stream or destroy its communicator before it exits.");
  }
  return error(wait.label, ErrorCode::timeout,
               fmt::format("{} timed out after {:g} s, waiting for the stream of {}.",
                           name_of(transport_.rank()), timeout().count(), name));
}

std::optional<Error> Board::find_failure() {
  for (int rank = 0; rank < transport_.size(); ++rank) {
    const ControlBlock* control_block = transport_.control_block_of(rank);
    if (control_block != nullptr && control_block->failed()) return control_block->failure();
  }
  return std::nullopt;
}

void Board::publish(const Error& error) {
  error_ = std::make_exception_ptr(error);
  transport_.fail(error);
}

std::exception_ptr Board::fail(const Error& error) {
  const std::lock_guard lock(mutex_);
  if (!error_) publish(error);
  return error_;
}

std::exception_ptr Board::error() {
  const std::lock_guard lock(mutex_);
  if (error_) return error_;
  if (const auto failure = find_failure()) publish(*failure);
  return error_;
}

Error Board::explain(const Label& label, const Error& symptom) {
  const std::lock_guard lock(mutex_);

  const bool is_collective = label.peer == no_peer;
  const PointToPoint::Pending transfer{label.signature, label.peer};
  const auto pending = is_collective ? std::nullopt : std::optional(transfer);
  if (auto fault = Diagnosis(transport_, pending, label.peer).find_fault()) return *fault;
  if (auto failure = find_failure()) return *failure;
  if (symptom.code() != ErrorCode::timeout) return symptom;
  int waits_for = label.peer;
  for (int rank = transport_.size() - 1; is_collective && rank >= 0; --rank) {
    const ControlBlock* control_block = transport_.control_block_of(rank);
    if (control_block == nullptr || control_block->call_log.started() < label.number)
      waits_for = rank;
  }
  return Diagnosis(transport_, pending, waits_for).timeout(timeout());
}

Error Board::error(const Label& label, ErrorCode code, const std::string& cause) const {
  const std::string title = label.peer == no_peer ? collective_title(label.signature, label.number)
                                                  : transfer_title(label.signature, label.peer);
  return {code, fmt::format("{} on \"{}\": {}", title, name_, cause)};
}

std::string Board::name_of(int rank) const {
  if (world_ranks_[rank] == rank) return fmt::format("rank {}", rank);
  return fmt::format("rank {} (rank {} of the job)", rank, world_ranks_[rank]);
}

void Board::give_up() {
  const std::lock_guard lock(mutex_);
  transport_.control_block().retired = true;
}

}  // namespace shoal::detail::gpu
