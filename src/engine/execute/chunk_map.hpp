// Where the data of the current pass lies. A plan runs in passes, each over one chunk of every
// slice, which bounds memory and keeps the data in cache. Nothing here reads or writes the data.
#pragma once

#include <algorithm>
#include <bit>

#include "engine/execute/slice_map.hpp"
#include "engine/plan/plan.hpp"
#include "fused/workspace.hpp"

namespace shoal::detail {

// The position in the passes, in bytes from the start of each slice.
struct PassCursor {
  std::size_t position = 0;
  std::size_t limit = 0;
  std::size_t chunk = 0;
  std::size_t stride = 0;  // To the next pass. Longer than `chunk` where runners share the passes.

  // The length of a slice's chunk that starts `ahead` bytes past the cursor.
  [[gnu::always_inline]] std::size_t length(std::size_t slice_bytes, std::size_t ahead = 0) const {
    return rest_of(std::min(slice_bytes, limit), position + ahead, chunk);
  }
};

// `plain` is as in `PlanRunner`.
class ChunkMap {
 public:
  ChunkMap(int rank, int size) : slices_(rank, size) {}

  [[gnu::always_inline]] void start(const Call& call, const CheckedCall& checked,
                                    const Plan& plan) {
    plan_ = &plan;
    output_in_scratch_ = false;
    slices_.lay_out(call, checked, plan.gathers ? 1 : plan.slices);
    pass_ = {0, slices_.longest_slice(), plan.chunk, plan.chunk};
    if (plan.uses_scratch) lay_out_scratch();
  }
  // These four may follow `start`. The last leaves every `period`th pass over a range of bytes.
  void align_slices_to(std::size_t bytes) {
    slices_.align_to(bytes);
    pass_.limit = slices_.longest_slice();
    if (plan_->uses_scratch) lay_out_scratch();
  }
  void widen_for_threads() {
    pass_.stride = pass_.chunk *= plan_->threads;
    if (plan_->uses_scratch) lay_out_scratch();
  }
  void keep_output_in_scratch() {
    output_in_scratch_ = true;
    lay_out_scratch();
  }
  void restrict(std::size_t from, std::size_t to, std::size_t chunk, int period) {
    pass_ = {from, to, chunk, period * chunk};
  }
  // False after the last pass.
  [[gnu::always_inline]] bool next_pass() {
    if (pass_.position + pass_.stride >= pass_.limit) return false;
    pass_.position += pass_.stride;
    return true;
  }

  const Plan& plan() const { return *plan_; }
  const SliceMap& slices() const { return slices_; }
  const PassCursor& pass() const { return pass_; }
  // Whether the call has no output buffer, so that each chunk of output lasts for only one pass.
  bool output_in_scratch() const { return output_in_scratch_; }

  template <bool plain>
  [[gnu::always_inline]] std::byte* chunk(BufferKind buffer, int slice) const {
    if (buffer == BufferKind::scratch) return scratch_.data() + slice * slot_bytes_;
    if (!plain && output_in_scratch_ && buffer == BufferKind::output) {
      return scratch_.data() + (plan_->slices + slice) * slot_bytes_;
    }
    return slices_.start_of<plain>(buffer, slice) + pass_.position;
  }
  // Calls `visit(slice, bytes)` for each of the step's chunks that is not empty. A send of partial
  // results gets their wider length, but a write always gets that of the elements.
  template <bool plain, class Visit>
  [[gnu::always_inline]] void for_each_chunk(const LoweredStep& step, Visit visit) const {
    for (int i = 0; i < (plain ? 1 : step.slices.count); ++i) {
      const int slice = plain ? step.slices.first : step.slices.at(i, plan_->slices);
      const int of_data = !plain && plan_->gathers ? 0 : slice;
      const std::size_t length = pass_.length(slices_.bytes_of<plain>(step.buffer, of_data));
      if (length != 0) visit(slice, !plain && step.sends_partial ? length * plan_->width : length);
    }
  }
  // How many bytes a write's source holds for `bytes` of elements.
  std::size_t source_bytes(const LoweredStep& step, int position, std::size_t bytes) const {
    const bool partial = !step.partial_sources.empty() && step.partial_sources[position] != 0;
    return partial ? bytes * plan_->width : bytes;
  }

 private:
  [[gnu::noinline]] void lay_out_scratch() {
    slot_bytes_ = whole_lines(std::min(slices_.longest_slice(), pass_.chunk) * plan_->width);
    scratch_.reserve(std::bit_ceil(slot_bytes_ * plan_->slices * (output_in_scratch_ ? 2 : 1)));
  }

  const Plan* plan_ = nullptr;
  SliceMap slices_;
  PassCursor pass_;
  bool output_in_scratch_ = false;
  Workspace<std::byte> scratch_;  // One slot for each slice, and a second for `output_in_scratch`.
  std::size_t slot_bytes_ = 0;
};

}  // namespace shoal::detail
