#include "cuda/loan.hpp"

#include <thread>
#include <vector>

namespace shoal::detail::gpu {

void copy_output(Device& device, const Request& request, const std::byte* from) {
  Extent run;
  const auto flush = [&] {
    if (run.bytes == 0) return;
    device.copy(request.stream, from + run.offset, request.out.data + run.offset, run.bytes);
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
  offer_.in = request.in;
  offer_.out = request.out;
  if (site.board.shares_process(executor)) {
    offer_.events = &events_;
    events_.ready = site.pools->record(request.stream);
    return;
  }
  share(offer_.in, request.shape.in_bytes, staged_in_);
  share(offer_.out, request.shape.out_bytes, staged_out_);
  if (staged_in_) {
    site.device.copy(request.stream, request.in.data, staged_in_.get(), request.shape.in_bytes);
  }
  offer_.freed = site.pools->exports().freed();
  const Flag ready = site.flag(site.board.slot(offer_.ticket).ready, offer_.ticket.turn);
  site.device.raise(request.stream, {&ready, 1});
}

void Loan::share(Buffer& buffer, std::size_t bytes, std::shared_ptr<std::byte>& stage) {
  if (bytes == 0 || offer_.needs_host) return;
  if (!buffer.allocation.shareable) {
    stage = site_.pools->stage(request_.stream, bytes, Residence::device);
    buffer = {stage.get(), site_.device.find(stage.get()).value()};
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
    if (staged_out_) copy_output(site_.device, request_, staged_out_.get());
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
std::optional<Side> reach(Site& site, const Lender& lender,
                          std::vector<std::shared_ptr<std::byte>>& opened) {
  const Offer& offer = *lender.offer;
  const bool same_gpu = offer.gpu == site.uuid;
  if (offer.needs_host || (!same_gpu && !site.device.reach(offer.gpu))) return std::nullopt;
  Imports* imports = offer.events == nullptr ? &site.imports(offer.rank, offer.gpu) : nullptr;
  if (imports != nullptr) imports->forget(offer.freed);

  Side side{nullptr, nullptr, lender.extents};
  for (const auto& [buffer, address] : {std::pair(&offer.in, &side.in), {&offer.out, &side.out}}) {
    if (buffer->data == nullptr) continue;
    if (!same_gpu && !buffer->allocation.shareable) return std::nullopt;
    *address =
        imports != nullptr ? opened.emplace_back(imports->open(*buffer)).get() : buffer->data;
    if (*address == nullptr) return std::nullopt;
  }
  return side;
}

void enqueue(Site& site, const Request& request, std::span<const Lender> lenders,
             std::span<const Table> tables) {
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
  for (const Table& table : tables) site.device.launch(request.stream, table);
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

  std::vector<Side> sides;
  sides.reserve(lenders.size() + 1);
  sides.push_back({request.in.data, request.out.data, request.extents});
  for (const Lender& lender : lenders) {
    const std::optional<Side> side = reach(site, lender, opened);
    if (!side) return false;
    sides.push_back(*side);
  }
  const Signature signature = request.label.signature;
  enqueue(site, request, lenders, make_tables(flows, sides, signature.type(), signature.op()));
  claims.outcome = Claim::launched;
  return true;
}

}  // namespace shoal::detail::gpu
