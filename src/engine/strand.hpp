#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "engine/buffers.hpp"
#include "engine/crew.hpp"
#include "engine/patience.hpp"
#include "engine/plan.hpp"
#include "fused/hook.hpp"
#include "kernels/kernels.hpp"
#include "transport/lane.hpp"

namespace shoal::detail {

// Thrown when a message belongs to another call than ours.
struct Disagreement {
  int peer;
  Signature theirs;
  Signature ours;
};

// Takes passes of a collective, one after another: a plan, its buffers and a cursor. It can stop at
// any wait and go on later, on any thread. It keeps its memory, so a repeated call allocates
// nothing.
class Strand {
 public:
  // `number` picks its channels. `largest_chunk` is that of any plan that it will run.
  Strand(Mailbox& mailbox, const Kernels& kernels, int number, std::size_t largest_chunk);

  // For all the passes.
  void start(const Call& call, const Shape& shape, const Plan& plan, Signature signature) {
    plan_ = &plan;
    signature_ = signature;
    in_place_ = shape.in_place;
    streams_ = stores_for(shape.out_bytes) == Stores::streamed;
    hook_ = nullptr;
    crew_ = nullptr;
    delivers_ = hook_works_ = has_window_ = false;
    position_ = 0;
    move_ = plan.moves.data();
    buffers_.lay_out(call, shape, plan.slices);
    limit_ = buffers_.longest_slice();
    pace_ = chunk_ = plan.chunk;
    if (plan.uses_scratch) lay_out_scratch();
  }
  // After `start`, for a large call.
  void share_with(Crew& crew);
  // After `start`, for a fused call.
  void attach(Hook& hook, const Hook::Wiring& wiring);
  // After `start`: only for every `period`th pass over that range of each slice.
  void restrict(std::size_t from, std::size_t to, int period, int path) {
    position_ = from;
    limit_ = to;
    pace_ = period * chunk_;
    path_ = path;
  }
  std::size_t longest_slice() const { return buffers_.longest_slice(); }
  // Whether the call has completed. Throws `Disagreement` or `Broken` rather than use wrong data.
  bool advance(Patience& patience) {
    const bool plain =
        plan_->is_plain && !buffers_.is_uneven() && hook_ == nullptr && crew_ == nullptr;
    return plain ? advance<true>(patience) : advance<false>(patience);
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
  bool advance(Patience& patience);
  template <bool plain, class Visit>
  void for_each_chunk(const Move& move, Visit visit) const;
  template <bool plain>
  std::byte* chunk(Place place, int slice) const;
  template <bool plain>
  Signature signature_of(const Move& move) const;
  template <bool plain>
  int send(const Move& move, std::size_t bytes, Patience& patience);
  template <bool plain>
  int send_remote(const Move& move, Patience& patience);
  template <bool plain>
  int write(const Move& move, std::size_t bytes, Patience& patience);
  template <bool plain>
  bool may_lend(const Move& move) const;
  Refill plan_refill(const Move& move, std::size_t bytes);
  template <bool plain>
  void combine(const Move& move, Refill refill);
  void combine_partials(const Move& move);
  std::size_t source_bytes(const Move& move, int position, std::size_t element_bytes) const;
  void deliver(const Move& move, int slice, const std::byte* from, std::size_t length,
               Refill refill);
  template <bool plain>
  void copy(const std::byte* from, std::byte* to, std::size_t bytes, Stores stores,
            Refill refill = {});
  // A hook chooses its own stores.
  void finish_streaming() const {
    if (streams_ || delivers_) kernels_.finish_streaming();
  }
  bool has_input();
  void lay_out_scratch();
  bool stop(const Move* move, int peer);

  Lane lane_;
  const Kernels& kernels_;
  int size_;
  bool leads_;  // Its first pass sends even what is empty, so that every signature is checked.

  const Plan* plan_ = nullptr;
  Signature signature_{};
  Buffers buffers_;
  bool in_place_ = false;
  bool streams_ = false;
  Crew* crew_ = nullptr;
  Hook* hook_ = nullptr;
  bool delivers_ = false;
  bool hook_works_ = false;  // So the next pass's input may not exist yet.
  bool has_window_ = false;  // The output is not kept, and lies behind the scratch for one pass.
  std::byte* scratch_start_ = nullptr;
  std::size_t scratch_stride_ = 0;

  std::size_t position_ = 0;  // Of this pass's chunk in each slice.
  std::size_t limit_ = 0;
  std::size_t chunk_ = 0;
  std::size_t pace_ = 0;
  int path_ = 0;
  const Move* move_ = nullptr;
  int waits_for_ = nobody;
  std::uint64_t steps_taken_ = 0;

  std::vector<const std::byte*> sources_;
  std::vector<std::byte*> refilled_;  // By peer: a block that already holds its next message.
  std::vector<iovec> pieces_;
  std::vector<std::byte> scratch_;
};

}  // namespace shoal::detail
