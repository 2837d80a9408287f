#include "call/extents.hpp"

#include <algorithm>

namespace shoal::detail {

void find_extents(const Call& call, const CheckedCall& checked, int rank,
                  std::span<Extent> extents) {
  const CollectiveTraits& traits = traits_of(call.collective);
  const auto fill = [&](std::span<Extent> half, BufferTraits buffer, Parts parts,
                        std::size_t bytes) {
    if (!buffer.has_all_parts) {
      std::ranges::fill(half, Extent{});
      half[has_parts(call.collective) ? rank : 0] = {0, bytes};
    } else if (traits.is_uneven) {
      const std::size_t element = size_of(call.in.type);
      parts.for_each([&](std::size_t owner, std::size_t offset, std::size_t count) {
        half[owner] = {offset * element, count * element};
      });
    } else {
      const std::size_t part = bytes / half.size();
      for (std::size_t owner = 0; owner < half.size(); ++owner) half[owner] = {owner * part, part};
    }
  };
  fill(extents.first(extents.size() / 2), traits.input, call.in_parts, checked.in_bytes);
  fill(extents.last(extents.size() / 2), traits.output, call.out_parts, checked.out_bytes);
}

}  // namespace shoal::detail
