#include "engine/execute/slice_map.hpp"

namespace shoal::detail {

void SliceMap::lay_out_uneven(const Call& call, const CheckedCall& checked) {
  extents_.resize(2 * static_cast<std::size_t>(size_));
  type_ = call.in.type;
  find_extents(call, checked, rank_, extents_);
  for (const Extent& each : extents_) longest_ = std::max(longest_, each.bytes);
}

}  // namespace shoal::detail
