#include "engine/operation.hpp"

#include <algorithm>

#include "base/knob.hpp"

namespace shoal::detail {
namespace {

// An output this large would leave the cache before anybody read it.
const std::size_t smallest_streamed_output = knob("STREAM", std::size_t{8} << 20);
constexpr std::size_t line_bytes = 64;

constexpr std::size_t whole_lines(std::size_t bytes) {
  return (bytes + line_bytes - 1) & ~(line_bytes - 1);
}

// What is left of `bytes` from `position`, up to `limit`.
constexpr std::size_t rest_of(std::size_t bytes, std::size_t position, std::size_t limit) {
  return position < bytes ? std::min(bytes - position, limit) : 0;
}

}  // namespace

Operation::Operation(Mailbox& mailbox, const Kernels& kernels)
    : lane_(mailbox, Traffic::collectives,
            knob("CHUNK", detail::chunk_bytes(Collective::all_reduce, mailbox.size())),
            mailbox.size() *
                knob("CHUNK", detail::chunk_bytes(Collective::all_reduce, mailbox.size()))),
      kernels_(kernels),
      rank_(mailbox.rank()),
      size_(mailbox.size()),
      sources_(std::max(size_, 2)) {}

void Operation::start(const Call& call, const Shape& shape, const Plan& plan, Signature signature) {
  plan_ = &plan;
  signature_ = signature;
  bytes_ = shape.bytes;
  in_place_ = shape.in_place;
  streams_ = shape.out_bytes >= smallest_streamed_output;
  position_ = 0;
  move_ = plan.moves.data();

  longest_slice_ = has_parts(call.collective) || plan.slices == 1
                       ? shape.part_bytes
                       : whole_lines((bytes_ + plan.slices - 1) / plan.slices);
  const auto buffer = [&](const std::byte* data, std::size_t bytes) {
    return Buffer{const_cast<std::byte*>(data), bytes == bytes_ ? longest_slice_ : 0, nullptr};
  };
  buffers_[static_cast<int>(Place::input)] = buffer(shape.in, shape.in_bytes);
  buffers_[static_cast<int>(Place::output)] = buffer(shape.out, shape.out_bytes);
  if (is_uneven(call.collective)) lay_out_uneven(call, shape);
  if (plan.uses_scratch) lay_out_scratch();
}

void Operation::lay_out_uneven(const Call& call, const Shape& shape) {
  extents_.resize(2 * static_cast<std::size_t>(size_));
  const std::size_t element = size_of(signature_.type());
  const auto lay_out = [&](Place place, bool has_all_parts, Parts parts, std::size_t bytes) {
    Extent* extents = &extents_[static_cast<std::size_t>(place) * size_];
    buffers_[static_cast<int>(place)].uneven = extents;
    extents[rank_] = {0, bytes};
    std::size_t end = 0;
    for (int rank = 0; has_all_parts && rank < size_; ++rank) {
      extents[rank] = {parts.offsets.empty() ? end : parts.offsets[rank] * element,
                       parts.counts[rank] * element};
      end += extents[rank].bytes;
      longest_slice_ = std::max(longest_slice_, extents[rank].bytes);
    }
  };
  lay_out(Place::input, call.collective != Collective::all_gather_v, call.in_parts, shape.in_bytes);
  lay_out(Place::output, call.collective != Collective::reduce_scatter_v, call.out_parts,
          shape.out_bytes);
}

void Operation::lay_out_scratch() {
  const std::size_t stride = whole_lines(std::min(longest_slice_, plan_->chunk));
  const std::size_t needed = stride * plan_->slices + line_bytes;
  if (scratch_.size() < needed)
    scratch_ = std::vector<std::byte>(std::bit_ceil(needed - line_bytes) + line_bytes);
  const auto start = whole_lines(reinterpret_cast<std::uintptr_t>(scratch_.data()));
  buffers_[static_cast<int>(Place::scratch)] = {reinterpret_cast<std::byte*>(start), stride,
                                                nullptr};
}

inline std::size_t Operation::slice_bytes(Place place, int slice) const {
  const Extent* uneven = buffers_[static_cast<int>(place)].uneven;
  if (uneven != nullptr) return uneven[slice].bytes;
  return rest_of(bytes_, slice * longest_slice_, longest_slice_);
}

inline std::size_t Operation::chunk_bytes(Place place, int slice) const {
  return rest_of(slice_bytes(place, slice), position_, plan_->chunk);
}

// Only for a chunk that is not empty.
inline std::byte* Operation::chunk(Place place, int slice) const {
  const Buffer& buffer = buffers_[static_cast<int>(place)];
  return buffer.data + (place == Place::scratch ? 0 : position_) +
         (buffer.uneven != nullptr ? buffer.uneven[slice].offset : slice * buffer.stride);
}

inline std::size_t Operation::message_bytes(const Move& move) const {
  std::size_t bytes = chunk_bytes(move.place, move.slices.first);
  for (int i = 1; i < move.slices.count; ++i) {
    bytes += chunk_bytes(move.place, move.slices.at(i, plan_->slices));
  }
  return bytes;
}

// In the uneven forms, the two ends of each message compare their counts for its slice.
inline Signature Operation::signature_of(const Move& move) const {
  if (buffers_[0].uneven == nullptr) return signature_;
  return {slice_bytes(move.place, move.slices.first) / size_of(signature_.type()), signature_.rest};
}

inline bool Operation::stop_for(int peer) {
  waits_for_ = peer;
  // Another thread may go on with the call.
  if (streams_) kernels_.finish_streaming();
  return false;
}

inline bool Operation::send(const Move& move, std::size_t bytes, Patience& patience) {
  const bool lendable = move.lendable[in_place_ ? 1 : 0] && move.slices.count == 1 && bytes != 0;
  const Message message{signature_of(move), bytes,
                        lendable ? chunk(move.place, move.slices.first) : nullptr, move.exchange};
  const auto fill = [&](std::byte* to) {
    for (int i = 0; i < move.slices.count; ++i) {
      const int slice = i == 0 ? move.slices.first : move.slices.at(i, plan_->slices);
      const std::size_t length = chunk_bytes(move.place, slice);
      if (length != 0) kernels_.copy(chunk(move.place, slice), to, length, Stores::cached);
      to += length;
    }
  };
  for (int obstacle = 0; (obstacle = lane_.send(move.peers, message, fill)) != nobody;) {
    if (!patience.wait()) return stop_for(obstacle);
  }
  return true;
}

inline bool Operation::write(const Move& move, std::size_t bytes, Patience& patience) {
  const Signature expected = signature_of(move);
  bool borrows = false;
  for (std::size_t i = 0; i < move.peers.size(); ++i) {
    const int peer = move.peers[i];
    const Cell* cell = nullptr;
    while ((cell = lane_.peek(peer)) == nullptr) {
      if (!patience.wait()) return stop_for(peer);
    }
    if (cell->signature != expected) throw Disagreement{peer, cell->signature, expected};
    sources_[move.peer_positions[i]] = lane_.payload(peer, *cell);
    borrows |= cell->is_loan();
  }
  if (borrows) {
    const Lane::Borrowing borrowing(lane_, move.peers);
    combine(move);
    borrowing.confirm();
  } else if (bytes != 0) {
    combine(move);
  }
  for (const int peer : move.peers) lane_.take(peer, bytes);
  return true;
}

inline void Operation::combine(const Move& move) {
  // In place, the lines have just been read, and a streamed store would only throw them out.
  const bool streams = streams_ && move.final && !(in_place_ && !move.locals.empty());
  const Stores stores = streams ? Stores::streamed : Stores::cached;
  for (int i = 0; i < move.slices.count; ++i) {
    const int slice = i == 0 ? move.slices.first : move.slices.at(i, plan_->slices);
    const std::size_t length = chunk_bytes(move.place, slice);
    if (length == 0) continue;
    std::byte* to = chunk(move.place, slice);
    for (const Plan::Operand& local : move.locals) {
      sources_[local.position] = chunk(local.place, slice);
    }
    if (move.source_count > 1 || move.completes) {
      kernels_.reduce[static_cast<int>(signature_.type())][static_cast<int>(signature_.op())](
          {sources_.data(), move.source_count, to, length, move.completes ? size_ : 1, stores});
    } else if (sources_[0] != to) {
      kernels_.copy(sources_[0], to, length, stores);
    }
    for (const int position : move.peer_positions) sources_[position] += length;
  }
}

bool Operation::advance(Patience& patience) {
  const Move* const end = plan_->moves.data() + plan_->moves.size();
  for (;;) {
    for (; move_ != end; ++move_, ++steps_taken_) {
      const std::size_t bytes = message_bytes(*move_);
      // The first pass sends even what is empty, so that every signature is checked.
      if (bytes == 0 && position_ != 0) continue;
      if (!(move_->sends ? send(*move_, bytes, patience) : write(*move_, bytes, patience))) {
        return false;
      }
      patience.moved();
    }
    if (position_ + plan_->chunk >= longest_slice_) break;
    position_ += plan_->chunk;
    move_ = plan_->moves.data();
    if (!patience.allows_another_pass()) return stop_for(nobody);
  }
  for (int borrower = 0; (borrower = lane_.borrower()) != nobody;) {
    if (!patience.wait()) return stop_for(borrower);
  }
  if (streams_) kernels_.finish_streaming();
  return true;
}

}  // namespace shoal::detail
