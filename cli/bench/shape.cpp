#include "bench/shape.hpp"

#include "bench/reference.hpp"

namespace shoal::cli {
namespace {

using C = Collective;

// A buffer cut into a part for each rank. Uneven parts go 1 : 2 : 3 : 1 : 2 : 3 and so on.
class Cut {
 public:
  Cut(std::size_t whole, int ranks, bool uneven) : whole_(whole), ranks_(ranks), uneven_(uneven) {}

  std::size_t start(int part) const { return whole_ * weight_before(part) / weight_before(ranks_); }
  std::size_t count(int part) const { return start(part + 1) - start(part); }

  // Rank r's all-to-all buffers begin with part r, so that any two ranks exchange equal counts.
  std::size_t count_between(int a, int b) const { return count((a + b) % ranks_); }
  std::size_t start_in(int rank, int peer) const {
    const std::size_t turned = start((rank + peer) % ranks_);
    return turned + (rank + peer >= ranks_ ? whole_ : 0) - start(rank);
  }

 private:
  std::size_t weight_before(int part) const {
    return uneven_ ? part / 3 * 6 + part % 3 * (part % 3 + 1) / 2 : part;
  }

  std::size_t whole_;
  int ranks_;
  bool uneven_;
};

}  // namespace

Shape::Shape(const Case& what, int rank, int ranks) {
  const C collective = what.series.collective;
  const bool uneven = collective == C::all_gather_v || collective == C::reduce_scatter_v ||
                      collective == C::all_to_all_v;
  const Cut cut(what.whole, ranks, uneven);
  const bool is_root = rank == bench_root;
  in_count = what.whole;

  switch (collective) {
    case C::all_reduce:
    case C::reduce:
      if (collective == C::all_reduce || is_root) runs = {{Reference::reduced, 0, what.whole}};
      break;
    case C::broadcast:
      if (!is_root) in_count = 0;
      runs = {{bench_root, 0, what.whole}};
      break;
    case C::all_gather:
    case C::all_gather_v:
    case C::gather:
      in_count = cut.count(rank);
      in_offset = cut.start(rank);
      for (int peer = 0; peer < ranks && (collective != C::gather || is_root); ++peer) {
        runs.push_back({peer, 0, cut.count(peer)});
        if (uneven) out_parts.push_back(cut.count(peer));
      }
      break;
    case C::reduce_scatter:
    case C::reduce_scatter_v:
      out_offset = cut.start(rank);
      runs = {{Reference::reduced, cut.start(rank), cut.count(rank)}};
      for (int peer = 0; peer < ranks && uneven; ++peer) in_parts.push_back(cut.count(peer));
      break;
    case C::scatter:
      if (!is_root) in_count = 0;
      out_offset = cut.start(rank);
      runs = {{bench_root, cut.start(rank), cut.count(rank)}};
      break;
    case C::all_to_all:
    case C::all_to_all_v:
      for (int peer = 0; peer < ranks; ++peer) {
        runs.push_back({peer, cut.start_in(peer, rank), cut.count_between(peer, rank)});
        if (uneven) in_parts.push_back(cut.count_between(peer, rank));
      }
      out_parts = in_parts;
      break;
    case C::send:
    case C::recv: runs = {{(rank + ranks - 1) % ranks, 0, what.whole}}; break;
    case C::barrier: break;
  }
  for (const Run& run : runs) out_count += run.count;
}

}  // namespace shoal::cli
