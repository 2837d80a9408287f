#include "engine/execute/plan_runner.hpp"

namespace shoal::detail {

PlanRunner::PlanRunner(GroupTransport& transport, const Kernels& kernels, int number,
                       std::size_t largest_chunk)
    : channels_(transport, number, largest_chunk, transport.size() * largest_chunk),
      is_first_(number == 0),
      writer_(kernels, transport.size()),
      chunks_(transport.rank(), transport.size()),
      prefilled_(transport.size()) {}

void PlanRunner::use(WorkerPool& workers) {
  writer_.use(workers);
  chunks_.widen_for_threads();
}

void PlanRunner::use(FusedOp& op, const FusedOp::Bindings& bindings) {
  writer_.use(FusedDelivery{&op, bindings.takes_output, bindings.computes});
  if (bindings.out == nullptr) chunks_.keep_output_in_scratch();
}

void PlanRunner::restrict(std::size_t from, std::size_t to, int period, int path) {
  chunks_.restrict(from, to, period);
  path_ = path;
}

// In an uneven call, the two ends of each message compare their counts for its slice.
template <bool plain>
[[gnu::always_inline]] inline Signature PlanRunner::signature_of(const LoweredStep& step) const {
  const SliceMap& slices = chunks_.slices();
  if (plain || !slices.is_uneven()) return signature_;
  const std::size_t bytes = slices.bytes_of(step.buffer, step.slices.first);
  const Signature part = signature_.with_count(bytes / size_of(slices.type()));
  return bytes == 0 ? part : part.with_type(slices.type());
}

template <bool plain>
[[gnu::always_inline]] inline bool PlanRunner::may_send_zero_copy(const LoweredStep& step) const {
  if (step.forwards_result && writer_.forwards_by_copy()) return false;
  return step.zero_copy[writer_.in_place() ? 1 : 0] &&
         (plain || !chunks_.output_in_scratch() || step.buffer != BufferKind::output);
}

template <bool plain>
[[gnu::always_inline]] inline int PlanRunner::send(const LoweredStep& step, std::size_t bytes,
                                                   Backoff& backoff) {
  const bool single = bytes != 0 && (plain || step.slices.count == 1);
  const std::byte* source = single ? chunks_.chunk<plain>(step.buffer, step.slices.first) : nullptr;
  const Message message{signature_of<plain>(step), bytes,
                        may_send_zero_copy<plain>(step) ? source : nullptr, step.is_sendrecv};
  const auto fill = [&](std::byte* to) {
    // The write before this send may already have put the payload there.
    if (std::exchange(prefilled_[step.peers.front()], nullptr) == to) return;
    if (single) return writer_.copy<plain>(source, to, bytes, Stores::cached);
    if (plain) return;
    chunks_.for_each_chunk<plain>(step, [&](int slice, std::size_t length) {
      writer_.copy<plain>(chunks_.chunk<plain>(step.buffer, slice), to, length, Stores::cached);
      to += length;
    });
  };
  for (;;) {
    const int blocker = channels_.send(step.peers, message, fill);
    if (blocker == no_peer || !backoff.wait()) return blocker;
  }
}

template <bool plain>
[[gnu::noinline]] int PlanRunner::send_remote(const LoweredStep& step, Backoff& backoff) {
  iovecs_.resize(1);  // The first is for the header.
  chunks_.for_each_chunk<plain>(step, [&](int slice, std::size_t length) {
    iovecs_.push_back({chunks_.chunk<plain>(step.buffer, slice), length});
  });
  for (;;) {
    const int blocker =
        channels_.send_remote(step.peers.front(), path_, signature_of<plain>(step), iovecs_);
    if (blocker == no_peer || !backoff.wait()) return blocker;
  }
}

// Takes a write step: waits for a message from each of its peers, if any, and writes the result.
template <bool plain>
[[gnu::always_inline]] inline int PlanRunner::receive(const LoweredStep& step, std::size_t bytes,
                                                      Backoff& backoff) {
  const auto sent = [&](int at) { return plain ? bytes : chunks_.source_bytes(step, at, bytes); };
  const ReduceKernel kernel = step.reduces ? writer_.reduce_kernel<plain>(signature_) : nullptr;
  bool reads_directly = false;
  const int* position = step.peer_positions.data();
  for (const int peer : step.peers) {
    const Cell* cell = nullptr;
    while ((cell = channels_.peek(peer, sent(*position))) == nullptr) {
      if (!backoff.wait()) return peer;
    }
    const Signature expected = signature_of<plain>(step);
    if (cell->signature != expected) throw SignatureMismatch{peer, cell->signature, expected};
    writer_.set_source(*position++, channels_.payload(peer, *cell));
    reads_directly |= is_zero_copy(cell->protocol);
  }
  const bool is_paired = step.paired_send >= 0 && bytes > Cell::inline_bytes;
  const RecvSend recv_send = is_paired ? prepare_paired_send(step, bytes) : RecvSend{};
  if (reads_directly) [[unlikely]] {
    const ChannelSet::DirectReadGuard guard(channels_, step.peers);
    writer_.write<plain>(chunks_, step, signature_, kernel, recv_send);
    guard.confirm();
  } else if (bytes != 0) {
    writer_.write<plain>(chunks_, step, signature_, kernel, recv_send);
  }
  position = step.peer_positions.data();
  for (const int peer : step.peers) channels_.take(peer, sent(*position++));
  return no_peer;
}

// The loop that reads a peer's message can also fill the block for our next message to that peer.
// That saves reading a result again, or overlaps the cache misses on the peer's data and on ours.
RecvSend PlanRunner::prepare_paired_send(const LoweredStep& step, std::size_t bytes) {
  const LoweredStep& send = chunks_.plan().steps[step.paired_send];
  const int slice = send.slices.first;
  const std::size_t ahead = send.forwards_result ? 0 : chunks_.pass().stride;
  const auto length = chunks_.pass().length(chunks_.slices().bytes_of(send.buffer, slice), ahead);
  if (length != bytes || writer_.has_workers() || writer_.fused().computes) return {};
  const std::byte* const from = chunks_.chunk<false>(send.buffer, slice) + ahead;
  const int peer = step.peers.front();
  prefilled_[peer] = channels_.block_for(
      peer, {signature_, bytes, may_send_zero_copy<false>(send) ? from : nullptr, true});
  return {from, prefilled_[peer]};
}

bool PlanRunner::stop(const LoweredStep* step, int peer) {
  steps_taken_ += step - next_step_;
  next_step_ = step;
  waits_for_ = peer;
  writer_.finish_streaming();  // Another thread may resume the call.
  return false;
}

template <bool plain>
bool PlanRunner::advance(Backoff& backoff) {
  const LoweredStep* const end = chunks_.plan().steps.data() + chunks_.plan().steps.size();
  for (;;) {
    if (!plain && writer_.fused().op != nullptr && next_step_ == chunks_.plan().steps.data() &&
        !writer_.fused().has_input(chunks_)) {
      return stop(next_step_, no_peer);
    }
    for (const LoweredStep* step = next_step_; step != end; ++step) {
      std::size_t bytes = 0;
      chunks_.for_each_chunk<plain>(*step, [&](int, std::size_t length) { bytes += length; });
      // An empty step is taken only in a call's first pass, to compare the signatures.
      if (bytes == 0 && (chunks_.pass().position != 0 || !is_first_)) continue;
      const int blocker = !step->sends   ? receive<plain>(*step, bytes, backoff)
                          : step->remote ? send_remote<plain>(*step, backoff)
                                         : send<plain>(*step, bytes, backoff);
      if (blocker != no_peer) return stop(step, blocker);
      backoff.note_progress();
    }
    if (!chunks_.next_pass()) break;
    ++steps_taken_;
    next_step_ = chunks_.plan().steps.data();
    if (!backoff.allows_another_pass()) return stop(next_step_, no_peer);
  }
  // The caller may reuse its buffers on return, so the peers must have finished reading them.
  for (int reader = 0; (reader = channels_.pending_reader()) != no_peer;) {
    if (!backoff.wait()) return stop(end, reader);
  }
  writer_.finish_streaming();
  return true;
}

template bool PlanRunner::advance<true>(Backoff& backoff);
template bool PlanRunner::advance<false>(Backoff& backoff);

}  // namespace shoal::detail
