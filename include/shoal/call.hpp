// The collectives, written once for blocking calls, asynchronous calls and streams.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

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

  /// Completes when `data` may be reused, which for a large message takes the matching `recv`.
  /// Messages with one source, destination and tag arrive in order, apart from the collectives.
  auto send(Input data, int to, int tag = 0) const {
    return submit({.collective = Collective::send, .in = data, .peer = to, .tag = tag});
  }
  /// The type and count must be the sender's. `from` may be `any_source`; `*source` gets the
  /// sender.
  auto recv(Output data, int from, int tag = 0, int* source = nullptr) const {
    return submit(
        {.collective = Collective::recv, .out = data, .peer = from, .tag = tag, .source = source});
  }

 private:
  auto submit(const Call& call) const { return static_cast<const Runner*>(this)->run(call); }
  // With every field spelt out. Otherwise GCC clears the whole first, which slows a small call.
  auto submit(Collective collective, Input in, Output out, Reduce op = Reduce::sum,
              int root = 0) const {
    const std::span<const std::size_t> none;
    return submit({collective, in, out, op, root, 0, nullptr, {none, none}, {none, none}});
  }
};

/// Sends and receives that start together, so that none can block another.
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
