#include "engine/execute/plan_runner.hpp"

namespace shoal::detail {
namespace {

// A smaller message is read along with its header, before its destination could be chosen.
constexpr std::size_t min_posted_bytes = 8192;

const std::byte* bytes_at(const iovec& piece) {
  return static_cast<const std::byte*>(piece.iov_base);
}

}  // namespace

PlanRunner::PlanRunner(GroupTransport& transport, const Kernels& kernels, int number,
                       std::size_t largest_chunk)
    : channels_(transport, number, largest_chunk, transport.size() * largest_chunk),
      is_first_(number == 0),
      writer_(kernels, transport.size()),
      chunks_(transport.rank(), transport.size()),
      prefilled_(transport.size()),
      codec_(kernels, transport.size()) {}

void PlanRunner::use(WorkerPool& workers) {
  writer_.use(workers);
  chunks_.widen_for_threads();
}

void PlanRunner::use(FusedOp& op, const FusedOp::Bindings& bindings) {
  writer_.use(FusedDelivery{&op, bindings.takes_output, bindings.computes});
  if (bindings.out == nullptr) chunks_.keep_output_in_scratch();
}

void PlanRunner::quantize() {
  // A block is then the same run of elements, however the ranks lie.
  chunks_.align_slices_to(block_values * size_of(signature_.type()));
  codec_.start(signature_, chunks_);
  const Plan& plan = chunks_.plan();
  channels_.shared().allow_rounds_of(plan.slices * plan.chunk * plan.width);
}

void PlanRunner::restrict(std::size_t from, std::size_t to, std::size_t chunk, int period,
                          int path) {
  chunks_.restrict(from, to, chunk, period);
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
  // A remote peer's reading does not disturb this host's caches.
  const bool is_harmless = !plain && step.remote && writer_.fused().op == nullptr;
  if (step.forwards_result && !is_harmless && writer_.forwards_by_copy()) return false;
  return step.zero_copy[writer_.in_place() ? 1 : 0] &&
         (plain || !chunks_.output_in_scratch() || step.buffer != BufferKind::output);
}

std::span<const iovec> PlanRunner::pieces_of(const LoweredStep& step) {
  pieces_.clear();
  if (step.coding != Coding::none) {
    if (const iovec codes = codec_.codes_for(chunks_, step); codes.iov_len != 0)
      pieces_.push_back(codes);
    return pieces_;
  }
  chunks_.for_each_chunk<false>(step, [&](int slice, std::size_t length) {
    pieces_.push_back({chunks_.chunk<false>(step.buffer, slice), length});
  });
  return pieces_;
}

template <bool plain>
[[gnu::always_inline]] inline int PlanRunner::send(const LoweredStep& step, std::size_t bytes,
                                                   Backoff& backoff) {
  const iovec only{
      plain && bytes != 0 ? chunks_.chunk<plain>(step.buffer, step.slices.first) : nullptr, bytes};
  const OutgoingMessage message{signature_of<plain>(step),
                                plain ? std::span(&only, 1) : pieces_of(step),
                                may_send_zero_copy<plain>(step), path_, step.is_sendrecv};
  const auto fill = [&](std::byte * to) __attribute__((always_inline)) {
    // The write before this send may already have put the payload there.
    if (std::exchange(prefilled_[step.peers.front()], nullptr) == to || bytes == 0) return;
    if (plain) return writer_.copy<plain>(bytes_at(only), to, bytes, Stores::cached);
    for (const iovec& piece : pieces_) {
      writer_.copy<plain>(bytes_at(piece), to, piece.iov_len, Stores::cached);
      to += piece.iov_len;
    }
  };
  for (;;) {
    int blocker = no_peer;
    if (plain || !step.remote) {
      blocker = channels_.shared().multicast(step.peers, message, fill);
    } else if (!channels_.remote(step.peers.front()).send(message)) {
      blocker = step.peers.front();
    }
    if (blocker == no_peer || !backoff.wait(blocker)) return blocker;
  }
}

// Makes the posts that are due before step `next`. A fused operator reads and writes at times that
// the plan does not show, so its calls post nothing.
void PlanRunner::post_receives(const LoweredStep* next) {
  if (writer_.fused().op != nullptr) return;
  const Plan& plan = chunks_.plan();
  const auto& posts = plan.posts[writer_.in_place() ? 1 : 0];
  for (; next_post_ < posts.size() && &plan.steps[posts[next_post_].before] <= next; ++next_post_) {
    const LoweredStep& write = plan.steps[posts[next_post_].write];
    const std::span<const iovec> pieces = pieces_of(write);
    if (bytes_in_pieces(pieces) >= min_posted_bytes)
      channels_.remote(write.peers.front()).post(signature_of<false>(write), pieces);
  }
}

// Takes a write step: waits for a message from each of its peers, if any, and writes the result.
template <bool plain>
[[gnu::always_inline]] inline int PlanRunner::receive(const LoweredStep& step, std::size_t bytes,
                                                      Backoff& backoff) {
  const bool has_codes = !plain && step.coding != Coding::none;
  const auto sent = [&](int at) {
    if (plain) return bytes;
    return has_codes ? codec_.message_bytes(bytes) : chunks_.source_bytes(step, at, bytes);
  };
  const ReduceKernel kernel = step.reduces ? writer_.reduce_kernel<plain>(signature_) : nullptr;
  bool reads_directly = false;
  bool has_landed = false;
  const int* position = step.peer_positions.data();
  for (const int peer : step.peers) {
    const auto await = [&](auto& channel) __attribute__((always_inline)) {
      const ArrivedMessage* message = nullptr;
      while ((message = channel.peek(/*polls=*/true)) == nullptr) {
        if (!backoff.wait(peer)) return false;
      }
      const Signature expected = signature_of<plain>(step);
      if (message->signature != expected)
        throw SignatureMismatch{peer, message->signature, expected};
      if (!plain && message->bytes != sent(*position))
        throw_wrong_length(channels_.shared().transport().world_rank(peer));
      writer_.set_source(*position, message->payload);
      reads_directly |= message->is_revocable;
      has_landed = message->has_landed;
      return true;
    };
    if (!channels_.with<plain>(peer, sent(*position), await)) return peer;
    ++position;
  }
  const bool is_paired = step.paired_send >= 0 && bytes > Cell::inline_bytes;
  const RecvSend recv_send = is_paired ? prepare_paired_send(step, bytes) : RecvSend{};
  if (has_codes) {
    codec_.write(chunks_, step, writer_.sources());
  } else if (reads_directly) [[unlikely]] {
    const ShmChannels::DirectReadGuard guard(channels_.shared(), step.peers);
    writer_.write<plain>(chunks_, step, signature_, kernel, recv_send);
    guard.confirm();
  } else if (bytes != 0 && (plain || !has_landed)) {
    writer_.write<plain>(chunks_, step, signature_, kernel, recv_send);
    if (!plain && !step.reduces && !step.peers.empty()) channels_.count_copy(step.peers[0], bytes);
  }
  position = step.peer_positions.data();
  for (const int peer : step.peers) {
    channels_.with<plain>(
        peer, sent(*position++),
        [](auto& channel) __attribute__((always_inline)) { channel.take(); });
  }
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
  std::byte* const from = chunks_.chunk<false>(send.buffer, slice) + ahead;
  const int peer = step.peers.front();
  const iovec piece{from, bytes};
  prefilled_[peer] = channels_.shared().block_for(
      peer, {signature_, {&piece, 1}, may_send_zero_copy<false>(send)});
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
      if (!plain) post_receives(step);
      std::size_t bytes = 0;
      chunks_.for_each_chunk<plain>(*step, [&](int, std::size_t length) { bytes += length; });
      // An empty step is taken only in a call's first pass, to compare the signatures.
      if (bytes == 0 && (chunks_.pass().position != 0 || !is_first_)) continue;
      const int blocker =
          step->sends ? send<plain>(*step, bytes, backoff) : receive<plain>(*step, bytes, backoff);
      if (blocker != no_peer) return stop(step, blocker);
      backoff.note_progress();
    }
    if (!plain) next_post_ = 0;
    if (!chunks_.next_pass()) break;
    ++steps_taken_;
    next_step_ = chunks_.plan().steps.data();
    // Now, because another runner's poll may find this pass's message.
    if (!plain) post_receives(next_step_);
    if (!backoff.allows_another_pass()) return stop(next_step_, no_peer);
  }
  // The caller may reuse its buffers on return, so the peers must have finished reading them.
  for (int reader = 0; (reader = channels_.pending_reader<plain>()) != no_peer;) {
    if (!backoff.wait(reader)) return stop(end, reader);
  }
  writer_.finish_streaming();
  return true;
}

template bool PlanRunner::advance<true>(Backoff& backoff);
template bool PlanRunner::advance<false>(Backoff& backoff);

}  // namespace shoal::detail
