#include "engine/strand.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/processor.hpp"

namespace shoal::detail {

Strand::Strand(Mailbox& mailbox, const Kernels& kernels, int number, std::size_t largest_chunk)
    : lane_(mailbox, number, largest_chunk, mailbox.size() * largest_chunk),
      kernels_(kernels),
      size_(mailbox.size()),
      leads_(number == 0),
      buffers_(mailbox.rank(), size_),
      sources_(std::max(size_, 2)),
      refilled_(size_) {}

void Strand::lay_out_scratch() {
  scratch_stride_ = whole_lines(std::min(buffers_.longest_slice(), chunk_) * plan_->width);
  const std::size_t needed =
      std::bit_ceil(scratch_stride_ * plan_->slices * (has_window_ ? 2 : 1)) + line_bytes;
  if (scratch_.size() < needed) scratch_ = std::vector<std::byte>(needed);
  scratch_start_ =
      reinterpret_cast<std::byte*>(whole_lines(reinterpret_cast<std::uintptr_t>(scratch_.data())));
}

void Strand::share_with(Crew& crew) {
  crew_ = &crew;
  pace_ = chunk_ *= plan_->spread;
  if (plan_->uses_scratch) lay_out_scratch();
}

void Strand::attach(Hook& hook, const Hook::Wiring& wiring) {
  hook_ = &hook;
  delivers_ = wiring.takes_output;
  hook_works_ = wiring.works;
  has_window_ = wiring.out == nullptr;
  if (has_window_) lay_out_scratch();
}

// Asks about every slice, so that the hook learns all that this pass needs.
bool Strand::has_input() {
  bool all = true;
  for (int slice = 0; slice < plan_->slices; ++slice) {
    const std::size_t length =
        rest_of(std::min(buffers_.bytes_of(Place::input, slice), limit_), position_, chunk_);
    if (length == 0) continue;
    all &= hook_->has_input(buffers_.offset_of(Place::input, slice) + position_, length);
  }
  return all;
}

// With each slice of the move whose chunk in this pass is not empty, and that chunk's length: as a
// send carries it, and for a write as elements.
template <bool plain, class Visit>
[[gnu::always_inline]] inline void Strand::for_each_chunk(const Move& move, Visit visit) const {
  for (int i = 0; i < (plain ? 1 : move.slices.count); ++i) {
    const int slice = plain ? move.slices.first : move.slices.at(i, plan_->slices);
    const std::size_t length =
        rest_of(std::min(buffers_.bytes_of<plain>(move.place, slice), limit_), position_, chunk_);
    if (length != 0) visit(slice, !plain && move.sends_partial ? length * plan_->width : length);
  }
}

template <bool plain>
[[gnu::always_inline]] inline std::byte* Strand::chunk(Place place, int slice) const {
  if (place == Place::scratch) return scratch_start_ + slice * scratch_stride_;
  if (!plain && has_window_ && place == Place::output) {
    return scratch_start_ + (plan_->slices + slice) * scratch_stride_;
  }
  return buffers_.start_of<plain>(place, slice) + position_;
}

template <bool plain>
[[gnu::always_inline]] inline void Strand::copy(const std::byte* from, std::byte* to,
                                                std::size_t bytes, Stores stores, Refill refill) {
  if (refill.to != nullptr)
    return kernels_.copy_and_refill({&from, 1, to, bytes, 1, stores, refill});
  if (!plain && crew_ != nullptr) return crew_->run(nullptr, {&from, 1, to, bytes, 1, stores});
  if (stores == Stores::streamed) return kernels_.copy(from, to, bytes, stores);
  std::memcpy(to, from, bytes);
}

// In the uneven forms, the two ends of each message compare their counts for its slice.
template <bool plain>
[[gnu::always_inline]] inline Signature Strand::signature_of(const Move& move) const {
  if (plain || !buffers_.is_uneven()) return signature_;
  const std::size_t bytes = buffers_.bytes_of(move.place, move.slices.first);
  const Signature part{bytes / size_of(buffers_.type()), signature_.rest};
  return bytes == 0 ? part : part.with_type(buffers_.type());
}

// A result that is relayed in a copy can be streamed to the output. And between cache domains, a
// peer that has read the output makes the next call's stores to it several times slower.
template <bool plain>
[[gnu::always_inline]] inline bool Strand::may_lend(const Move& move) const {
  if (move.relays && crew_ == nullptr && ((streams_ && !in_place_) || has_cache_domains())) {
    return false;
  }
  return move.lendable[in_place_ ? 1 : 0] && (plain || !has_window_ || move.place != Place::output);
}

// Like `write`, it returns `nobody`, or the peer for whom it has given up waiting.
template <bool plain>
[[gnu::always_inline]] inline int Strand::send(const Move& move, std::size_t bytes,
                                               Patience& patience) {
  const bool single = bytes != 0 && (plain || move.slices.count == 1);
  const std::byte* source = single ? chunk<plain>(move.place, move.slices.first) : nullptr;
  const Message message{signature_of<plain>(move), bytes, may_lend<plain>(move) ? source : nullptr,
                        move.exchange};
  const auto fill = [&](std::byte* to) {
    if (std::exchange(refilled_[move.peers.front()], nullptr) == to) return;
    if (single) return copy<plain>(source, to, bytes, Stores::cached);
    if (plain) return;
    for_each_chunk<plain>(move, [&](int slice, std::size_t length) {
      copy<plain>(chunk<plain>(move.place, slice), to, length, Stores::cached);
      to += length;
    });
  };
  for (;;) {
    const int obstacle = lane_.send(move.peers, message, fill);
    if (obstacle == nobody || !patience.wait()) return obstacle;
  }
}

template <bool plain>
[[gnu::noinline]] int Strand::send_remote(const Move& move, Patience& patience) {
  pieces_.resize(1);
  for_each_chunk<plain>(move, [&](int slice, std::size_t length) {
    pieces_.push_back({chunk<plain>(move.place, slice), length});
  });
  for (;;) {
    const int obstacle =
        lane_.send_remote(move.peers.front(), path_, signature_of<plain>(move), pieces_);
    if (obstacle == nobody || !patience.wait()) return obstacle;
  }
}

inline std::size_t Strand::source_bytes(const Move& move, int position,
                                        std::size_t element_bytes) const {
  const bool partial = !move.partial_sources.empty() && move.partial_sources[position] != 0;
  return partial ? element_bytes * plan_->width : element_bytes;
}

template <bool plain>
[[gnu::always_inline]] inline int Strand::write(const Move& move, std::size_t bytes,
                                                Patience& patience) {
  const auto sent = [&](int position) {
    return plain ? bytes : source_bytes(move, position, bytes);
  };
  bool borrows = false;
  const int* position = move.peer_positions.data();
  for (const int peer : move.peers) {
    const Cell* cell = nullptr;
    while ((cell = lane_.peek(peer, sent(*position))) == nullptr) {
      if (!patience.wait()) return peer;
    }
    const Signature expected = signature_of<plain>(move);
    if (cell->signature != expected) throw Disagreement{peer, cell->signature, expected};
    sources_[*position++] = lane_.payload(peer, *cell);
    borrows |= is_loan(cell->protocol);
  }
  const Refill refill =
      move.answer >= 0 && bytes > Cell::inline_bytes ? plan_refill(move, bytes) : Refill{};
  if (borrows) [[unlikely]] {
    const Lane::Borrowing borrowing(lane_, move.peers);
    combine<plain>(move, refill);
    borrowing.confirm();
  } else if (bytes != 0) {
    combine<plain>(move, refill);
  }
  position = move.peer_positions.data();
  for (const int peer : move.peers) lane_.take(peer, sent(*position++));
  return nobody;
}

// We fill the block for our next message to a peer in the loop that reads the peer's. That saves a
// pass over a result, or overlaps the wait for the peer's cache with the wait for our input.
Refill Strand::plan_refill(const Move& move, std::size_t bytes) {
  const Move& answer = plan_->moves[move.answer];
  const std::size_t ahead = answer.relays ? 0 : pace_;
  const std::size_t end = std::min(buffers_.bytes_of(answer.place, answer.slices.first), limit_);
  if (rest_of(end, position_ + ahead, chunk_) != bytes || crew_ != nullptr || hook_works_)
    return {};
  const std::byte* const from = chunk<false>(answer.place, answer.slices.first) + ahead;
  const int peer = move.peers.front();
  refilled_[peer] =
      lane_.block_for(peer, {signature_, bytes, may_lend<false>(answer) ? from : nullptr, true});
  return {from, refilled_[peer]};
}

// A copy that no later step reads goes to the hook straight from its source.
void Strand::deliver(const Move& move, int slice, const std::byte* from, std::size_t length,
                     Refill refill) {
  std::byte* const to = chunk<false>(Place::output, slice);
  const bool is_last = plan_->last_writes[slice] == &move - plan_->moves.data();
  if (from != to && !(is_last && move.final)) {
    copy<true>(from, to, length, Stores::cached, std::exchange(refill, {}));
    from = to;
  }
  if (!is_last) return;
  hook_->deliver({buffers_.offset_of(Place::output, slice) + position_, from, length,
                  from == to || has_window_ ? nullptr : to, refill});
}

void Strand::combine_partials(const Move& move) {
  const PartialKernel kernel =
      kernels_
          .reduce_partials[static_cast<int>(signature_.type())][static_cast<int>(signature_.op())];
  for_each_chunk<false>(move, [&](int slice, std::size_t length) {
    std::byte* const to = chunk<false>(move.place, slice);
    for (const Plan::Operand& local : move.locals) {
      sources_[local.position] = chunk<false>(local.place, slice);
    }
    kernel({sources_.data(), move.partial_sources.data(), move.source_count, to, length, size_,
            move.completes});
    if (delivers_ && move.place == Place::output) deliver(move, slice, to, length, {});
    for (const int position : move.peer_positions) {
      sources_[position] += source_bytes(move, position, length);
    }
  });
}

template <bool plain>
[[gnu::always_inline]] inline void Strand::combine(const Move& move, Refill refill) {
  if (!plain && !move.partial_sources.empty()) return combine_partials(move);
  const bool delivers = !plain && delivers_ && move.place == Place::output;
  // In place, the lines have just been read, and a streamed store would only throw them out.
  const bool is_final = move.final || (refill.to != nullptr && plan_->moves[move.answer].relays);
  const bool streams = streams_ && is_final && !delivers && !(in_place_ && !move.locals.empty());
  const Stores stores = streams ? Stores::streamed : Stores::cached;
  for_each_chunk<plain>(
      move, [&](int slice, std::size_t length) __attribute__((always_inline)) {
        std::byte* to = chunk<plain>(move.place, slice);
        const std::byte** sources = sources_.data();
        for (const Plan::Operand& local : move.locals)
          sources[local.position] = chunk<plain>(local.place, slice);
        if (move.reduces) {
          const ReduceKernel kernel =
              kernels_
                  .reduce[static_cast<int>(signature_.type())][static_cast<int>(signature_.op())];
          const Reduction job{sources, move.source_count, to, length, size_, stores, refill};
          !plain&& crew_ != nullptr ? crew_->run(kernel, job) : kernel(job);
          if (delivers) deliver(move, slice, to, length, {});
        } else if (delivers) {
          deliver(move, slice, sources[0], length, refill);
        } else if (sources[0] != to) {
          copy<plain>(sources[0], to, length, stores, refill);
        }
        if (plain) return;
        for (const int position : move.peer_positions) sources[position] += length;
      });
}

bool Strand::stop(const Move* move, int peer) {
  steps_taken_ += move - move_;
  move_ = move;
  waits_for_ = peer;
  // Another thread may go on with the call.
  finish_streaming();
  return false;
}

template <bool plain>
bool Strand::advance(Patience& patience) {
  const Move* const end = plan_->moves.data() + plan_->moves.size();
  for (;;) {
    if (!plain && hook_ != nullptr && move_ == plan_->moves.data() && !has_input()) {
      return stop(move_, nobody);
    }
    for (const Move* move = move_; move != end; ++move) {
      std::size_t bytes = 0;
      for_each_chunk<plain>(*move, [&](int /*slice*/, std::size_t length) { bytes += length; });
      if (bytes == 0 && (position_ != 0 || !leads_)) continue;
      const int obstacle = !move->sends   ? write<plain>(*move, bytes, patience)
                           : move->remote ? send_remote<plain>(*move, patience)
                                          : send<plain>(*move, bytes, patience);
      if (obstacle != nobody) return stop(move, obstacle);
      patience.moved();
    }
    if (position_ + pace_ >= limit_) break;
    position_ += pace_;
    ++steps_taken_;
    move_ = plan_->moves.data();
    if (!patience.allows_another_pass()) return stop(move_, nobody);
  }
  for (int borrower = 0; (borrower = lane_.borrower()) != nobody;) {
    if (!patience.wait()) return stop(end, borrower);
  }
  finish_streaming();
  return true;
}

template bool Strand::advance<true>(Patience& patience);
template bool Strand::advance<false>(Patience& patience);

}  // namespace shoal::detail
