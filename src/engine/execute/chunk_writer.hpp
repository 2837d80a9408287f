// A runner's copies and reductions, with the choice of kernel, of threads and of cached or streamed
// stores. It never waits, touches a channel or moves the cursor. `plain` is as in `PlanRunner`.
#pragma once

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "base/float_mode.hpp"
#include "base/processor.hpp"
#include "engine/execute/fused_delivery.hpp"
#include "engine/execute/worker_pool.hpp"

namespace shoal::detail {

class ChunkWriter {
 public:
  ChunkWriter(const Kernels& kernels, int ranks)
      : kernels_(kernels), ranks_(ranks), sources_(std::max(ranks, 2)) {}

  [[gnu::always_inline]] void start(const CheckedCall& checked) {
    in_place_ = checked.in_place;
    streams_ = kernels_.stores_for(checked.out_bytes) == Stores::streamed;
    workers_ = nullptr;
    fused_ = {};
  }
  // One of these may follow `start`.
  void use(WorkerPool& workers) { workers_ = &workers; }
  void use(FusedDelivery fused) { fused_ = fused; }

  bool in_place() const { return in_place_; }
  bool has_workers() const { return workers_ != nullptr; }
  const FusedDelivery& fused() const { return fused_; }
  // Whether a result is better forwarded in a copy than by a zero-copy send. A copy lets us stream
  // the result to the output. And between cache domains, a peer that has read the output makes the
  // next call's stores to it several times slower.
  [[gnu::always_inline]] bool forwards_by_copy() const {
    return workers_ == nullptr && ((streams_ && !in_place_) || has_cache_domains());
  }

  // Call it before waiting for the peers, which hides the cost of reading the floating-point mode:
  // a twentieth of a small call.
  template <bool plain>
  [[gnu::always_inline]] ReduceKernel reduce_kernel(const Signature& signature) const {
    const bool is_default = plain && FloatMode::current().is_default();
    const auto& table = is_default ? kernels_.reduce_in_default_mode : kernels_.reduce;
    return table[static_cast<int>(signature.type())][static_cast<int>(signature.op())];
  }
  // Says where a peer's payload lies, for the next write.
  void set_source(int position, const std::byte* payload) { sources_[position] = payload; }
  const std::byte* const* sources() const { return sources_.data(); }

  // Writes the step's chunks, and makes the copy `recv_send` in the same loop.
  template <bool plain>
  [[gnu::always_inline]] void write(const ChunkMap& chunks, const LoweredStep& step,
                                    const Signature& signature, ReduceKernel kernel,
                                    RecvSend recv_send) {
    if (!plain && !step.partial_sources.empty()) return write_partials(chunks, step, signature);
    const bool delivers = !plain && is_delivered(step);
    const bool is_final = step.is_final || (recv_send.to != nullptr &&
                                            chunks.plan().steps[step.paired_send].forwards_result);
    // In place, the lines have just been read, and a streamed store would only evict them.
    const bool streams = streams_ && is_final && !delivers && !(in_place_ && !step.locals.empty());
    const Stores stores = streams ? Stores::streamed : Stores::cached;
    const auto write_chunk = [&](int slice, std::size_t length) __attribute__((always_inline)) {
      std::byte* to = chunks.chunk<plain>(step.buffer, slice);
      const std::byte** sources = add_local_sources<plain>(chunks, step, slice);
      if (step.reduces) {
        const Reduction job{sources, step.source_count, to, length, ranks_, stores, recv_send};
        (!plain && has_workers()) ? workers_->run(kernel, job) : kernel(job);
        if (delivers) deliver(chunks, step, slice, to, length, {});
      } else if (delivers) {
        deliver(chunks, step, slice, sources[0], length, recv_send);
      } else if (sources[0] != to) {
        copy<plain>(sources[0], to, length, stores, recv_send);
      }
      if (plain) return;
      for (const int position : step.peer_positions) sources[position] += length;
    };
    chunks.for_each_chunk<plain>(step, write_chunk);
  }

  template <bool plain>
  [[gnu::always_inline]] void copy(const std::byte* from, std::byte* to, std::size_t bytes,
                                   Stores stores, RecvSend recv_send = {}) {
    if (recv_send.to != nullptr) {
      return kernels_.recv_copy_send({&from, 1, to, bytes, 1, stores, recv_send});
    }
    if (!plain && has_workers()) return workers_->run(nullptr, {&from, 1, to, bytes, 1, stores});
    if (stores == Stores::streamed || bytes >= min_interleaved_bytes)
      return kernels_.copy(from, to, bytes, stores);
    std::memcpy(to, from, bytes);
  }
  // Makes streamed stores visible to other threads. A fused operator may have made some too.
  [[gnu::always_inline]] void finish_streaming() const {
    if (streams_ || fused_.takes_output) kernels_.finish_streaming();
  }

 private:
  bool is_delivered(const LoweredStep& step) const {
    return fused_.takes_output && step.buffer == BufferKind::output;
  }
  template <bool plain>
  [[gnu::always_inline]] const std::byte** add_local_sources(const ChunkMap& chunks,
                                                             const LoweredStep& step, int slice) {
    const std::byte** sources = sources_.data();
    for (const auto& each : step.locals) {
      sources[each.position] =
          chunks.chunk<plain>(each.buffer, !plain && each.slice >= 0 ? each.slice : slice);
    }
    return sources;
  }

  void write_partials(const ChunkMap& chunks, const LoweredStep& step, const Signature& signature) {
    const auto& by_operator = kernels_.reduce_partials[static_cast<int>(signature.type())];
    const PartialKernel kernel = by_operator[static_cast<int>(signature.op())];
    chunks.for_each_chunk<false>(step, [&](int slice, std::size_t length) {
      std::byte* const to = chunks.chunk<false>(step.buffer, slice);
      kernel({add_local_sources<false>(chunks, step, slice), step.partial_sources.data(),
              step.source_count, to, length, ranks_, step.completes});
      if (is_delivered(step)) deliver(chunks, step, slice, to, length, {});
      for (const int position : step.peer_positions) {
        sources_[position] += chunks.source_bytes(step, position, length);
      }
    });
  }

  // A finished chunk that no later step reads goes to the fused operator straight from its source.
  void deliver(const ChunkMap& chunks, const LoweredStep& step, int slice, const std::byte* from,
               std::size_t length, RecvSend recv_send) {
    std::byte* const to = chunks.chunk<false>(BufferKind::output, slice);
    const bool is_last = chunks.plan().last_writes[slice] == &step - chunks.plan().steps.data();
    if (from != to && !(is_last && step.is_final)) {
      copy<true>(from, to, length, Stores::cached, std::exchange(recv_send, {}));
      from = to;
    }
    if (is_last) fused_.deliver(chunks, slice, from, length, recv_send);
  }

  const Kernels& kernels_;
  int ranks_;
  bool in_place_ = false;
  bool streams_ = false;  // The output is too large for the cache.
  WorkerPool* workers_ = nullptr;
  FusedDelivery fused_;
  std::vector<const std::byte*> sources_;
};

}  // namespace shoal::detail
