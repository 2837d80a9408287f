// The rounds as a column each, with a row for each rank and an arrow for each message, above a bar
// for each candidate. Two lanes lie one above the other.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "explain/report.hpp"
#include "sizes.hpp"
#include "words.hpp"

namespace shoal::cli {
namespace {

using Candidate = Explanation::Candidate;
using Message = Explanation::Message;
using Round = Explanation::Round;

// Okabe and Ito's colours, which colour-blind readers can tell apart.
constexpr const char* copy_colour = "#0072b2";
constexpr const char* reduce_colour = "#d55e00";
struct Part {
  const char* name;
  const char* colour;
  double Candidate::*seconds;
};
constexpr Part parts[] = {{"waiting", "#a6adb7", &Candidate::waiting},
                          {"moving", "#009e73", &Candidate::moving},
                          {"computing", "#e69f00", &Candidate::computing}};

constexpr double margin = 28;
constexpr double left = 180;
constexpr double least_span = 780;
constexpr double least_column_width = 48;
constexpr double row_height = 32;
constexpr double bar_pitch = 26;
constexpr double longest_bar = 400;
// A bar is cut at this multiple of the chosen one, so that a hopeless one does not dwarf the rest.
constexpr double longest_ratio = 6;

// The names of interfaces come from the user.
std::string escaped(const std::string& text) {
  std::string safe;
  for (const char each : text) {
    if (each == '<' || each == '>' || each == '&') {
      safe += fmt::format("&#{};", static_cast<int>(each));
    } else {
      safe += each >= ' ' && each <= '~' ? each : '?';
    }
  }
  return safe;
}

class Drawing {
 public:
  explicit Drawing(const Answer& answer) : answer_(answer), explanation_(answer.explanation) {
    std::size_t max_columns = 1;
    for (const Explanation::Lane& lane : explanation_.lanes) {
      max_columns = std::max(max_columns, columns_of(lane).size());
      for (const Round& round : lane.pictured_rounds) {
        for (const Message& each : round.messages) max_slices_ = std::max(max_slices_, each.slices);
      }
    }
    span_ = std::max(least_span, least_column_width * static_cast<double>(max_columns));
  }

  std::string draw() {
    draw_heading();
    for (std::size_t lane = 0; lane < explanation_.lanes.size(); ++lane) draw_lane(lane);
    y_ += 28;
    draw_key();
    draw_candidates();
    return fmt::format(
        R"(<svg xmlns="http://www.w3.org/2000/svg" width="{0:.0f}" height="{1:.0f}" viewBox="0 0 {0:.0f} {1:.0f}" font-family="Helvetica, Arial, sans-serif" font-size="13" fill="#222">
<title>{2}</title>
<rect width="100%" height="100%" fill="white"/>
{3}</svg>
)",
        left + span_ + margin + 8, y_ + margin, answer_.call(), body_);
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

  template <class... Arguments>
  void add(fmt::format_string<Arguments...> element, Arguments&&... arguments) {
    body_ += fmt::format(element, std::forward<Arguments>(arguments)...) + "\n";
  }
  void text(double x, double y, const std::string& words, const std::string& style = "") {
    add(R"(<text x="{:.1f}" y="{:.1f}" {}>{}</text>)", x, y, style, words);
  }
  void box(double x, double y, double width, double height, const char* colour,
           double opacity = 1) {
    add(R"(<rect x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}" fill="{}" opacity="{}"/>)", x,
        y, width, height, colour, opacity);
  }
  void arrow(double x0, double y0, double x1, double y1, double width, const char* colour) {
    const double head = 2.5 + width * 0.6;
    const double neck = x1 - 1.6 * head;
    add(R"(<path d="M{0:.1f} {1:.1f}C{2:.1f} {1:.1f} {2:.1f} {3:.1f} {4:.1f} {3:.1f}" fill="none" stroke="{5}" stroke-width="{6:.1f}"/>)",
        x0, y0, (x0 + neck) / 2, y1, neck + 0.5, colour, width);
    add(R"(<path d="M{0:.1f} {1:.1f}L{2:.1f} {3:.1f}V{4:.1f}z" fill="{5}"/>)", x1, y1, neck,
        y1 - head, y1 + head, colour);
  }

  int shown() const { return static_cast<int>(explanation_.pictured_ranks.size()); }
  int rows() const { return std::min(shown() + 1, answer_.request.ranks); }
  // All ranks outside the picture share the last row.
  int row_of(int rank) const {
    const auto& ranks = explanation_.pictured_ranks;
    return static_cast<int>(std::find(ranks.begin(), ranks.end(), rank) - ranks.begin());
  }
  double x_of(std::size_t column) const {
    return left + column_width_ * static_cast<double>(column);
  }
  double y_of(int row) const { return grid_top_ + row_height * (row + 0.5); }
  double grid_bottom() const { return grid_top_ + row_height * rows(); }
  bool highlights() const { return row_of(answer_.request.rank) < shown(); }

  void draw_heading() {
    const Candidate& chosen = explanation_.chosen();
    text(margin, y_, answer_.call() + ": " + chosen.algorithm,
         R"(font-size="19" font-weight="bold")");
    std::string summary = counted(chosen.rounds, "round");
    if (answer_.has_data()) {
      summary +=
          fmt::format(" over {} of {}", counted(chosen.slices, "slice"),
                      format_size(static_cast<double>(answer_.request.bytes) / chosen.slices));
    }
    if (explanation_.lanes.size() > 1) {
      summary += ", in two lanes at the same time";
    } else if (answer_.spans_hosts()) {
      summary += ", with hosts joined by " + escaped(answer_.network(0));
    }
    text(margin, y_ += 22, summary, R"(fill="#555")");
    for (const std::string& note : answer_.notes) text(margin, y_ += 19, note, R"(fill="#555")");
  }

  void draw_lane(std::size_t index) {
    const Explanation::Lane& lane = explanation_.lanes[index];
    if (explanation_.lanes.size() > 1) {
      text(margin, y_ += 38, escaped(answer_.lane(index)), R"(font-size="15" font-weight="bold")");
      // The lane's part of a slice.
      box(left, y_ += 10, span_, 8, "#e3e6ea");
      box(left + (index == 0 ? 0 : 1 - lane.share) * span_, y_, lane.share * span_, 8, "#4a515b");
    }
    columns_ = columns_of(lane);
    column_width_ = span_ / static_cast<double>(columns_.size());
    grid_top_ = y_ + (answer_.has_data() ? 58 : 42);
    draw_grid();
    // The listed rank's messages go on top.
    for (const bool listed : {false, true}) {
      for (std::size_t column = 0; column < columns_.size(); ++column) {
        if (columns_[column] != nullptr) draw_messages(column, listed);
      }
    }
    y_ = grid_bottom();
  }

  void draw_host(int row) {
    text(margin, y_of(row) + 4.5,
         fmt::format("host {}", answer_.host_of(explanation_.pictured_ranks[row])),
         R"(fill="#555")");
    if (row == 0) return;
    add(R"(<path class="boundary" d="M{:.1f} {:.1f}H{:.1f}" stroke="#4a515b" stroke-dasharray="5 4"/>)",
        margin, y_of(row) - row_height / 2, left + span_);
  }

  void draw_grid() {
    const std::string centred = R"(text-anchor="middle")";
    const std::string right = R"(text-anchor="end")";
    const double numbers_y = grid_top_ - (answer_.has_data() ? 26 : 10);
    text(left - 16, numbers_y, "round", right + R"( font-weight="bold")");
    if (answer_.has_data()) {
      text(left - 16, grid_top_ - 9, "slices per message",
           right + R"( font-size="11" fill="#555")");
    }
    for (std::size_t column = 0; column < columns_.size(); ++column) {
      const Round* round = columns_[column];
      const double middle = x_of(column) + column_width_ / 2;
      text(middle, numbers_y, round != nullptr ? std::to_string(round->number) : "&#8230;",
           centred + R"( font-weight="bold")");
      if (round == nullptr) continue;
      if (column % 2 == 0)
        box(x_of(column), grid_top_, column_width_, row_height * rows(), "#f3f5f7");
      if (!answer_.has_data()) continue;
      const std::string sizes = message_sizes(*round);
      text(middle, grid_top_ - 9, sizes.substr(0, sizes.find(' ')),
           centred + R"( font-size="11" fill="#555")");
    }
    for (int row = 0; row < rows(); ++row) draw_row(row);
  }

  void draw_row(int row) {
    const ExplainRequest& request = answer_.request;
    std::string label = fmt::format("{} more", request.ranks - shown());
    std::string style = R"(text-anchor="end")";
    if (row < shown()) {
      const int rank = explanation_.pictured_ranks[row];
      label =
          fmt::format("{} {}", answer_.has_root() && rank == request.root ? "root" : "rank", rank);
      if (rank == request.rank) style += R"( font-weight="bold")";
      if (answer_.starts_host(row)) draw_host(row);
    }
    text(left - 16, y_of(row) + 4.5, label, style);
    box(left, y_of(row) - 0.5, x_of(columns_.size()) - left, 1, "#d5d9de");
    for (std::size_t column = 0; column <= columns_.size(); ++column) {
      add(R"(<circle cx="{:.1f}" cy="{:.1f}" r="3.5" fill="{}" stroke="#4a515b"/>)", x_of(column),
          y_of(row), row < shown() ? "#4a515b" : "white");
    }
  }

  void draw_messages(std::size_t column, bool listed) {
    const std::vector<Message>& messages = columns_[column]->messages;
    const bool crowded = std::ssize(messages) > 3 * rows();
    const int rank = answer_.request.rank;
    for (const Message& message : messages) {
      if (listed != (!highlights() || message.from == rank || message.to == rank)) continue;
      const double width = 1.4 + 2.8 * std::sqrt((message.slices - 1.0) / max_slices_);
      add(R"(<g class="message" opacity="{}">)", listed ? 1 : crowded ? 0.16 : 0.5);
      arrow(x_of(column) + 4, y_of(row_of(message.from)), x_of(column + 1) - 4,
            y_of(row_of(message.to)), width,
            message.reduced && answer_.has_data() ? reduce_colour : copy_colour);
      add("</g>");
    }
  }

  void draw_key() {
    double x = left;
    if (answer_.has_data()) {
      for (const auto& [colour, meaning] :
           {std::pair(reduce_colour, "reduced on arrival"), {copy_colour, "copied"}}) {
        arrow(x, y_ - 4.5, x + 30, y_ - 4.5, 2, colour);
        text(x + 37, y_, meaning);
        x += 170;
      }
      x -= 60;
    }
    std::string key = max_slices_ > 1 && answer_.has_data() ? "Wider arrows carry more. " : "";
    if (highlights()) key += fmt::format("Dark ones are rank {}'s.", answer_.request.rank);
    text(x, y_, key, R"(fill="#555")");
  }

  void draw_candidates() {
    const std::string size = format_size(static_cast<double>(explanation_.priced_bytes));
    text(margin, y_ += 44, answer_.has_data() ? "Predicted time at " + size : "Predicted time",
         R"(font-size="15" font-weight="bold")");
    double x = left + 170;
    for (const Part& part : parts) {
      box(x, y_ - 11, 12, 12, part.colour);
      text(x + 17, y_, part.name);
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
    const std::string style = chosen ? R"(font-weight="bold")" : allowed ? "" : R"(fill="#777")";
    y_ += bar_pitch;
    text(left - 16, y_, candidate.algorithm, style + R"( text-anchor="end")");
    double x = left;
    for (const Part& part : parts) {
      box(x, y_ - 13, candidate.*part.seconds * scale, 17, part.colour, allowed ? 1 : 0.4);
      x += candidate.*part.seconds * scale;
    }
    if (candidate.seconds() > limit) {
      add(R"(<path d="M{:.1f} {:.1f}l-7 21m15-21l-7 21" stroke="white" stroke-width="3"/>)", x - 26,
          y_ - 15);
    }
    const std::string verdict = chosen    ? ", chosen"
                                : allowed ? ""
                                          : ", excluded: " + candidate.excluded;
    text(x + 8, y_, format_duration(candidate.seconds()) + verdict, style);
  }

  const Answer& answer_;
  const Explanation& explanation_;
  std::vector<const Round*> columns_;  // Of the current lane. Null where rounds are left out.
  double span_ = 0;
  double column_width_ = 0;
  int max_slices_ = 1;
  double grid_top_ = 0;
  double y_ = margin + 14;  // The baseline of the latest text.
  std::string body_;
};

}  // namespace

std::string draw_explanation(const Answer& answer) { return Drawing(answer).draw(); }

}  // namespace shoal::cli
