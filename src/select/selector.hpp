// Chooses the algorithm for a call: the quickest by the cost model, among those that are allowed.
#pragma once

#include <bit>
#include <cstddef>
#include <string_view>
#include <vector>

#include "algorithms/preference.hpp"
#include "select/cost.hpp"

namespace shoal::detail {

// Sizes from one power of two up to the next share a choice, which is made for the lower one.
inline constexpr int size_class_count = 65;
constexpr int size_class(std::size_t bytes) { return static_cast<int>(std::bit_width(bytes)); }
constexpr std::size_t class_bytes(int size_class) {
  return size_class == 0 ? 0 : std::size_t{1} << (size_class - 1);
}

struct Candidate {
  const Algorithm* algorithm;
  int rounds;
  int slices;
  Cost cost;
  std::string_view excluded;  // Why it may not be chosen, or empty.
  bool applies = true;        // If not, it has no schedule here, and so no cost.
};

// Whether the algorithms that are excluded get a price too.
enum class Pricing : bool { all, allowed };

// Prices the algorithms of one collective, in the order of `algorithms_for`. Ranks must choose
// alike, so no result depends on the calling thread's floating-point mode. `needs_order` and
// `width` are as in base/partials.hpp.
std::vector<Candidate> candidates_for(Collective collective, const Topology& topology,
                                      int size_class, bool needs_order,
                                      const Preference& preference, int width = 0,
                                      Pricing pricing = Pricing::all);

// The position of the quickest that is not excluded.
std::size_t best_of(const std::vector<Candidate>& candidates);

}  // namespace shoal::detail
