// The chart of `shoal bench --plot`.
#pragma once

#include <span>
#include <string>

#include "bench/cases.hpp"

namespace shoal::cli {

// Refuses cases that would make an empty chart, or too crowded a one.
void check_drawable(std::span<const Case> cases);

// Returns an SVG of time and of bandwidth against size. One series is drawn both out of place and
// in place, and several only out of place.
std::string draw_chart(std::span<const Result> results, const std::string& subtitle);

}  // namespace shoal::cli
