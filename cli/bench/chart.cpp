#include "bench/chart.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "errors.hpp"
#include "sizes.hpp"

namespace shoal::cli {
namespace {

// Okabe and Ito's colours, which colour-blind readers can tell apart. Later lines are dashed.
constexpr std::array<const char*, 7> colours = {"#0072b2", "#d55e00", "#009e73", "#cc79a7",
                                                "#e69f00", "#56b4e9", "#333333"};
constexpr std::size_t max_lines = 2 * colours.size();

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
  double value;
};

struct Line {
  std::string name;
  std::vector<Point> times{};
  std::vector<Point> bandwidths{};
};

struct Tick {
  double value;
  std::string label;
};

struct Axis {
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

Axis size_axis(double least, double most) {
  int first = static_cast<int>(std::floor(std::log2(least)));
  int last = static_cast<int>(std::ceil(std::log2(most)));
  if (first == last) first = std::max(0, first - 1), ++last;
  Axis axis{std::exp2(first), std::exp2(last), true};
  // Steps that divide ten put ticks on 1 KiB and 1 MiB.
  const int step = last - first <= 6 ? 1 : last - first <= 14 ? 2 : 5;
  for (int power = first; power <= last; ++power) {
    if (power % step == 0) axis.ticks.push_back({std::exp2(power), format_size(std::exp2(power))});
  }
  return axis;
}

Axis time_axis(double least, double most) {
  constexpr std::array<const char*, 4> units = {"ns", "µs", "ms", "s"};
  const int first = static_cast<int>(std::floor(std::log10(least)));
  const int last = std::max(first + 1, static_cast<int>(std::ceil(std::log10(most))));
  Axis axis{std::pow(10, first), std::pow(10, last), true};
  for (int power = first; power <= last; ++power) {
    const int unit = std::clamp((power + 9) / 3, 0, 3);
    axis.ticks.push_back({std::pow(10, power),
                          fmt::format("{:g} {}", std::pow(10, power + 9 - 3 * unit), units[unit])});
  }
  return axis;
}

Axis bandwidth_axis(double most) {
  const double decade = std::pow(10, std::floor(std::log10(most)));
  const double step = decade * (most / decade < 1.4 ? 0.2
                                : most / decade < 3 ? 0.5
                                : most / decade < 6 ? 1
                                                    : 2);
  const int steps = static_cast<int>(std::ceil(most / step));
  Axis axis{0, steps * step, false};
  for (int i = 0; i <= steps; ++i) axis.ticks.push_back({i * step, fmt::format("{:g}", i * step)});
  return axis;
}

std::string text_at(double x, double y, std::string_view text, std::string_view style = "") {
  return fmt::format("<text x='{:.1f}' y='{:.1f}' {}>{}</text>\n", x, y, style, text);
}

std::string stroke_of(std::size_t line) {
  return fmt::format("fill='none' stroke='{}' stroke-width='2' stroke-linejoin='round'{}",
                     colours[line % colours.size()],
                     line < colours.size() ? "" : " stroke-dasharray='5 3'");
}

std::string draw_panel(double left, std::string_view title, const Axis& across, const Axis& up,
                       const std::vector<Line>& lines, std::vector<Point> Line::*points) {
  const auto x = [&](double bytes) { return left + panel_width * across.fraction(bytes); };
  const auto y = [&](double value) { return panel_bottom - panel_height * up.fraction(value); };
  std::string svg = text_at(left, panel_top - 14, title, "font-size='14' font-weight='bold'");
  std::string grid;
  for (const Tick& tick : across.ticks) {
    grid += fmt::format("M{:.1f} {}v{}", x(tick.value), panel_top, panel_height);
    svg += text_at(x(tick.value), panel_bottom + 18, tick.label, "text-anchor='middle'");
  }
  for (const Tick& tick : up.ticks) {
    grid += fmt::format("M{} {:.1f}h{}", left, y(tick.value), panel_width);
    svg += text_at(left - 8, y(tick.value) + 4, tick.label, "text-anchor='end'");
  }
  svg += text_at(left + panel_width / 2, panel_bottom + 38, "Size", "text-anchor='middle'");
  svg += fmt::format("<path d='{}' stroke='#e4e4e4'/>\n", grid);
  svg += fmt::format("<path d='M{} {}v{}h{}' fill='none' stroke='#888'/>\n", left, panel_top,
                     panel_height, panel_width);

  for (std::size_t line = 0; line < lines.size(); ++line) {
    std::string corners;
    for (const Point& point : lines[line].*points) {
      corners += fmt::format("{:.1f},{:.1f} ", x(point.bytes), y(point.value));
      svg += fmt::format("<circle cx='{:.1f}' cy='{:.1f}' r='2.5' fill='{}'/>\n", x(point.bytes),
                         y(point.value), colours[line % colours.size()]);
    }
    svg += fmt::format("<polyline points='{}' {}/>\n", corners, stroke_of(line));
  }
  return svg;
}

std::string draw_legend(const std::vector<Line>& lines) {
  std::string svg;
  for (std::size_t line = 0; line < lines.size(); ++line) {
    const std::size_t row = line / legend_columns;
    const double x = panel_lefts[0] + 220 * static_cast<double>(line % legend_columns);
    const double y = legend_top + legend_row_height * static_cast<double>(row);
    svg += fmt::format("<path d='M{} {}h22' {}/>\n", x, y - 4, stroke_of(line));
    svg += text_at(x + 28, y, lines[line].name);
  }
  return svg;
}

// The words that all series share make the title, and the others a series' own name.
std::string words_of(const Series& series, std::span<const Result> all, bool shared) {
  bool same_collective = true;
  bool same_type = true;
  bool same_op = true;
  for (const Result& result : all) {
    const Series& other = result.what.series;
    same_collective = same_collective && other.collective == series.collective;
    same_type = same_type && other.type == series.type;
    same_op = same_op && other.op == series.op;
  }
  std::string words;
  const auto add = [&](std::string_view word) { words.append(words.empty() ? "" : ", ") += word; };
  if (same_collective == shared) add(name_of(series.collective));
  if (same_type == shared) add(to_string(series.type));
  if (same_op == shared && series.op) add(to_string(*series.op));
  return words;
}

std::vector<Line> lines_of(std::span<const Result> results, double Timing::*bandwidth) {
  std::vector<Line> lines;
  const auto add = [&](const std::string& name, const Case& what, const Timing& timing) {
    auto line = std::find_if(lines.begin(), lines.end(),
                             [&](const Line& each) { return each.name == name; });
    if (line == lines.end()) line = lines.insert(line, {name});
    const auto bytes = static_cast<double>(what.bytes());
    line->times.push_back({bytes, std::max(1e-9, timing.seconds)});
    line->bandwidths.push_back({bytes, timing.*bandwidth});
  };
  for (const Result& result : results) {
    if (result.what.bytes() == 0) continue;
    const std::string name = words_of(result.what.series, results, false);
    add(name.empty() ? "out of place" : name, result.what, result.out_of_place);
    if (name.empty() && result.in_place) add("in place", result.what, *result.in_place);
  }
  return lines;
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
  if (drawn.size() > max_lines) {
    refuse("--plot draws at most {} lines, not {}. Give `all` for only one choice.", max_lines,
           drawn.size());
  }
}

std::string draw_chart(std::span<const Result> results, const std::string& subtitle) {
  // A lone rank puts nothing on the bus.
  const bool bus = results.back().out_of_place.bus_bandwidth > 0;
  const std::vector<Line> lines =
      lines_of(results, bus ? &Timing::bus_bandwidth : &Timing::algorithm_bandwidth);
  Point least = lines.front().times.front();
  Point most = least;
  double fastest = 1e-6;
  for (const Line& line : lines) {
    for (const Point& point : line.times) {
      least = {std::min(least.bytes, point.bytes), std::min(least.value, point.value)};
      most = {std::max(most.bytes, point.bytes), std::max(most.value, point.value)};
    }
    for (const Point& point : line.bandwidths) fastest = std::max(fastest, point.value);
  }
  const Axis sizes = size_axis(least.bytes, most.bytes);
  const bool one_series = results.front().what.series == results.back().what.series;
  const std::size_t legend_rows = (lines.size() + legend_columns - 1) / legend_columns;

  std::string svg = fmt::format(
      "<svg xmlns='http://www.w3.org/2000/svg' width='{0}' height='{1}' viewBox='0 0 {0} {1}' "
      "font-family='sans-serif' font-size='12' fill='#222'>\n"
      "<rect width='100%' height='100%' fill='white'/>\n",
      page_width, legend_top + legend_row_height * static_cast<double>(legend_rows));
  svg +=
      text_at(panel_lefts[0], 32, "Shoal: " + words_of(results.front().what.series, results, true),
              "font-size='18' font-weight='bold'");
  svg +=
      text_at(panel_lefts[0], 52, subtitle + (one_series ? "" : ", out of place"), "fill='#555'");
  svg += draw_panel(panel_lefts[0], "Time of a call", sizes, time_axis(least.value, most.value),
                    lines, &Line::times);
  svg += draw_panel(panel_lefts[1], bus ? "Bus bandwidth (GB/s)" : "Algorithm bandwidth (GB/s)",
                    sizes, bandwidth_axis(fastest), lines, &Line::bandwidths);
  return svg + draw_legend(lines) + "</svg>\n";
}

}  // namespace shoal::cli
