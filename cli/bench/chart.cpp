#include "bench/chart.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "errors.hpp"
#include "support/svg.hpp"
#include "text.hpp"

namespace shoal::cli {
namespace {

// Okabe and Ito's colours, which colour-blind readers can tell apart. Later lines are dashed.
constexpr std::array<const char*, 7> colours = {"#0072b2", "#d55e00", "#009e73", "#cc79a7",
                                                "#e69f00", "#56b4e9", "#333333"};
constexpr std::size_t max_curves = 2 * colours.size();

constexpr double page_width = 980;
constexpr double panel_top = 96;
constexpr double panel_width = 400;
constexpr double panel_height = 280;
constexpr double panel_bottom = panel_top + panel_height;
constexpr std::array<double, 2> panel_lefts = {70, 550};
constexpr double legend_top = panel_bottom + 68;
constexpr double legend_row_height = 20;
constexpr std::size_t legend_columns = 4;

struct Point {
  double bytes;
  double seconds;
  double bandwidth;
};

struct Curve {
  std::string name;
  std::vector<Point> points{};
};

struct Tick {
  double value;
  std::string label;
};

struct ChartAxis {
  // From 0 at `low` to 1 at `high`.
  double fraction(double value) const {
    return logarithmic ? std::log(value / low) / std::log(high / low)
                       : (value - low) / (high - low);
  }

  double low;
  double high;
  bool logarithmic;
  std::vector<Tick> ticks{};
};

ChartAxis size_axis(double least, double most) {
  int first = static_cast<int>(std::floor(std::log2(least)));
  int last = static_cast<int>(std::ceil(std::log2(most)));
  if (first == last) first = std::max(0, first - 1), ++last;
  ChartAxis axis{std::exp2(first), std::exp2(last), true};
  // Steps that divide ten put ticks on 1 KiB and 1 MiB.
  const int step = last - first <= 6 ? 1 : last - first <= 14 ? 2 : 5;
  for (int power = first; power <= last; ++power) {
    if (power % step == 0) axis.ticks.push_back({std::exp2(power), format_size(std::exp2(power))});
  }
  return axis;
}

ChartAxis time_axis(double least, double most) {
  constexpr std::array<const char*, 4> units = {"ns", "µs", "ms", "s"};
  const int first = static_cast<int>(std::floor(std::log10(least)));
  const int last = std::max(first + 1, static_cast<int>(std::ceil(std::log10(most))));
  ChartAxis axis{std::pow(10, first), std::pow(10, last), true};
  for (int power = first; power <= last; ++power) {
    const int unit = std::clamp((power + 9) / 3, 0, 3);
    axis.ticks.push_back({std::pow(10, power),
                          fmt::format("{:g} {}", std::pow(10, power + 9 - 3 * unit), units[unit])});
  }
  return axis;
}

ChartAxis bandwidth_axis(double most) {
  const double decade = std::pow(10, std::floor(std::log10(most)));
  const double step = decade * (most / decade < 1.4 ? 0.2
                                : most / decade < 3 ? 0.5
                                : most / decade < 6 ? 1
                                                    : 2);
  const int steps = static_cast<int>(std::ceil(most / step));
  ChartAxis axis{0, steps * step, false};
  for (int i = 0; i <= steps; ++i) axis.ticks.push_back({i * step, fmt::format("{:g}", i * step)});
  return axis;
}

SvgStyle stroke_of(std::size_t curve) {
  return {.fill = "none",
          .stroke = colours[curve % colours.size()],
          .stroke_width = 2,
          .dashes = curve < colours.size() ? "" : "5 3"};
}

void draw_panel(Svg& svg, double left, std::string_view title, const ChartAxis& across,
                const ChartAxis& up, const std::vector<Curve>& curves, double Point::*quantity) {
  const auto x = [&](double bytes) { return left + panel_width * across.fraction(bytes); };
  const auto y = [&](double value) { return panel_bottom - panel_height * up.fraction(value); };
  svg.text(left, panel_top - 14, title, {.font_size = 14, .bold = true});
  std::string grid;
  for (const Tick& tick : across.ticks) {
    grid += fmt::format("M{:.1f} {}v{}", x(tick.value), panel_top, panel_height);
    svg.text(x(tick.value), panel_bottom + 18, tick.label, {.anchor = "middle"});
  }
  for (const Tick& tick : up.ticks) {
    grid += fmt::format("M{} {:.1f}h{}", left, y(tick.value), panel_width);
    svg.text(left - 8, y(tick.value) + 4, tick.label, {.anchor = "end"});
  }
  svg.text(left + panel_width / 2, panel_bottom + 38, "Size", {.anchor = "middle"});
  svg.path(grid, {.stroke = "#e4e4e4"});
  svg.path(fmt::format("M{} {}v{}h{}", left, panel_top, panel_height, panel_width),
           {.fill = "none", .stroke = "#888"});

  for (std::size_t curve = 0; curve < curves.size(); ++curve) {
    std::string corners;
    for (const Point& point : curves[curve].points) {
      corners += fmt::format("{:.1f},{:.1f} ", x(point.bytes), y(point.*quantity));
      svg.circle(x(point.bytes), y(point.*quantity), 2.5, {.fill = stroke_of(curve).stroke});
    }
    svg.polyline(corners, stroke_of(curve));
  }
}

void draw_legend(Svg& svg, const std::vector<Curve>& curves) {
  for (std::size_t curve = 0; curve < curves.size(); ++curve) {
    const std::size_t row = curve / legend_columns;
    const double x = panel_lefts[0] + 220 * static_cast<double>(curve % legend_columns);
    const double y = legend_top + legend_row_height * static_cast<double>(row);
    svg.path(fmt::format("M{} {}h22", x, y - 4), stroke_of(curve));
    svg.text(x + 28, y, curves[curve].name);
  }
}

// Of a series' collective, type and operator, those that all results share make the chart's title,
// and the others make the series' name in the legend.
std::string label_of(const Series& series, std::span<const Result> all, bool shared) {
  std::string label;
  const auto add = [&](auto Series::*field, std::string_view word) {
    const auto same = [&](const Result& each) { return each.what.series.*field == series.*field; };
    if (std::ranges::all_of(all, same) == shared) label.append(label.empty() ? "" : ", ") += word;
  };
  add(&Series::collective, name_of(series.collective));
  add(&Series::type, to_string(series.type));
  if (series.op) add(&Series::op, to_string(*series.op));
  return label;
}

std::vector<Curve> curves_of(std::span<const Result> results, double Timing::*bandwidth) {
  std::vector<Curve> curves;
  const auto add = [&](const std::string& name, const Case& what, const Timing& timing) {
    auto curve = std::ranges::find(curves, name, &Curve::name);
    if (curve == curves.end()) curve = curves.insert(curve, {name});
    const auto bytes = static_cast<double>(what.bytes());
    curve->points.push_back({bytes, std::max(1e-9, timing.seconds), timing.*bandwidth});
  };
  for (const Result& result : results) {
    if (result.what.bytes() == 0) continue;
    const std::string name = label_of(result.what.series, results, false);
    add(name.empty() ? "out of place" : name, result.what, result.out_of_place);
    if (name.empty() && result.in_place) add("in place", result.what, *result.in_place);
  }
  return curves;
}

}  // namespace

void check_drawable(std::span<const Case> cases) {
  std::vector<Series> drawn;
  for (const Case& each : cases) {
    if (each.bytes() > 0 && (drawn.empty() || drawn.back() != each.series)) {
      drawn.push_back(each.series);
    }
  }
  if (drawn.empty()) refuse("--plot draws against size, and these calls move no bytes.");
  if (drawn.size() > max_curves) {
    refuse("--plot draws at most {} lines, not {}. Give `all` for only one choice.", max_curves,
           drawn.size());
  }
}

std::string draw_chart(std::span<const Result> results, const std::string& subtitle) {
  // With one rank, the bus bandwidth is 0.
  const bool bus = results.back().out_of_place.bus_bandwidth > 0;
  const std::vector<Curve> curves =
      curves_of(results, bus ? &Timing::bus_bandwidth : &Timing::algorithm_bandwidth);
  std::vector<Point> all;
  for (const Curve& curve : curves) all.insert(all.end(), curve.points.begin(), curve.points.end());
  const auto [smallest, largest] = std::ranges::minmax(all, {}, &Point::bytes);
  const auto [quickest, slowest] = std::ranges::minmax(all, {}, &Point::seconds);
  const double peak = std::max(1e-6, std::ranges::max(all, {}, &Point::bandwidth).bandwidth);
  const ChartAxis sizes = size_axis(smallest.bytes, largest.bytes);
  const bool one_series = results.front().what.series == results.back().what.series;
  const std::size_t legend_rows = (curves.size() + legend_columns - 1) / legend_columns;

  Svg svg;
  svg.text(panel_lefts[0], 32, "Shoal: " + label_of(results.front().what.series, results, true),
           {.font_size = 18, .bold = true});
  svg.text(panel_lefts[0], 52, subtitle + (one_series ? "" : ", out of place"), {.fill = "#555"});
  draw_panel(svg, panel_lefts[0], "Time of a call", sizes,
             time_axis(quickest.seconds, slowest.seconds), curves, &Point::seconds);
  draw_panel(svg, panel_lefts[1], bus ? "Bus bandwidth (GB/s)" : "Algorithm bandwidth (GB/s)",
             sizes, bandwidth_axis(peak), curves, &Point::bandwidth);
  draw_legend(svg, curves);
  return svg.document(page_width, legend_top + legend_row_height * static_cast<double>(legend_rows),
                      {.fill = "#222", .font = "sans-serif", .font_size = 12});
}

}  // namespace shoal::cli
