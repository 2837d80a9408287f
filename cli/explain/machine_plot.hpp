// The part of `shoal explain --plot` that shows a machine's levels.
#pragma once

#include "explain/report.hpp"
#include "support/svg.hpp"

namespace shoal::cli {

// A row of boxes for each level, a box for each domain, and what crosses between them. The rows
// start below `top`, and their labels end at `left`. Returns the bottom of the last.
double draw_levels(Svg& svg, const ExplainReport& report, double left, double top, double width);

}  // namespace shoal::cli
