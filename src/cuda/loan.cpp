#include "cuda/loan.hpp"

#include <algorithm>
#include <vector>

namespace shoal::detail::gpu {

void copy_inputs(Device& device, const Request& request, const Stages& to) {
  for (int each = 0; !role::is_written(each); ++each) {
    const Buffer& buffer = request.buffers[each];
    if (to[each]) device.copy(request.stream, buffer.data, to[each].get(), buffer.bytes);
  }
}

void copy_outputs(Device& device, const Request& request, const Stages& from) {
  if (const std::byte* stage = from[role::intermediate].get()) {
    const Buffer& buffer = request.buffers[role::intermediate];
    device.copy(request.stream, stage, buffer.data, buffer.bytes);
  }
  if (!from[role::out]) return;
  Extent run;
  const auto flush = [&] {
    if (run.bytes == 0) return;
    device.copy(request.stream, from[role::out].get() + run.offset,
                request.buffers[role::out].data + run.offset, run.bytes);
  };
  for (const Extent& next : std::span(request.extents).last(request.extents.size() / 2)) {
    if (next.offset == run.offset + run.bytes) {
      run.bytes += next.bytes;
    } else {
      flush();
      run = next;
    }
  }
  flush();
}

Loan::Loan(Site& site, const Request& request, int executor)
    : site_(site), request_(request), executor_(executor) {
  offer_.signature = request.label.signature;
  offer_.rank = site.rank;
  offer_.answer_tag = site.next_tag();
  offer_.needs_host = site.host_staging;
  offer_.gpu = site.uuid;
  offer_.ticket = site.board.take_slot();
  offer_.buffers = request.buffers;
  offer_.epsilon = request.epsilon();
  if (site.board.shares_process(executor)) {
    offer_.events = &events_;
    events_.ready = site.pools->record(request.stream);
    return;
  }
  offer_.needs_host = site.host_staging || !site.pin(offer_.ticket) || !export_buffers();
  if (offer_.needs_host) return;
  copy_inputs(site.device, request, stages_);
  const Flag ready = site.flag(site.board.slot(offer_.ticket).ready, offer_.ticket.turn);
  site.device.signal(request.stream, {}, {&ready, 1});
  raises_ready_ = true;
}

bool Loan::export_buffers() {
  IpcMemory& ipc = site_.pools->ipc();
  for (int each = 0; each < role::count; ++each) {
    Buffer& buffer = offer_.buffers[each];
    if (buffer.bytes == 0) continue;
    if (!ipc.owns(buffer.allocation) && !stage(each)) return false;
    if (!ipc.export_to(site_.shared_board, executor_, buffer)) return false;
  }
  return true;
}

bool Loan::stage(int role) {
  Buffer& buffer = offer_.buffers[role];
  const Buffer& in = request_.buffers[role::in];
  if (role == role::out && buffer.data == in.data && buffer.bytes == in.bytes) {
    stages_[role] = stages_[role::in];
    buffer = offer_.buffers[role::in];
    return true;
  }
  try {
    stages_[role] = site_.pools->stage(request_.stream, buffer.bytes, Residence::device);
  } catch (const Error&) {
    if (site_.device.is_broken()) throw;
    site_.pools->warn_of_host_path("the GPU has no room to stage a buffer for another process");
    return false;
  }
  buffer = {stages_[role].get(), buffer.bytes, site_.device.find(stages_[role].get()).value()};
  return true;
}

// Returns `claimed` if the executor may yet launch a kernel, which is then cancelled.
Claim Loan::take_back() {
  Slot& slot = site_.board.slot(offer_.ticket);
  Claim state = Claim::offered;
  if (slot.claim.compare_exchange_strong(state, Claim::withdrawn)) return Claim::withdrawn;
  if (state != Claim::claimed) return state;
  // We have given up, and the executor is in the midst of enqueuing, which waits for no rank. But
  // another process may have been stopped or killed there.
  const Seconds limit = offer_.events != nullptr ? Seconds::max() : Seconds(0.25);
  if (poll_for(limit, [&] { return (state = slot.claim) != Claim::claimed; })) return state;
  site_.fail(site_.board.error(request_.label, ErrorCode::aborted,
                               site_.board.name_of(site_.rank) + " took back its buffers."));
  return !raises_ready_ || site_.board.cancel(slot.kernel) ? Claim::claimed : Claim::launched;
}

void Loan::settle() {
  const Claim outcome = take_back();
  const Ticket ticket = offer_.ticket;
  Slot& slot = site_.board.slot(ticket);
  if (outcome == Claim::launched && raises_ready_) {
    const Flag done = site_.flag(slot.done, ticket.turn);
    site_.board.watch(slot.done, ticket.turn, executor_, slot.kernel, request_.label);
    site_.device.signal(request_.stream, {&done, 1}, {});
    copy_outputs(site_.device, request_, stages_);
  } else if (outcome == Claim::launched || outcome == Claim::declined) {
    if (outcome == Claim::launched) site_.device.wait(request_.stream, events_.done.get());
    // No stream will raise these.
    if (!raises_ready_) slot.ready = ticket.turn;
    slot.done = ticket.turn;
  }
  site_.board.give_back(ticket);
}

namespace {

// While it lives, no lender lets go of its buffers.
class Claims {
 public:
  Claims(Board& board, std::span<const Lender> lenders) : board_(board), lenders_(lenders) {}
  Claims(const Claims&) = delete;
  Claims& operator=(const Claims&) = delete;
  ~Claims() {
    for (const Lender& lender : lenders_.first(held_)) {
      board_.slot(lender.offer->ticket).claim = outcome;
    }
  }

  void take_all(Ticket kernel) {
    for (; held_ < lenders_.size(); ++held_) {
      Claim expected = Claim::offered;
      Slot& slot = board_.slot(lenders_[held_].offer->ticket);
      slot.kernel = kernel;
      if (!slot.claim.compare_exchange_strong(expected, Claim::claimed)) throw Withdrawn();
    }
  }

  Claim outcome = Claim::declined;

 private:
  Board& board_;
  std::span<const Lender> lenders_;
  std::size_t held_ = 0;
};

// The slot of a kernel that has lenders in other processes, or else nothing.
class KernelSlot {
 public:
  KernelSlot(Board& board, std::span<const Lender> lenders) : board_(board) {
    const auto is_process = [](const Lender& each) { return each.offer->events == nullptr; };
    if (std::any_of(lenders.begin(), lenders.end(), is_process)) ticket = board.take_slot();
  }
  KernelSlot(const KernelSlot&) = delete;
  KernelSlot& operator=(const KernelSlot&) = delete;
  ~KernelSlot() {
    if (!ticket) return;
    if (!is_in_stream) board_.slot(*ticket).ready = board_.slot(*ticket).done = ticket->turn;
    board_.give_back(*ticket);
  }

  std::optional<Ticket> ticket;
  bool is_in_stream = false;

 private:
  Board& board_;
};

// The lender's buffers at this process's addresses.
std::optional<FusedTable::Rank> reach(Site& site, const Offer& offer, Ticket kernel) {
  const bool same_gpu = offer.gpu == site.uuid;
  const bool same_process = offer.events != nullptr;
  if (offer.needs_host) return std::nullopt;
  if (!same_gpu && !site.device.reach(offer.gpu)) {
    site.pools->warn_of_host_path(
        "another rank's GPU is hidden from this process, or this one has no peer access to it");
    return std::nullopt;
  }
  if (!same_process && !(site.pin(offer.ticket) && site.pin(kernel))) return std::nullopt;

  FusedTable::Rank rank{{}, offer.epsilon};
  for (int each = 0; each < role::count; ++each) {
    const Buffer& buffer = offer.buffers[each];
    if (buffer.data == nullptr) continue;
    if (!same_gpu && !buffer.allocation.shareable) {
      site.pools->warn_of_host_path(
          "peer access does not reach the pool, virtual or managed memory of another GPU");
      return std::nullopt;
    }
    rank.buffers[each] =
        same_process ? buffer.data
                     : site.pools->ipc().import_from(site.shared_board, offer.rank, buffer, kernel);
    if (rank.buffers[each] == nullptr) return std::nullopt;
  }
  return rank;
}

std::vector<Table> plain_tables(const Request& request, std::span<const Flow> flows,
                                std::span<const Lender> lenders,
                                std::span<const FusedTable::Rank> ranks) {
  std::vector<Side> sides;
  sides.reserve(ranks.size());
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    sides.push_back({ranks[i].buffers[role::in], ranks[i].buffers[role::out],
                     i == 0 ? request.extents : lenders[i - 1].extents});
  }
  return make_tables(flows, sides, request.label.signature.type(), request.label.signature.op());
}

std::vector<FusedTable> fused_tables(const Request& request,
                                     std::span<const FusedTable::Rank> ranks) {
  const std::size_t bytes = request.buffers[role::in].bytes;
  if (bytes == 0) return {};
  std::optional<std::size_t> row_bytes;
  if (request.norm() != nullptr) row_bytes = request.buffers[role::per_column].bytes;
  return {make_fused_table(ranks, request.label.signature.type(), bytes, row_bytes)};
}

// Every thread of a kernel reads the word, which would take far too long in host memory. So a small
// kernel copies it to the device first.
Cancellation fetch_cancellation(Site& site, Stream stream, Ticket kernel) {
  std::atomic<std::uint32_t>& word = site.board.slot(kernel).cancelled;
  std::byte* copy = site.device_copy(word);
  const Job job{sizeof word, Job::Kind::copy, 0, 1, 1, false};
  site.device.launch(stream, Table{{}, {}, 1, 2, {job}, {site.flag(word, 0).address, copy}});
  return {reinterpret_cast<const std::uint32_t*>(copy), kernel.turn};
}

template <class AnyTable>
void enqueue(Site& site, const Request& request, std::span<const Lender> lenders,
             std::optional<Ticket> kernel, std::vector<AnyTable> tables) {
  std::vector<Flag> ready;
  std::vector<Flag> done;
  for (const auto& [offer, extents] : lenders) {
    if (offer->events != nullptr) {
      site.device.wait(request.stream, offer->events->ready.get());
      continue;
    }
    Slot& slot = site.board.slot(offer->ticket);
    ready.push_back(site.flag(slot.ready, offer->ticket.turn));
    done.push_back(site.flag(slot.done, offer->ticket.turn));
    site.board.watch(slot.ready, offer->ticket.turn, offer->rank, kernel.value_or(Ticket{}),
                     request.label);
  }
  Cancellation cancellation;
  if (kernel) {
    Slot& slot = site.board.slot(*kernel);
    const Flag started = site.flag(slot.ready, kernel->turn);
    done.push_back(site.flag(slot.done, kernel->turn));
    site.device.signal(request.stream, ready, {&started, 1});
    if (!tables.empty()) cancellation = fetch_cancellation(site, request.stream, *kernel);
  }
  for (AnyTable& table : tables) {
    table.cancellation = cancellation;
    site.device.launch(request.stream, table);
  }
  if (kernel) site.device.signal(request.stream, {}, done);
  if (ready.size() == lenders.size()) return;
  const SharedEvent event = site.pools->record(request.stream);
  for (const auto& [offer, extents] : lenders) {
    if (offer->events != nullptr) offer->events->done = event;
  }
}

// If only a part can be enqueued, the lenders will not follow it. So it must end first.
template <class AnyTable>
void enqueue_or_drain(Site& site, const Request& request, std::span<const Lender> lenders,
                      KernelSlot& kernel, std::vector<AnyTable> tables) {
  try {
    enqueue(site, request, lenders, kernel.ticket, std::move(tables));
    kernel.is_in_stream = true;
  } catch (const std::exception&) {
    if (kernel.ticket) site.board.cancel(*kernel.ticket);
    site.device.synchronize(request.stream);
    throw;
  }
}

}  // namespace

bool execute(Site& site, const Request& request, std::span<const Flow> flows,
             std::span<const Lender> lenders) {
  KernelSlot kernel(site.board, lenders);
  const Ticket ticket = kernel.ticket.value_or(Ticket{});
  Claims claims(site.board, lenders);
  claims.take_all(ticket);
  if (site.host_staging) return false;

  std::vector<FusedTable::Rank> ranks;
  ranks.reserve(lenders.size() + 1);
  ranks.push_back({{}, request.epsilon()});
  for (int each = 0; each < role::count; ++each)
    ranks[0].buffers[each] = request.buffers[each].data;
  for (const auto& [offer, extents] : lenders) {
    // The kernel takes one length of row for all ranks.
    if (offer->buffers[role::per_column].bytes != request.buffers[role::per_column].bytes)
      return false;
    const auto rank = reach(site, *offer, ticket);
    if (!rank) return false;
    ranks.push_back(*rank);
  }
  if (request.fusion) {
    enqueue_or_drain(site, request, lenders, kernel, fused_tables(request, ranks));
  } else {
    enqueue_or_drain(site, request, lenders, kernel, plain_tables(request, flows, lenders, ranks));
  }
  claims.outcome = Claim::launched;
  return true;
}

}  // namespace shoal::detail::gpu
