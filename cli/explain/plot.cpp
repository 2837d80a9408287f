// `shoal explain --plot`: a column for each round, a row for each rank and an arrow for each
// message, above a bar for each candidate. Two lanes are drawn one above the other.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "explain/machine_plot.hpp"
#include "explain/report.hpp"
#include "support/svg.hpp"
#include "text.hpp"

namespace shoal::cli {
namespace {

using Candidate = Explanation::Candidate;
using Message = Explanation::Message;
using Round = Explanation::Round;

// Okabe and Ito's colours, which colour-blind readers can tell apart.
constexpr const char* copy_colour = "#0072b2";
constexpr const char* reduce_colour = "#d55e00";
constexpr const char* dark_grey = "#4a515b";
constexpr SvgStyle remark{.fill = "#555"};
constexpr SvgStyle subheading{.font_size = 15, .bold = true};
struct TimePart {
  const char* name;
  const char* colour;
  double Candidate::*seconds;
};
constexpr TimePart parts[] = {{"waiting", "#a6adb7", &Candidate::waiting},
                              {"moving", "#009e73", &Candidate::moving},
                              {"computing", "#e69f00", &Candidate::computing}};

constexpr double margin = 28;
constexpr double level_label_width = 76;
constexpr double min_span = 780;
constexpr double min_column_width = 48;
constexpr double row_height = 32;
constexpr double bar_pitch = 26;
constexpr double longest_bar = 400;
// A bar is cut at this multiple of the chosen one, so that a very slow one does not dwarf the rest.
constexpr double longest_ratio = 6;

class RoundsPlot {
 public:
  explicit RoundsPlot(const ExplainReport& report)
      : report_(report), explanation_(report.explanation) {
    std::size_t max_columns = 1;
    for (const Explanation::Lane& lane : explanation_.lanes) {
      max_columns = std::max(max_columns, columns_of(lane).size());
      for (const Round& round : lane.pictured_rounds) {
        for (const Message& each : round.messages) max_slices_ = std::max(max_slices_, each.slices);
      }
    }
    span_ = std::max(min_span, min_column_width * static_cast<double>(max_columns));
  }

  std::string draw() {
    draw_heading();
    if (report_.has_machine()) {
      svg_.text(margin, y_ += 38, "Levels", subheading);
      y_ = draw_levels(svg_, report_, left_, y_, span_);
    }
    for (std::size_t lane = 0; lane < explanation_.lanes.size(); ++lane) draw_lane(lane);
    y_ += 28;
    draw_legend();
    draw_candidates();
    return svg_.document(left_ + span_ + margin + 8, y_ + margin,
                         {.fill = "#222", .font = "Helvetica, Arial, sans-serif", .font_size = 13},
                         report_.call());
  }

 private:
  static std::vector<const Round*> columns_of(const Explanation::Lane& lane) {
    std::vector<const Round*> columns;
    int previous = 0;
    for (const Round& round : lane.pictured_rounds) {
      if (round.number > previous + 1) columns.push_back(nullptr);
      columns.push_back(&round);
      previous = round.number;
    }
    return columns;
  }

  void arrow(double x0, double y0, double x1, double y1, double width, const char* colour) {
    const double head = 2.5 + width * 0.6;
    const double neck = x1 - 1.6 * head;
    svg_.path(fmt::format("M{0:.1f} {1:.1f}C{2:.1f} {1:.1f} {2:.1f} {3:.1f} {4:.1f} {3:.1f}", x0,
                          y0, (x0 + neck) / 2, y1, neck + 0.5),
              {.fill = "none", .stroke = colour, .stroke_width = width});
    svg_.path(
        fmt::format("M{:.1f} {:.1f}L{:.1f} {:.1f}v{:.1f}z", x1, y1, neck, y1 - head, 2 * head),
        {.fill = colour});
  }

  int shown() const { return static_cast<int>(explanation_.pictured_ranks.size()); }
  // All ranks outside the picture share a last row. With levels they have none, since arrows to it
  // would seem to cross every boundary.
  int rows() const {
    return report_.has_levels() ? shown() : std::min(shown() + 1, report_.request.ranks);
  }
  int row_of(int rank) const {
    const auto& ranks = explanation_.pictured_ranks;
    return static_cast<int>(std::find(ranks.begin(), ranks.end(), rank) - ranks.begin());
  }
  double x_of(std::size_t column) const {
    return left_ + column_width_ * static_cast<double>(column);
  }
  double y_of(int row) const { return grid_top_ + row_height * (row + 0.5); }
  double grid_bottom() const { return grid_top_ + row_height * rows(); }
  bool highlights() const { return row_of(report_.request.rank) < shown(); }

  void draw_heading() {
    const Candidate& chosen = explanation_.chosen();
    svg_.text(margin, y_, report_.call() + ": " + chosen.algorithm,
              {.font_size = 19, .bold = true});
    std::string summary = counted(chosen.rounds, "round");
    if (report_.has_data()) {
      summary +=
          fmt::format(" over {} of {}", counted(chosen.slices, "slice"),
                      format_size(static_cast<double>(report_.request.bytes) / chosen.slices));
    }
    if (explanation_.lanes.size() > 1) {
      summary += ", in two lanes at the same time";
    } else if (report_.spans_hosts()) {
      summary += ", with hosts joined by " + report_.network(0);
    }
    svg_.text(margin, y_ += 22, summary, remark);
    for (const std::string& note : report_.notes) svg_.text(margin, y_ += 19, note, remark);
  }

  void draw_lane(std::size_t index) {
    const Explanation::Lane& lane = explanation_.lanes[index];
    if (explanation_.lanes.size() > 1) {
      svg_.text(margin, y_ += 38, report_.lane(index), subheading);
      // A bar shows the lane's share of each slice.
      svg_.rect(left_, y_ += 10, span_, 8, {.fill = "#e3e6ea"});
      svg_.rect(left_ + (index == 0 ? 0 : 1 - lane.share) * span_, y_, lane.share * span_, 8,
                {.fill = dark_grey});
    }
    columns_ = columns_of(lane);
    column_width_ = span_ / static_cast<double>(columns_.size());
    grid_top_ = y_ + (report_.has_data() ? 58 : 42);
    draw_grid();
    // The messages of the rank that --rank names go on top.
    for (const bool highlighted : {false, true}) {
      for (std::size_t column = 0; column < columns_.size(); ++column) {
        if (columns_[column] != nullptr) draw_messages(column, highlighted);
      }
    }
    y_ = grid_bottom();
  }

  // Labels the domains that start in this row. The further out a boundary, the heavier its line.
  void draw_domains(int row) {
    const auto levels = report_.domain_levels();
    const std::size_t outermost = report_.level_started_at(row);
    const auto x_of_level = [](std::size_t level) {
      return margin + level_label_width * static_cast<double>(level);
    };
    for (std::size_t level = outermost; level < levels.size(); ++level) {
      const std::string& name = levels[level].name;
      svg_.text(x_of_level(level), y_of(row) + 4.5,
                fmt::format("{} {}", name.substr(0, name.find(' ')),
                            report_.domain_of(level, explanation_.pictured_ranks[row])),
                remark);
    }
    if (row == 0 || outermost == levels.size()) return;
    svg_.path(fmt::format("M{:.1f} {:.1f}H{:.1f}", x_of_level(outermost),
                          y_of(row) - row_height / 2, left_ + span_),
              {.css_class = "boundary",
               .stroke = dark_grey,
               .stroke_width = 0.2 + 0.8 / static_cast<double>(outermost + 1),
               .dashes = outermost == 0 ? "5 4" : "2 3"});
  }

  void draw_grid() {
    const double numbers_y = grid_top_ - (report_.has_data() ? 26 : 10);
    svg_.text(left_ - 16, numbers_y, "round", {.anchor = "end", .bold = true});
    if (report_.has_data()) {
      svg_.text(left_ - 16, grid_top_ - 9, "slices per message",
                {.fill = remark.fill, .font_size = 11, .anchor = "end"});
    }
    for (std::size_t column = 0; column < columns_.size(); ++column) {
      const Round* round = columns_[column];
      const double middle = x_of(column) + column_width_ / 2;
      svg_.text(middle, numbers_y, round != nullptr ? std::to_string(round->number) : "\u2026",
                {.anchor = "middle", .bold = true});
      if (round == nullptr) continue;
      if (column % 2 == 0)
        svg_.rect(x_of(column), grid_top_, column_width_, row_height * rows(), {.fill = "#f3f5f7"});
      if (!report_.has_data()) continue;
      const std::string sizes = message_sizes(*round);
      svg_.text(middle, grid_top_ - 9, sizes.substr(0, sizes.find(' ')),
                {.fill = remark.fill, .font_size = 11, .anchor = "middle"});
    }
    for (int row = 0; row < rows(); ++row) draw_row(row);
  }

  void draw_row(int row) {
    const ExplainRequest& request = report_.request;
    std::string label = fmt::format("{} more", request.ranks - shown());
    SvgStyle style{.anchor = "end"};
    if (row < shown()) {
      const int rank = explanation_.pictured_ranks[row];
      label =
          fmt::format("{} {}", report_.has_root() && rank == request.root ? "root" : "rank", rank);
      style.bold = rank == request.rank;
      draw_domains(row);
    }
    svg_.text(left_ - 16, y_of(row) + 4.5, label, style);
    svg_.rect(left_, y_of(row) - 0.5, x_of(columns_.size()) - left_, 1, {.fill = "#d5d9de"});
    for (std::size_t column = 0; column <= columns_.size(); ++column) {
      svg_.circle(x_of(column), y_of(row), 3.5,
                  {.fill = row < shown() ? dark_grey : "white", .stroke = dark_grey});
    }
  }

  void draw_messages(std::size_t column, bool highlighted) {
    const std::vector<Message>& messages = columns_[column]->messages;
    const bool crowded = std::ssize(messages) > 3 * rows();
    const int rank = report_.request.rank;
    for (const Message& message : messages) {
      if (highlighted != (!highlights() || message.from == rank || message.to == rank)) continue;
      const double width = 1.4 + 2.8 * std::sqrt((message.slices - 1.0) / max_slices_);
      svg_.begin_group({.css_class = "message", .opacity = highlighted ? 1 : crowded ? 0.16 : 0.5});
      const int from = row_of(message.from);
      const int to = row_of(message.to);
      const double stub = std::min(column_width_ / 2 - 3, 30.0);
      const double x0 = from < rows() ? x_of(column) + 4 : x_of(column + 1) - stub;
      const double x1 = to < rows() ? x_of(column + 1) - 4 : x_of(column) + stub;
      arrow(x0, from < rows() ? y_of(from) : y_of(to) + 9, x1,
            to < rows() ? y_of(to) : y_of(from) + 9, width,
            message.reduced && report_.has_data() ? reduce_colour : copy_colour);
      svg_.end_group();
    }
  }

  void draw_legend() {
    double x = left_;
    if (report_.has_data()) {
      for (const auto& [colour, meaning] :
           {std::pair(reduce_colour, "reduced on arrival"), {copy_colour, "copied"}}) {
        arrow(x, y_ - 4.5, x + 30, y_ - 4.5, 2, colour);
        svg_.text(x + 37, y_, meaning);
        x += 170;
      }
      x -= 60;
    }
    std::string key = max_slices_ > 1 && report_.has_data() ? "Wider arrows carry more. " : "";
    if (highlights()) key += fmt::format("Dark ones are rank {}'s.", report_.request.rank);
    svg_.text(x, y_, key, remark);
    if (!report_.has_levels() || shown() == report_.request.ranks) return;
    svg_.text(left_, y_ += 20,
              fmt::format("Short ones stand for messages to and from the other {}.",
                          counted(report_.request.ranks - shown(), "rank")),
              remark);
  }

  void draw_candidates() {
    const std::string size = format_size(static_cast<double>(explanation_.priced_bytes));
    svg_.text(margin, y_ += 44, report_.has_data() ? "Predicted time at " + size : "Predicted time",
              subheading);
    double x = left_ + 170;
    for (const TimePart& part : parts) {
      svg_.rect(x, y_ - 11, 12, 12, {.fill = part.colour});
      svg_.text(x + 17, y_, part.name);
      x += 84;
    }
    double slowest = 0;
    for (const Candidate& each : explanation_.candidates)
      slowest = std::max(slowest, each.seconds());
    const double limit = std::min(slowest, longest_ratio * explanation_.chosen().seconds());
    y_ += 4;
    for (const Candidate& each : explanation_.candidates) draw_bar(each, limit);
  }

  void draw_bar(const Candidate& candidate, double limit) {
    const double scale = limit > 0 ? longest_bar / std::max(limit, candidate.seconds()) : 0;
    const bool chosen = &candidate == &explanation_.chosen();
    const bool allowed = candidate.excluded.empty();
    const char* colour = allowed || chosen ? "" : "#777";
    y_ += bar_pitch;
    svg_.text(left_ - 16, y_, candidate.algorithm,
              {.fill = colour, .anchor = "end", .bold = chosen});
    double x = left_;
    for (const TimePart& part : parts) {
      svg_.rect(x, y_ - 13, candidate.*part.seconds * scale, 17,
                {.fill = part.colour, .opacity = allowed ? 1 : 0.4});
      x += candidate.*part.seconds * scale;
    }
    if (candidate.seconds() > limit) {
      svg_.path(fmt::format("M{:.1f} {:.1f}l-7 21m15-21l-7 21", x - 26, y_ - 15),
                {.stroke = "white", .stroke_width = 3});
    }
    const std::string verdict = chosen    ? ", chosen"
                                : allowed ? ""
                                          : ", excluded: " + candidate.excluded;
    svg_.text(x + 8, y_, format_duration(candidate.seconds()) + verdict,
              {.fill = colour, .bold = chosen});
  }

  const ExplainReport& report_;
  const Explanation& explanation_;
  std::vector<const Round*> columns_;  // Of the current lane. Null where rounds are left out.
  // The rows are labelled with a column for each level, and then the rank.
  double left_ = std::max(
      180.0, margin + 76 + level_label_width * static_cast<double>(report_.domain_levels().size()));
  double span_ = 0;
  double column_width_ = 0;
  int max_slices_ = 1;
  double grid_top_ = 0;
  double y_ = margin + 14;  // The baseline of the latest text.
  Svg svg_;
};

}  // namespace

std::string draw_explanation(const ExplainReport& report) { return RoundsPlot(report).draw(); }

}  // namespace shoal::cli
