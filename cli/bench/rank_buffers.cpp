#include "bench/rank_buffers.hpp"

#include "bench/reference.hpp"

namespace shoal::cli {
namespace {

using C = Collective;

// A buffer cut into a part for each rank. Uneven parts go 1 : 2 : 3 : 1 : 2 : 3 and so on.
struct Partition {
  std::size_t weight_before(int part) const {
    return uneven ? part / 3 * 6 + part % 3 * (part % 3 + 1) / 2 : part;
  }
  std::size_t start(int part) const { return whole * weight_before(part) / weight_before(ranks); }
  std::size_t count(int part) const { return start(part + 1) - start(part); }

  // Rank r's all-to-all buffers begin with part r, so that two ranks send each other equal counts.
  std::size_t count_between(int a, int b) const { return count((a + b) % ranks); }
  std::size_t start_in(int rank, int peer) const {
    const std::size_t rotated = start((rank + peer) % ranks);
    return rotated + (rank + peer >= ranks ? whole : 0) - start(rank);
  }

  std::size_t whole;
  int ranks;
  bool uneven;
};

}  // namespace

RankBuffers::RankBuffers(const Case& what, int rank, int ranks) {
  const C collective = what.series.collective;
  const bool uneven = traits_of(collective).is_uneven;
  const Partition parts{what.whole, ranks, uneven};
  const auto is_used = [&](BufferTraits buffer) {
    return buffer.use != BufferTraits::Use::on_root || rank == bench_root;
  };
  const bool has_output = is_used(traits_of(collective).output);
  in_count = is_used(traits_of(collective).input) ? what.whole : 0;

  switch (collective) {
    case C::all_reduce:
    case C::reduce:
      if (has_output) expected = {{Reference::reduced, 0, what.whole}};
      break;
    case C::broadcast: expected = {{bench_root, 0, what.whole}}; break;
    case C::all_gather:
    case C::all_gather_v:
    case C::gather:
      in_count = parts.count(rank);
      in_offset = parts.start(rank);
      for (int peer = 0; peer < ranks && has_output; ++peer) {
        expected.push_back({peer, 0, parts.count(peer)});
        if (uneven) out_parts.push_back(parts.count(peer));
      }
      break;
    case C::reduce_scatter:
    case C::reduce_scatter_v:
      out_offset = parts.start(rank);
      expected = {{Reference::reduced, parts.start(rank), parts.count(rank)}};
      for (int peer = 0; peer < ranks && uneven; ++peer) in_parts.push_back(parts.count(peer));
      break;
    case C::scatter:
      out_offset = parts.start(rank);
      expected = {{bench_root, parts.start(rank), parts.count(rank)}};
      break;
    case C::all_to_all:
    case C::all_to_all_v:
      for (int peer = 0; peer < ranks; ++peer) {
        expected.push_back({peer, parts.start_in(peer, rank), parts.count_between(peer, rank)});
        if (uneven) in_parts.push_back(parts.count_between(peer, rank));
      }
      out_parts = in_parts;
      break;
    case C::send:
    case C::recv: expected = {{(rank + ranks - 1) % ranks, 0, what.whole}}; break;
    case C::barrier: break;
  }
  for (const ExpectedRange& range : expected) out_count += range.count;
}

}  // namespace shoal::cli
