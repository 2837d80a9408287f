// Runs and checks the grid's collectives on any library, so that all are timed by the same code.
#pragma once

#include <cstdlib>
#include <span>

#include "../harness/worker.hpp"

namespace grid {

// In the order of COLLECTIVES in jobs.py.
enum class Collective : std::int64_t {
  all_reduce,
  all_gather,
  reduce_scatter,
  all_to_all,
  broadcast,
  new_group,  // Makes a group of all ranks, all-reduces in it, and destroys it.
};

// Small integers, so that sums are exact in any order.
inline float value(int rank, std::size_t index, int call) {
  return static_cast<float>(((static_cast<int>(index) + call) & 0xffff) + 7 * rank);
}

// The element at `offset` in the part of the output that has the number `sender`.
inline float expected(Collective collective, int rank, int ranks, std::size_t part, int sender,
                      std::size_t offset, int call) {
  const auto sum_at = [&](std::size_t at) {
    float sum = 0;
    for (int peer = 0; peer < ranks; ++peer) sum += value(peer, at, call);
    return sum;
  };
  const std::size_t own = static_cast<std::size_t>(rank) * part;
  const std::size_t index = static_cast<std::size_t>(sender) * part + offset;
  switch (collective) {
    case Collective::new_group:
    case Collective::all_reduce: return sum_at(index);
    case Collective::all_gather: return value(sender, offset, call);
    case Collective::reduce_scatter: return sum_at(own + index);
    case Collective::all_to_all: return value(sender, own + offset, call);
    case Collective::broadcast: break;
  }
  return value(0, index, call);
}

template <class Library>
void call_once(Library& library, Collective collective, std::span<float> in, std::span<float> out) {
  switch (collective) {
    case Collective::all_reduce: return library.all_reduce(in, out);
    case Collective::all_gather: return library.all_gather(in, out);
    case Collective::reduce_scatter: return library.reduce_scatter(in, out);
    case Collective::all_to_all: return library.all_to_all(in, out);
    case Collective::broadcast: return library.broadcast(out);
    case Collective::new_group: return library.all_reduce_in_new_group(in, out);
  }
}

template <class Library>
harness::Reply sample(Library& library, const harness::SampleRequest& request, float* input,
                      float* output) {
  const int rank = library.rank();
  const int ranks = library.size();
  const auto collective = static_cast<Collective>(request.operation);
  const std::size_t whole = static_cast<std::size_t>(request.bytes) / sizeof(float);
  const std::size_t part = whole / static_cast<std::size_t>(ranks);
  const std::span in(input, collective == Collective::all_gather ? part : whole);
  const std::span out(output, collective == Collective::reduce_scatter ? part : whole);
  const std::span fresh =
      collective != Collective::broadcast ? in : out.first(rank == 0 ? whole : 0);

  const auto refresh = [&](int call) {
    for (std::size_t i = 0; i < fresh.size(); ++i) fresh[i] = value(rank, i, call);
  };
  const auto call = [&] { call_once(library, collective, in, out); };
  harness::Reply reply{harness::mean_seconds(library, request, refresh, call), 0};
  std::span<const float> rest = out;
  for (int sender = 0; !rest.empty(); ++sender, rest = rest.subspan(part)) {
    for (std::size_t i = 0; i < part; ++i) {
      const float right = expected(collective, rank, ranks, part, sender, i, 0);
      reply.wrong_elements += rest[i] != right ? 1 : 0;
    }
  }
  return reply;
}

// Both buffers hold `largest_bytes`.
template <class Library>
void serve(Library& library, const std::string& socket_path, float* input, float* output) {
  harness::serve_requests(socket_path, [&](const harness::SampleRequest& request) {
    return sample(library, request, input, output);
  });
}

// With buffers from the ordinary heap, aligned as PyTorch aligns its tensors.
template <class Library>
void serve(Library& library, const std::string& socket_path) {
  auto* input = static_cast<float*>(std::aligned_alloc(64, harness::largest_bytes));
  auto* output = static_cast<float*>(std::aligned_alloc(64, harness::largest_bytes));
  serve(library, socket_path, input, output);
  std::free(input);
  std::free(output);
}

}  // namespace grid
