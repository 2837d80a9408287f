#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "engine/execute/slice_map.hpp"
#include "engine/execute/worker_pool.hpp"
#include "engine/plan/plan.hpp"
#include "engine/progress/backoff.hpp"
#include "fused/fused_op.hpp"
#include "kernels/kernels.hpp"
#include "transport/channel_set.hpp"

namespace shoal::detail {

// Thrown when a message belongs to another call than ours.
struct SignatureMismatch {
  int peer;
  Signature theirs;
  Signature ours;
};

// Takes passes of a collective, one after another: a plan, its buffers and a cursor. It can stop at
// any wait and go on later, on any thread. It keeps its memory, so a repeated call allocates
// nothing.
class PlanRunner {
 public:
  // `number` picks its channels. `largest_chunk` is that of any plan that it will run.
  PlanRunner(GroupTransport& transport, const Kernels& kernels, int number,
             std::size_t largest_chunk);

  // For all the passes.
  void start(const Call& call, const CheckedCall& checked, const Plan& plan, Signature signature) {
    plan_ = &plan;
    signature_ = signature;
    in_place_ = checked.in_place;
    streams_ = stores_for(checked.out_bytes) == Stores::streamed;
    fused_op_ = nullptr;
    worker_pool_ = nullptr;
    delivers_ = fused_op_works_ = has_window_ = false;
    position_ = 0;
    move_ = plan.moves.data();
    slices_.lay_out(call, checked, plan.slices);
    limit_ = slices_.longest_slice();
    pace_ = chunk_ = plan.chunk;
    if (plan.uses_scratch) lay_out_scratch();
  }
  // After `start`, for a large call.
  void share_with(WorkerPool& worker_pool);
  // After `start`, for a fused call.
  void attach(FusedOp& fused_op, const FusedOp::Bindings& bindings);
  // After `start`: only for every `period`th pass over that range of each slice.
  void restrict(std::size_t from, std::size_t to, int period, int path) {
    position_ = from;
    limit_ = to;
    pace_ = period * chunk_;
    path_ = path;
  }
  std::size_t longest_slice() const { return slices_.longest_slice(); }
  // Whether the call has completed. Throws `SignatureMismatch` or `PeerFailed` rather than use
  // wrong data.
  bool advance(Backoff& backoff) {
    const bool plain =
        plan_->is_plain && !slices_.is_uneven() && fused_op_ == nullptr && worker_pool_ == nullptr;
    return plain ? advance<true>(backoff) : advance<false>(backoff);
  }

  // Between two stops, it has grown if a step was taken.
  std::uint64_t steps_taken() const { return steps_taken_; }
  // Why `advance` last stopped.
  int waits_for() const { return waits_for_; }

 private:
  using Move = Plan::Move;

  // In a `plain` call the parts are even, the plan is plain and nothing is fused or shared, so the
  // loops fall away.
  template <bool plain>
  bool advance(Backoff& backoff);
  template <bool plain, class Visit>
  void for_each_chunk(const Move& move, Visit visit) const;
  template <bool plain>
  std::byte* chunk(BufferKind buffer, int slice) const;
  template <bool plain>
  Signature signature_of(const Move& move) const;
  template <bool plain>
  int send(const Move& move, std::size_t bytes, Backoff& backoff);
  template <bool plain>
  int send_remote(const Move& move, Backoff& backoff);
  template <bool plain>
  int write(const Move& move, std::size_t bytes, Backoff& backoff);
  template <bool plain>
  bool may_send_zero_copy(const Move& move) const;
  RecvSend plan_recv_send(const Move& move, std::size_t bytes);
  template <bool plain>
  ReduceKernel reduce_kernel() const;
  template <bool plain>
  void combine(const Move& move, ReduceKernel kernel, RecvSend recv_send);
  void combine_partials(const Move& move);
  std::size_t source_bytes(const Move& move, int position, std::size_t element_bytes) const;
  void deliver(const Move& move, int slice, const std::byte* from, std::size_t length,
               RecvSend recv_send);
  template <bool plain>
  void copy(const std::byte* from, std::byte* to, std::size_t bytes, Stores stores,
            RecvSend recv_send = {});
  // A hook chooses its own stores.
  void finish_streaming() const {
    if (streams_ || delivers_) kernels_.finish_streaming();
  }
  bool has_input();
  void lay_out_scratch();
  bool stop(const Move* move, int peer);

  ChannelSet channels_;
  const Kernels& kernels_;
  int size_;
  bool leads_;  // Its first pass sends even what is empty, so that every signature is checked.

  const Plan* plan_ = nullptr;
  Signature signature_{};
  SliceMap slices_;
  bool in_place_ = false;
  bool streams_ = false;
  WorkerPool* worker_pool_ = nullptr;
  FusedOp* fused_op_ = nullptr;
  bool delivers_ = false;
  bool fused_op_works_ = false;  // So the next pass's input may not exist yet.
  bool has_window_ = false;  // The output is not kept, and lies behind the scratch for one pass.
  std::byte* scratch_start_ = nullptr;
  std::size_t scratch_stride_ = 0;

  std::size_t position_ = 0;  // Of this pass's chunk in each slice.
  std::size_t limit_ = 0;
  std::size_t chunk_ = 0;
  std::size_t pace_ = 0;
  int path_ = 0;
  const Move* move_ = nullptr;
  int waits_for_ = no_peer;
  std::uint64_t steps_taken_ = 0;

  std::vector<const std::byte*> sources_;
  std::vector<std::byte*> prefilled_;  // By peer: a block that already holds its next message.
  std::vector<iovec> pieces_;
  std::vector<std::byte> scratch_;
};

}  // namespace shoal::detail
