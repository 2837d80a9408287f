#include "cuda/loan.hpp"

#include <thread>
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
  offer_.epsilon = request.fusion ? request.fusion->epsilon : 0;
  if (site.board.shares_process(executor)) {
    offer_.events = &events_;
    events_.ready = site.pools->record(request.stream);
    return;
  }
  for (int each = 0; each < role::count; ++each) share(offer_.buffers[each], stages_[each]);
  copy_inputs(site.device, request, stages_);
  offer_.freed = site.pools->exports().freed();
  const Flag ready = site.flag(site.board.slot(offer_.ticket).ready, offer_.ticket.turn);
  site.device.raise(request.stream, {&ready, 1});
}

void Loan::share(Buffer& buffer, std::shared_ptr<std::byte>& stage) {
  if (buffer.bytes == 0 || offer_.needs_host) return;
  if (!buffer.allocation.shareable) {
    stage = site_.pools->stage(request_.stream, buffer.bytes, Residence::device);
    buffer = {stage.get(), buffer.bytes, site_.device.find(stage.get()).value()};
  }
  const std::optional<IpcHandle> handle = site_.pools->exports().share(buffer.allocation);
  offer_.needs_host = !handle;
  if (handle) buffer.handle = *handle;
}

Claim Loan::take_back() {
  std::atomic<Claim>& claim = site_.board.slot(offer_.ticket).claim;
  Claim state = Claim::offered;
  if (claim.compare_exchange_strong(state, Claim::withdrawn)) return Claim::withdrawn;
  if (state != Claim::claimed) return state;
  // We have failed, and the executor is in the midst of enqueuing, which waits for no rank.
  const Clock::time_point deadline = deadline_after(site_.board.timeout());
  while ((state = claim) == Claim::claimed) {
    if (offer_.events == nullptr && (site_.board.is_gone(executor_) || Clock::now() > deadline)) {
      break;
    }
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  return state;
}

void Loan::settle() {
  const Claim outcome = take_back();
  const Ticket ticket = offer_.ticket;
  Slot& slot = site_.board.slot(ticket);
  const bool by_flags = offer_.events == nullptr;
  if (outcome == Claim::launched && by_flags) {
    const Flag done = site_.flag(slot.done, ticket.turn);
    site_.board.watch(slot.done, ticket.turn, executor_, request_.label);
    site_.device.wait(request_.stream, {&done, 1});
    copy_outputs(site_.device, request_, stages_);
  } else if (outcome == Claim::launched || outcome == Claim::declined) {
    if (outcome == Claim::launched) site_.device.wait(request_.stream, events_.done.get());
    // No stream will raise these.
    if (!by_flags) slot.ready = ticket.turn;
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

  void take_all() {
    for (; held_ < lenders_.size(); ++held_) {
      Claim expected = Claim::offered;
      std::atomic<Claim>& claim = board_.slot(lenders_[held_].offer->ticket).claim;
      if (!claim.compare_exchange_strong(expected, Claim::claimed)) throw Withdrawn();
    }
  }

  Claim outcome = Claim::declined;

 private:
  Board& board_;
  std::span<const Lender> lenders_;
  std::size_t held_ = 0;
};

// The lender's buffers at this process's addresses.
std::optional<FusedTable::Rank> reach(Site& site, const Offer& offer,
                                      std::vector<std::shared_ptr<std::byte>>& opened) {
  const bool same_gpu = offer.gpu == site.uuid;
  if (offer.needs_host || (!same_gpu && !site.device.reach(offer.gpu))) return std::nullopt;
  Imports* imports = offer.events == nullptr ? &site.imports(offer.rank, offer.gpu) : nullptr;
  if (imports != nullptr) imports->forget(offer.freed);

  FusedTable::Rank rank{{}, offer.epsilon};
  for (int each = 0; each < role::count; ++each) {
    const Buffer& buffer = offer.buffers[each];
    if (buffer.data == nullptr) continue;
    if (!same_gpu && !buffer.allocation.shareable) return std::nullopt;
    rank.buffers[each] =
        imports != nullptr ? opened.emplace_back(imports->open(buffer)).get() : buffer.data;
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
  if (request.fusion->kind == Fusion::Kind::add_rms_norm)
    row_bytes = request.buffers[role::per_column].bytes;
  return {make_fused_table(ranks, request.label.signature.type(), bytes, row_bytes)};
}

template <class AnyTable>
void enqueue(Site& site, const Request& request, std::span<const Lender> lenders,
             const std::vector<AnyTable>& tables) {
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
    site.board.watch(slot.ready, offer->ticket.turn, offer->rank, request.label);
  }
  if (!ready.empty()) site.device.wait(request.stream, ready);
  for (const AnyTable& table : tables) site.device.launch(request.stream, table);
  if (!done.empty()) site.device.raise(request.stream, done);
  if (done.size() == lenders.size()) return;
  const SharedEvent event = site.pools->record(request.stream);
  for (const auto& [offer, extents] : lenders) {
    if (offer->events != nullptr) offer->events->done = event;
  }
}

}  // namespace

bool execute(Site& site, const Request& request, std::span<const Flow> flows,
             std::span<const Lender> lenders) {
  std::vector<std::shared_ptr<std::byte>> opened;
  Claims claims(site.board, lenders);
  claims.take_all();
  if (site.host_staging) return false;

  std::vector<FusedTable::Rank> ranks;
  ranks.reserve(lenders.size() + 1);
  ranks.push_back({{}, request.fusion ? request.fusion->epsilon : 0});
  for (int each = 0; each < role::count; ++each)
    ranks[0].buffers[each] = request.buffers[each].data;
  for (const auto& [offer, extents] : lenders) {
    // The kernel takes one length of row for all ranks.
    if (offer->buffers[role::per_column].bytes != request.buffers[role::per_column].bytes)
      return false;
    const auto rank = reach(site, *offer, opened);
    if (!rank) return false;
    ranks.push_back(*rank);
  }
  if (request.fusion) {
    enqueue(site, request, lenders, fused_tables(request, ranks));
  } else {
    enqueue(site, request, lenders, plain_tables(request, flows, lenders, ranks));
  }
  claims.outcome = Claim::launched;
  return true;
}

}  // namespace shoal::detail::gpu
