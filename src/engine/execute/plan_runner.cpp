#include "engine/execute/plan_runner.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/float_mode.hpp"
#include "base/processor.hpp"

namespace shoal::detail {

PlanRunner::PlanRunner(GroupTransport& transport, const Kernels& kernels, int number,
                       std::size_t largest_chunk)
    : channels_(transport, number, largest_chunk, transport.size() * largest_chunk),
      kernels_(kernels),
      size_(transport.size()),
      leads_(number == 0),
      slices_(transport.rank(), size_),
      sources_(std::max(size_, 2)),
      prefilled_(size_) {}

void PlanRunner::lay_out_scratch() {
  scratch_stride_ = whole_lines(std::min(slices_.longest_slice(), chunk_) * plan_->width);
  const std::size_t needed =
      std::bit_ceil(scratch_stride_ * plan_->slices * (has_window_ ? 2 : 1)) + line_bytes;
  if (scratch_.size() < needed) scratch_ = std::vector<std::byte>(needed);
  scratch_start_ =
      reinterpret_cast<std::byte*>(whole_lines(reinterpret_cast<std::uintptr_t>(scratch_.data())));
}

void PlanRunner::share_with(WorkerPool& worker_pool) {
  worker_pool_ = &worker_pool;
  pace_ = chunk_ *= plan_->spread;
  if (plan_->uses_scratch) lay_out_scratch();
}

void PlanRunner::attach(FusedOp& fused_op, const FusedOp::Bindings& bindings) {
  fused_op_ = &fused_op;
  delivers_ = bindings.takes_output;
  fused_op_works_ = bindings.works;
  has_window_ = bindings.out == nullptr;
  if (has_window_) lay_out_scratch();
}

// Asks about every slice, so that the hook learns all that this pass needs.
bool PlanRunner::has_input() {
  bool all = true;
  for (int slice = 0; slice < plan_->slices; ++slice) {
    const std::size_t length =
        rest_of(std::min(slices_.bytes_of(BufferKind::input, slice), limit_), position_, chunk_);
    if (length == 0) continue;
    all &= fused_op_->has_input(slices_.offset_of(BufferKind::input, slice) + position_, length);
  }
  return all;
}

// With each slice of the move whose chunk in this pass is not empty, and that chunk's length: as a
// send carries it, and for a write as elements.
template <bool plain, class Visit>
[[gnu::always_inline]] inline void PlanRunner::for_each_chunk(const Move& move, Visit visit) const {
  for (int i = 0; i < (plain ? 1 : move.slices.count); ++i) {
    const int slice = plain ? move.slices.first : move.slices.at(i, plan_->slices);
    const std::size_t length =
        rest_of(std::min(slices_.bytes_of<plain>(move.buffer, slice), limit_), position_, chunk_);
    if (length != 0) visit(slice, !plain && move.sends_partial ? length * plan_->width : length);
  }
}

template <bool plain>
[[gnu::always_inline]] inline std::byte* PlanRunner::chunk(BufferKind buffer, int slice) const {
  if (buffer == BufferKind::scratch) return scratch_start_ + slice * scratch_stride_;
  if (!plain && has_window_ && buffer == BufferKind::output) {
    return scratch_start_ + (plan_->slices + slice) * scratch_stride_;
  }
  return slices_.start_of<plain>(buffer, slice) + position_;
}

template <bool plain>
[[gnu::always_inline]] inline void PlanRunner::copy(const std::byte* from, std::byte* to,
                                                    std::size_t bytes, Stores stores,
                                                    RecvSend recv_send) {
  if (recv_send.to != nullptr)
    return kernels_.recv_copy_send({&from, 1, to, bytes, 1, stores, recv_send});
  if (!plain && worker_pool_ != nullptr)
    return worker_pool_->run(nullptr, {&from, 1, to, bytes, 1, stores});
  if (stores == Stores::streamed) return kernels_.copy(from, to, bytes, stores);
  std::memcpy(to, from, bytes);
}

// In the uneven forms, the two ends of each message compare their counts for its slice.
template <bool plain>
[[gnu::always_inline]] inline Signature PlanRunner::signature_of(const Move& move) const {
  if (plain || !slices_.is_uneven()) return signature_;
  const std::size_t bytes = slices_.bytes_of(move.buffer, move.slices.first);
  const Signature part = signature_.with_count(bytes / size_of(slices_.type()));
  return bytes == 0 ? part : part.with_type(slices_.type());
}

// A result that is relayed in a copy can be streamed to the output. And between cache domains, a
// peer that has read the output makes the next call's stores to it several times slower.
template <bool plain>
[[gnu::always_inline]] inline bool PlanRunner::may_send_zero_copy(const Move& move) const {
  if (move.relays && worker_pool_ == nullptr && ((streams_ && !in_place_) || has_cache_domains())) {
    return false;
  }
  return move.zero_copy[in_place_ ? 1 : 0] &&
         (plain || !has_window_ || move.buffer != BufferKind::output);
}

// Like `write`, it returns `no_peer`, or the peer for whom it has given up waiting.
template <bool plain>
[[gnu::always_inline]] inline int PlanRunner::send(const Move& move, std::size_t bytes,
                                                   Backoff& backoff) {
  const bool single = bytes != 0 && (plain || move.slices.count == 1);
  const std::byte* source = single ? chunk<plain>(move.buffer, move.slices.first) : nullptr;
  const Message message{signature_of<plain>(move), bytes,
                        may_send_zero_copy<plain>(move) ? source : nullptr, move.is_sendrecv};
  const auto fill = [&](std::byte* to) {
    if (std::exchange(prefilled_[move.peers.front()], nullptr) == to) return;
    if (single) return copy<plain>(source, to, bytes, Stores::cached);
    if (plain) return;
    for_each_chunk<plain>(move, [&](int slice, std::size_t length) {
      copy<plain>(chunk<plain>(move.buffer, slice), to, length, Stores::cached);
      to += length;
    });
  };
  for (;;) {
    const int obstacle = channels_.send(move.peers, message, fill);
    if (obstacle == no_peer || !backoff.wait()) return obstacle;
  }
}

template <bool plain>
[[gnu::noinline]] int PlanRunner::send_remote(const Move& move, Backoff& backoff) {
  pieces_.resize(1);
  for_each_chunk<plain>(move, [&](int slice, std::size_t length) {
    pieces_.push_back({chunk<plain>(move.buffer, slice), length});
  });
  for (;;) {
    const int obstacle =
        channels_.send_remote(move.peers.front(), path_, signature_of<plain>(move), pieces_);
    if (obstacle == no_peer || !backoff.wait()) return obstacle;
  }
}

// Reading the floating-point mode takes a twentieth of a small call. Here that is hidden in the
// wait for the peers, which it would follow if it were left to the kernel.
template <bool plain>
[[gnu::always_inline]] inline ReduceKernel PlanRunner::reduce_kernel() const {
  const bool is_default = plain && FloatMode::current().is_default();
  const auto& table = is_default ? kernels_.reduce_in_default_mode : kernels_.reduce;
  return table[static_cast<int>(signature_.type())][static_cast<int>(signature_.op())];
}

inline std::size_t PlanRunner::source_bytes(const Move& move, int position,
                                            std::size_t element_bytes) const {
  const bool partial = !move.partial_sources.empty() && move.partial_sources[position] != 0;
  return partial ? element_bytes * plan_->width : element_bytes;
}

template <bool plain>
[[gnu::always_inline]] inline int PlanRunner::write(const Move& move, std::size_t bytes,
                                                    Backoff& backoff) {
  const auto sent = [&](int position) {
    return plain ? bytes : source_bytes(move, position, bytes);
  };
  const ReduceKernel kernel = move.reduces ? reduce_kernel<plain>() : nullptr;
  bool borrows = false;
  const int* position = move.peer_positions.data();
  for (const int peer : move.peers) {
    const Cell* cell = nullptr;
    while ((cell = channels_.peek(peer, sent(*position))) == nullptr) {
      if (!backoff.wait()) return peer;
    }
    const Signature expected = signature_of<plain>(move);
    if (cell->signature != expected) throw SignatureMismatch{peer, cell->signature, expected};
    sources_[*position++] = channels_.payload(peer, *cell);
    borrows |= is_zero_copy(cell->protocol);
  }
  const RecvSend recv_send =
      move.answer >= 0 && bytes > Cell::inline_bytes ? plan_recv_send(move, bytes) : RecvSend{};
  if (borrows) [[unlikely]] {
    const ChannelSet::DirectReadGuard borrowing(channels_, move.peers);
    combine<plain>(move, kernel, recv_send);
    borrowing.confirm();
  } else if (bytes != 0) {
    combine<plain>(move, kernel, recv_send);
  }
  position = move.peer_positions.data();
  for (const int peer : move.peers) channels_.take(peer, sent(*position++));
  return no_peer;
}

// We fill the block for our next message to a peer in the loop that reads the peer's. That saves a
// pass over a result, or overlaps the wait for the peer's cache with the wait for our input.
RecvSend PlanRunner::plan_recv_send(const Move& move, std::size_t bytes) {
  const Move& answer = plan_->moves[move.answer];
  const std::size_t ahead = answer.relays ? 0 : pace_;
  const std::size_t end = std::min(slices_.bytes_of(answer.buffer, answer.slices.first), limit_);
  if (rest_of(end, position_ + ahead, chunk_) != bytes || worker_pool_ != nullptr ||
      fused_op_works_)
    return {};
  const std::byte* const from = chunk<false>(answer.buffer, answer.slices.first) + ahead;
  const int peer = move.peers.front();
  prefilled_[peer] = channels_.block_for(
      peer, {signature_, bytes, may_send_zero_copy<false>(answer) ? from : nullptr, true});
  return {from, prefilled_[peer]};
}

// A copy that no later step reads goes to the hook straight from its source.
void PlanRunner::deliver(const Move& move, int slice, const std::byte* from, std::size_t length,
                         RecvSend recv_send) {
  std::byte* const to = chunk<false>(BufferKind::output, slice);
  const bool is_last = plan_->last_writes[slice] == &move - plan_->moves.data();
  if (from != to && !(is_last && move.final)) {
    copy<true>(from, to, length, Stores::cached, std::exchange(recv_send, {}));
    from = to;
  }
  if (!is_last) return;
  fused_op_->deliver({slices_.offset_of(BufferKind::output, slice) + position_, from, length,
                      from == to || has_window_ ? nullptr : to, recv_send});
}

void PlanRunner::combine_partials(const Move& move) {
  const PartialKernel kernel =
      kernels_
          .reduce_partials[static_cast<int>(signature_.type())][static_cast<int>(signature_.op())];
  for_each_chunk<false>(move, [&](int slice, std::size_t length) {
    std::byte* const to = chunk<false>(move.buffer, slice);
    for (const Plan::Operand& local : move.locals) {
      sources_[local.position] = chunk<false>(local.buffer, slice);
    }
    kernel({sources_.data(), move.partial_sources.data(), move.source_count, to, length, size_,
            move.completes});
    if (delivers_ && move.buffer == BufferKind::output) deliver(move, slice, to, length, {});
    for (const int position : move.peer_positions) {
      sources_[position] += source_bytes(move, position, length);
    }
  });
}

template <bool plain>
[[gnu::always_inline]] inline void PlanRunner::combine(const Move& move, ReduceKernel kernel,
                                                       RecvSend recv_send) {
  if (!plain && !move.partial_sources.empty()) return combine_partials(move);
  const bool delivers = !plain && delivers_ && move.buffer == BufferKind::output;
  // In place, the lines have just been read, and a streamed store would only throw them out.
  const bool is_final = move.final || (recv_send.to != nullptr && plan_->moves[move.answer].relays);
  const bool streams = streams_ && is_final && !delivers && !(in_place_ && !move.locals.empty());
  const Stores stores = streams ? Stores::streamed : Stores::cached;
  for_each_chunk<plain>(
      move, [&](int slice, std::size_t length) __attribute__((always_inline)) {
        std::byte* to = chunk<plain>(move.buffer, slice);
        const std::byte** sources = sources_.data();
        for (const Plan::Operand& local : move.locals)
          sources[local.position] = chunk<plain>(local.buffer, slice);
        if (move.reduces) {
          const Reduction job{sources, move.source_count, to, length, size_, stores, recv_send};
          !plain&& worker_pool_ != nullptr ? worker_pool_->run(kernel, job) : kernel(job);
          if (delivers) deliver(move, slice, to, length, {});
        } else if (delivers) {
          deliver(move, slice, sources[0], length, recv_send);
        } else if (sources[0] != to) {
          copy<plain>(sources[0], to, length, stores, recv_send);
        }
        if (plain) return;
        for (const int position : move.peer_positions) sources[position] += length;
      });
}

bool PlanRunner::stop(const Move* move, int peer) {
  steps_taken_ += move - move_;
  move_ = move;
  waits_for_ = peer;
  // Another thread may go on with the call.
  finish_streaming();
  return false;
}

template <bool plain>
bool PlanRunner::advance(Backoff& backoff) {
  const Move* const end = plan_->moves.data() + plan_->moves.size();
  for (;;) {
    if (!plain && fused_op_ != nullptr && move_ == plan_->moves.data() && !has_input()) {
      return stop(move_, no_peer);
    }
    for (const Move* move = move_; move != end; ++move) {
      std::size_t bytes = 0;
      for_each_chunk<plain>(*move, [&](int /*slice*/, std::size_t length) { bytes += length; });
      if (bytes == 0 && (position_ != 0 || !leads_)) continue;
      const int obstacle = !move->sends   ? write<plain>(*move, bytes, backoff)
                           : move->remote ? send_remote<plain>(*move, backoff)
                                          : send<plain>(*move, bytes, backoff);
      if (obstacle != no_peer) return stop(move, obstacle);
      backoff.moved();
    }
    if (position_ + pace_ >= limit_) break;
    position_ += pace_;
    ++steps_taken_;
    move_ = plan_->moves.data();
    if (!backoff.allows_another_pass()) return stop(move_, no_peer);
  }
  for (int pending_reader = 0; (pending_reader = channels_.pending_reader()) != no_peer;) {
    if (!backoff.wait()) return stop(end, pending_reader);
  }
  finish_streaming();
  return true;
}

template bool PlanRunner::advance<true>(Backoff& backoff);
template bool PlanRunner::advance<false>(Backoff& backoff);

}  // namespace shoal::detail
