// The collectives, written once for blocking calls, asynchronous calls and streams.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "shoal/fused.hpp"
#include "shoal/types.hpp"

namespace shoal {

inline constexpr int any_source = -1;

/// Each rank's part of a buffer, in elements. Without offsets the parts lie end to end.
/// The arrays may be reused as soon as the call returns, even an asynchronous one.
struct Parts {
  Parts() = default;
  Parts(std::span<const std::size_t> counts, std::span<const std::size_t> offsets = {})
      : counts(counts), offsets(offsets) {}
  Parts(const std::vector<std::size_t>& counts) : counts(counts) {}

  /// Calls `visit(rank, offset, count)` for each part in turn.
  template <class Visit>
  void for_each(Visit visit) const {
    std::size_t end = 0;
    for (std::size_t rank = 0; rank < counts.size(); end += counts[rank++]) {
      visit(rank, offsets.empty() ? end : offsets[rank], counts[rank]);
    }
  }

  std::span<const std::size_t> counts;
  std::span<const std::size_t> offsets;
};

/// One call as data. The methods of `Calls` fill it in.
struct Call {
  Collective collective = Collective::barrier;
  Input in{};
  Output out{};
  Reduce op = Reduce::sum;
  int peer = 0;  ///< The root, the destination or the source.
  int tag = 0;
  int* source = nullptr;
  Parts in_parts{};
  Parts out_parts{};
  /// Like the parts, it may be reused as soon as the call returns.
  const Fusion* fusion = nullptr;
  /// A receive into host memory also takes a shorter message, and keeps the rest of `out`.
  bool takes_fewer = false;
  Quantization quantization = Quantization::none;  ///< Only for a plain `all_reduce`.
};

/// A `Call` with its own copies of the parts and the fusion, for running after its maker has
/// returned. The buffers are not copied.
class OwnedCall {
 public:
  OwnedCall() = default;
  explicit OwnedCall(const Call& call) { assign(call); }

  /// Reuses the memory of the call that it held. A plain, even call needs none.
  void assign(const Call& call) {
    call_ = call;
    if (call.fusion == nullptr && !traits_of(call.collective).is_uneven) return;
    if (!copies_) copies_ = std::make_unique<Copies>();
    if (call.fusion != nullptr) call_.fusion = &(copies_->fusion = *call.fusion);
    std::vector<std::size_t>* copy = copies_->arrays;
    for (Parts* parts : {&call_.in_parts, &call_.out_parts}) {
      for (std::span<const std::size_t>* array : {&parts->counts, &parts->offsets}) {
        copy->assign(array->begin(), array->end());
        *array = *copy++;
      }
    }
  }

  const Call& operator*() const { return call_; }
  const Call* operator->() const { return &call_; }

 private:
  struct Copies {
    std::vector<std::size_t> arrays[4];
    Fusion fusion;
  };

  Call call_;
  std::unique_ptr<Copies> copies_;  // On the heap, so that a move leaves the call's pointers valid.
};

/// Every rank of a communicator makes the same collectives in the same order, with the same type,
/// counts, operator and root. Buffers belong to the call until it has completed. They may not
/// overlap, except in the one way that each call names as "in place".
template <class Runner>
class Calls {
 public:
  /// In place: `in` is `out`.
  auto all_reduce(Input in, Output out, Reduce op = Reduce::sum) const {
    return submit(Collective::all_reduce, in, out, op);
  }
  /// The same, but between hosts the values travel as 8-bit codes, with a scale for every 128. That
  /// adds an error, which docs/clusters.md bounds. All ranks still get the same bits. For the `sum`
  /// and `avg` of float16, bfloat16 and float32. In one host, and in the reproducible mode, nothing
  /// is quantised.
  auto all_reduce(Input in, Output out, Reduce op, Quantization format) const {
    return submit({.collective = Collective::all_reduce,
                   .in = in,
                   .out = out,
                   .op = op,
                   .quantization = format});
  }
  /// Only the root's `out` is used. In place: `in` is `out`.
  auto reduce(Input in, Output out, int root, Reduce op = Reduce::sum) const {
    return submit(Collective::reduce, in, out, op, root);
  }
  auto broadcast(Output data, int root) const { return broadcast(data, data, root); }
  /// Only the root's `in` is used.
  auto broadcast(Input in, Output out, int root) const {
    return submit(Collective::broadcast, in, out, Reduce::sum, root);
  }
  /// In place: `part` is this rank's part of `whole`.
  auto all_gather(Input part, Output whole) const {
    return submit(Collective::all_gather, part, whole);
  }
  /// In place: `part` is this rank's part of `whole`.
  auto reduce_scatter(Input whole, Output part, Reduce op = Reduce::sum) const {
    return submit(Collective::reduce_scatter, whole, part, op);
  }
  /// Only the root's `whole` is used. In place: `part` is the root's part of it.
  auto gather(Input part, Output whole, int root) const {
    return submit(Collective::gather, part, whole, Reduce::sum, root);
  }
  /// Only the root's `whole` is used. In place: `part` is the root's part of it.
  auto scatter(Input whole, Output part, int root) const {
    return submit(Collective::scatter, whole, part, Reduce::sum, root);
  }
  /// Part j of `in` becomes this rank's part of rank j's `out`. In place: `in` is `out`.
  auto all_to_all(Input in, Output out) const { return submit(Collective::all_to_all, in, out); }
  auto barrier() const { return submit(Collective::barrier, {}, {}); }

  /// In place: `part` is this rank's part of `whole`.
  auto all_gather_v(Input part, Output whole, Parts parts) const {
    return submit(
        {.collective = Collective::all_gather_v, .in = part, .out = whole, .out_parts = parts});
  }
  /// In place: `part` is this rank's part of `whole`.
  auto reduce_scatter_v(Input whole, Parts parts, Output part, Reduce op = Reduce::sum) const {
    return submit({.collective = Collective::reduce_scatter_v,
                   .in = whole,
                   .out = part,
                   .op = op,
                   .in_parts = parts});
  }
  /// In place: `in` is `out`, with the same parts.
  auto all_to_all_v(Input in, Parts in_parts, Output out, Parts out_parts) const {
    return submit({.collective = Collective::all_to_all_v,
                   .in = in,
                   .out = out,
                   .in_parts = in_parts,
                   .out_parts = out_parts});
  }

  /// Completes when `data` may be reused, which over 64 KiB may take the matching `recv`.
  /// Messages with one source, destination and tag arrive in order, apart from the collectives.
  auto send(Input data, int to, int tag = 0) const {
    return submit({.collective = Collective::send, .in = data, .peer = to, .tag = tag});
  }
  /// The type and count must be the sender's. `from` may be `any_source`; `*source` gets the
  /// sender, and so must live as long as `data`.
  auto recv(Output data, int from, int tag = 0, int* source = nullptr) const {
    return submit(
        {.collective = Collective::recv, .out = data, .peer = from, .tag = tag, .source = source});
  }

  /// `sum = all_gather(part) + addend`, each piece being added as it arrives. Unless `gathered` is
  /// empty, it gets the all-gather too. In place: `sum` is `addend`, and `part` is this rank's part
  /// of `gathered`.
  auto all_gather_add(Input part, Input addend, Output sum, Output gathered = {}) const {
    return fuse(Collective::all_gather, part, sum, AddArguments{addend, gathered});
  }
  /// `sum = all_reduce(in) + residual`, and `out = sum / sqrt(mean(sum^2) + epsilon) * weight` for
  /// each row, which is as long as `weight`. `sum` may be empty. For float16, bfloat16 and float32.
  /// In place: `out` and `sum` may each be `in` or `residual`.
  auto all_reduce_add_rms_norm(Input in, Input residual, Input weight, float epsilon, Output out,
                               Output sum = {}) const {
    return fuse(Collective::all_reduce, in, out,
                AddRmsNormArguments{residual, weight, epsilon, sum});
  }
  /// `out = all_gather(left) x right + bias`, which has `size() * rows` rows. Unless `gathered` is
  /// empty, it gets the all-gather too. In place: `left` is this rank's part of `gathered`.
  auto all_gather_matmul(const Matmul& matmul, Output out, Output gathered = {}) const {
    return fuse(Collective::all_gather, matmul, out, gathered);
  }
  /// This rank's `rows / size()` rows of the sum of all ranks' products, each with its own bias.
  auto matmul_reduce_scatter(const Matmul& matmul, Output part) const {
    return fuse(Collective::reduce_scatter, matmul, part);
  }
  /// The sum of all ranks' products, each with its own bias.
  auto matmul_all_reduce(const Matmul& matmul, Output out) const {
    return fuse(Collective::all_reduce, matmul, out);
  }

  // The next three serve a mixture of experts. Ranks check their arguments together, when the call
  // starts. If any rank's are bad, or they disagree, the call ends with the same error on every
  // rank. It has then written no buffer, and the communicator stays usable, unless a stream skips
  // its later calls after that error.

  /// Works out the `routing` of all ranks' tokens.
  auto route(const ExpertChoices& choices, const Experts& experts, Routing& routing) const {
    return fuse(Collective::all_to_all_v, choices.ids, {},
                RouteArguments{choices, experts, routing = Routing()});
  }
  /// Copies each token, a row of `hidden` floats, to the rows of the experts that it chose. `rows`
  /// needs room for `routing.rows()`, and the rest of it is kept. The `route` need only have been
  /// made earlier, and need not have completed.
  auto dispatch(const Routing& routing, Input tokens, Output rows, std::size_t hidden,
                const RowQuantization& quantization = {}) const {
    return fuse(Collective::all_to_all_v, tokens, rows,
                DispatchArguments{routing, hidden, quantization});
  }
  /// The way back: `out[t] = addend[t] + sum over k of weights[t, k] * the row for (t, k)`, plus
  /// the shared experts' rows. It is summed in float32 and rounded once. `weights` is float32, or
  /// empty for ones. `addend` is float32 or of the rows' type, and may be empty. `rows` may have
  /// more than `routing.rows()`. In place: `addend` is `out`.
  auto combine(const Routing& routing, Input rows, Input weights, Output out, std::size_t hidden,
               Input addend = {}) const {
    return fuse(Collective::all_to_all_v, rows, out,
                CombineArguments{routing, hidden, weights, addend});
  }

 private:
  auto submit(const Call& call) const { return static_cast<const Runner*>(this)->run(call); }
  // With every field spelt out. Otherwise GCC clears the whole first, which slows a small call.
  auto submit(Collective collective, Input in, Output out, Reduce op = Reduce::sum,
              int root = 0) const {
    const std::span<const std::size_t> none;
    return submit({collective, in, out, op, root, 0, nullptr, {none, none}, {none, none}, nullptr});
  }
  auto fuse(Collective collective, Input in, Output out, const Fusion& fusion) const {
    return submit({.collective = collective, .in = in, .out = out, .fusion = &fusion});
  }
  auto fuse(Collective collective, const Matmul& matmul, Output out, Output gathered = {}) const {
    return fuse(collective, matmul.left, out, MatmulArguments{matmul, gathered});
  }
};

/// Sends and receives that start together, so that none can block another. It only lists them, and
/// may be run many times. Their buffers must outlive each run; the batch itself need not.
class Batch {
 public:
  Batch& send(Input data, int to, int tag = 0) {
    calls_.push_back({.collective = Collective::send, .in = data, .peer = to, .tag = tag});
    return *this;
  }
  Batch& recv(Output data, int from, int tag = 0, int* source = nullptr) {
    calls_.push_back(
        {.collective = Collective::recv, .out = data, .peer = from, .tag = tag, .source = source});
    return *this;
  }
  std::span<const Call> calls() const { return calls_; }

 private:
  std::vector<Call> calls_;
};

}  // namespace shoal
