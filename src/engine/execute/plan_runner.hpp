// Runs a plan's steps, pass after pass. It can stop at any wait and resume later, on any thread.
#pragma once

#include <cstdint>
#include <vector>

#include "engine/execute/chunk_codec.hpp"
#include "engine/execute/chunk_writer.hpp"
#include "engine/progress/backoff.hpp"
#include "transport/channel_set.hpp"

namespace shoal::detail {

// The runner itself only sends, receives and waits. Its `ChunkMap` says where the data lies, and
// its `ChunkWriter` or `ChunkCodec` moves it. All keep their memory, so a repeated call allocates
// nothing.
class PlanRunner {
 public:
  // `number` picks its channels. `largest_chunk` is for a plan with a slice for each rank. One with
  // fewer may have longer chunks, as long as its rounds fit the same power of two.
  PlanRunner(GroupTransport& transport, const Kernels& kernels, int number,
             std::size_t largest_chunk);

  [[gnu::always_inline]] void start(const Call& call, const CheckedCall& checked, const Plan& plan,
                                    Signature signature) {
    signature_ = signature;
    next_step_ = plan.steps.data();
    writer_.start(checked);
    chunks_.start(call, checked, plan);
    // A peer's parts may be uneven even so, and it then expects each message to give its count.
    if (checked.is_uneven && !chunks_.slices().is_uneven())
      signature_ = signature.with_count(call.in_parts.counts[0]).with_type(call.in.type);
  }
  // These four may follow `start`: for a large call, a fused one, a quantised one, and between
  // hosts. The last leaves this runner every `period`th pass over a range of each slice, and one
  // network path. Its `chunk` may be shorter than the plan's.
  void use(WorkerPool& workers);
  void use(FusedOp& op, const FusedOp::Bindings& bindings);
  void quantize();
  void restrict(std::size_t from, std::size_t to, std::size_t chunk, int period, int path);

  // True once the call has completed. Throws `SignatureMismatch` or `PeerFailed` rather than use
  // wrong data.
  bool advance(Backoff& backoff) {
    const bool plain = chunks_.plan().is_plain && !chunks_.slices().is_uneven() &&
                       writer_.fused().op == nullptr && !writer_.has_workers();
    return plain ? advance<true>(backoff) : advance<false>(backoff);
  }

  // For a call that has no plan, while this runner is idle.
  ChannelSet& channels() { return channels_; }
  std::size_t longest_slice() const { return chunks_.slices().longest_slice(); }
  // Grows between two stops of `advance` if the call has made progress.
  std::uint64_t steps_taken() const { return steps_taken_; }
  // The peer for which `advance` last stopped, or `no_peer`.
  int waits_for() const { return waits_for_; }

 private:
  // `plain` selects the fast path, which is inlined into one function with no loops over slices:
  // the plan is plain, the parts are even, and there is no fusion and no worker thread.
  template <bool plain>
  bool advance(Backoff& backoff);
  // These two return `no_peer`, or the peer for which they have given up waiting.
  template <bool plain>
  int send(const LoweredStep& step, std::size_t bytes, Backoff& backoff);
  template <bool plain>
  int receive(const LoweredStep& step, std::size_t bytes, Backoff& backoff);
  template <bool plain>
  Signature signature_of(const LoweredStep& step) const;
  template <bool plain>
  bool may_send_zero_copy(const LoweredStep& step) const;
  std::span<const iovec> pieces_of(const LoweredStep& step);
  void post_receives(const LoweredStep* next);
  RecvSend prepare_paired_send(const LoweredStep& step, std::size_t bytes);
  bool stop(const LoweredStep* step, int peer);

  ChannelSet channels_;
  bool is_first_;  // Its first pass sends even empty messages, so that every signature is checked.
  Signature signature_{};
  ChunkWriter writer_;
  ChunkMap chunks_;
  const LoweredStep* next_step_ = nullptr;
  std::size_t next_post_ = 0;  // Among the plan's `posts`. It is 0 between passes.
  int path_ = 0;
  int waits_for_ = no_peer;
  std::uint64_t steps_taken_ = 0;
  std::vector<std::byte*> prefilled_;  // By peer: a block that already holds our next message.
  std::vector<iovec> pieces_;
  ChunkCodec codec_;
};

}  // namespace shoal::detail
