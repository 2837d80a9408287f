#include "engine/execute/slice_map.hpp"

namespace shoal::detail {

void SliceMap::lay_out_uneven(const Call& call, const CheckedCall& checked) {
  extents_.resize(2 * static_cast<std::size_t>(size_));
  type_ = call.in.type;
  const std::size_t element = size_of(type_);
  const auto fill = [&](Extent* extents, bool has_all_parts, Parts parts, std::size_t bytes) {
    extents[rank_] = {0, bytes};
    std::size_t end = 0;
    for (int rank = 0; has_all_parts && rank < size_; ++rank) {
      extents[rank] = {parts.offsets.empty() ? end : parts.offsets[rank] * element,
                       parts.counts[rank] * element};
      end += extents[rank].bytes;
      longest_ = std::max(longest_, extents[rank].bytes);
    }
  };
  fill(extents_.data(), call.collective != Collective::all_gather_v, call.in_parts, checked.in_bytes);
  fill(&extents_[size_], call.collective != Collective::reduce_scatter_v, call.out_parts,
       checked.out_bytes);
}

}  // namespace shoal::detail
