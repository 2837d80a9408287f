#include "explain/machine_plot.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <iterator>
#include <vector>

#include "text.hpp"

namespace shoal::cli {
namespace {

constexpr double row_pitch = 26;
constexpr double box_height = 20;
constexpr double counts_width = 230;
constexpr double narrowest_box = 1.5;
constexpr const char* fills[] = {"#dde3ea", "#c6d4e3", "#adc4dc", "#93b3d3"};

// How many ranks each domain has. Domains are numbered in the order of their parents.
std::vector<int> sizes_of(const Explanation::Level& level) {
  std::vector<int> sizes(level.count, level.domains.empty() ? 1 : 0);
  for (const int domain : level.domains) ++sizes[domain];
  return sizes;
}

void draw_boxes(Svg& svg, const Explanation::Level& level, const char* fill, double x, double y,
                double per_rank) {
  const std::vector<int> sizes = sizes_of(level);
  for (std::size_t domain = 0; domain < sizes.size(); ++domain) {
    const double width = per_rank * sizes[domain];
    const double gap = std::min(2.0, width / 3);
    svg.rect(x + gap / 2, y, width - gap, box_height, {.css_class = "domain", .fill = fill});
    if (!level.domains.empty() &&
        width >= 5 + 6 * static_cast<double>(std::to_string(domain).size())) {
      svg.text(x + width / 2, y + 14, std::to_string(domain),
               {.font_size = 10, .anchor = "middle"});
    }
    x += width;
  }
}

}  // namespace

double draw_levels(Svg& svg, const ExplainReport& report, double left, double top, double width) {
  const Explanation& explanation = report.explanation;
  const double boxes_width = width - counts_width;
  const double messages_x = left + width - 100;
  if (explanation.levels_are_counted) {
    svg.text(messages_x, top, "messages between", {.anchor = "end", .bold = true});
    if (report.has_data()) svg.text(left + width, top, "bytes", {.anchor = "end", .bold = true});
  }
  double y = top + 10;
  std::size_t row = 0;
  for (const Explanation::Level& level : explanation.levels) {
    const char* fill = fills[std::min(row++, std::size(fills) - 1)];
    svg.text(left - 16, y + 14.5, counted(level.count, level.name), {.anchor = "end"});
    if (boxes_width / level.count < narrowest_box) {
      svg.rect(left, y, boxes_width, box_height, {.fill = fill});
    } else {
      draw_boxes(svg, level, fill, left, y, boxes_width / explanation.ranks);
    }
    if (explanation.levels_are_counted) {
      svg.text(messages_x, y + 14.5, fmt::format("{:.0f}", level.messages), {.anchor = "end"});
      if (report.has_data()) {
        svg.text(left + width, y + 14.5, format_size(level.bytes), {.anchor = "end"});
      }
    }
    y += row_pitch;
  }
  return y;
}

}  // namespace shoal::cli
