// `shoal explain` as text: the candidates, the choice, the rounds and one rank's steps.
#include <fmt/core.h>

#include <algorithm>

#include "explain/report.hpp"
#include "text.hpp"

namespace shoal::cli {
namespace {

using Candidate = Explanation::Candidate;
using Place = Explanation::Place;

constexpr std::size_t max_steps_in_full = 32;
constexpr std::size_t max_listed_slices = 8;
constexpr std::size_t max_listed_operands = 8;
constexpr std::size_t first_steps = 12;
constexpr std::size_t last_steps = 6;

void print_candidates(const ExplainReport& report) {
  const Explanation& explanation = report.explanation;
  fmt::print(
      "\nPredicted for the busiest rank, {}{}", report.spans_hosts() ? "" : "in one host ",
      report.has_machine() ? "with each rank pinned to a core" : "with a core for each rank");
  for (std::size_t index = 0; index < explanation.networks.size(); ++index) {
    fmt::print("{} {}", index == 0 ? ", over" : " and", report.network(index));
  }
  if (report.has_data() && explanation.priced_bytes != report.request.bytes) {
    fmt::print(",\nat {}, since all sizes from there to the next power of two share a choice",
               format_size(static_cast<double>(explanation.priced_bytes)));
  }
  fmt::print(":\n");

  std::vector<TableRow> rows{{"  algorithm", "time", "= waiting", "+ moving", "+ computing",
                              "rounds", "passes", "sent", "received"}};
  if (report.spans_hosts()) rows.back().emplace_back("host's link");
  for (const Candidate& each : explanation.candidates) {
    const char* marker = &each == &explanation.chosen() ? "* "
                         : each.excluded.empty()        ? "  "
                                                        : "x ";
    rows.push_back({marker + each.algorithm, format_duration(each.seconds()),
                    format_duration(each.waiting), format_duration(each.moving),
                    format_duration(each.computing), std::to_string(each.rounds),
                    std::to_string(each.passes), format_size(each.bytes_sent),
                    format_size(each.bytes_received)});
    if (report.spans_hosts()) rows.back().push_back(format_size(each.link_bytes));
  }
  print_table(rows, "lrrrrrrrrr");

  std::vector<std::string_view> reasons;
  for (const Candidate& each : explanation.candidates) {
    if (each.excluded.empty() || std::ranges::count(reasons, each.excluded) != 0) continue;
    reasons.push_back(each.excluded);
    std::string names;
    for (const Candidate& other : explanation.candidates) {
      if (other.excluded == each.excluded) names += (names.empty() ? "" : ", ") + other.algorithm;
    }
    fmt::print("Excluded ({}): {}.\n", each.excluded, names);
  }
}

std::string reason_for_choice(const Explanation& explanation) {
  const Candidate& chosen = explanation.chosen();
  const Candidate* runner_up = nullptr;
  for (const Candidate& each : explanation.candidates) {
    if (&each == &chosen || !each.excluded.empty()) continue;
    if (runner_up == nullptr || each.seconds() < runner_up->seconds()) runner_up = &each;
  }
  const bool forced = !explanation.forced.empty() && explanation.forcing_ignored.empty();
  if (runner_up == nullptr) {
    if (forced) return "which is forced";
    return explanation.candidates.size() == 1 ? "the only candidate" : "the only one allowed";
  }
  const double ratio = runner_up->seconds() / chosen.seconds();
  if (ratio < 1.005) return fmt::format("about level with {}", runner_up->algorithm);
  return fmt::format("the quickest allowed; {} takes {:.2f} times as long", runner_up->algorithm,
                     ratio);
}

void print_choice(const ExplainReport& report) {
  const Candidate& chosen = report.explanation.chosen();
  fmt::print("\nChoice: {}, {}.\n", chosen.algorithm, reason_for_choice(report.explanation));
  if (!report.has_data()) return;
  fmt::print("The data is {} of {}. A pass takes {}, over a chunk of each slice.\n",
             counted(chosen.slices, "slice"),
             format_size(static_cast<double>(report.request.bytes) / chosen.slices),
             counted(chosen.rounds, "round"));
}

void print_levels(const ExplainReport& report) {
  if (!report.explanation.levels_are_counted) return;
  fmt::print("\nWhat the whole call sends, by the outermost level that it crosses:\n");
  std::vector<TableRow> rows{{"between", "messages", "bytes"}};
  for (const Explanation::Level& level : report.explanation.levels) {
    rows.push_back({counted(level.count, level.name), fmt::format("{:.0f}", level.messages),
                    format_size(level.bytes)});
  }
  print_table(rows, "lrr");
}

std::string receivers(const Explanation::Round& round, int sender, int ranks, bool is_narrow) {
  int count = 0;
  int receiver = 0;
  for (const Explanation::Message& message : round.messages) {
    if (message.from != sender) continue;
    count += message.count;
    receiver = message.to;
  }
  if (count <= 1) return count == 0 ? "." : std::to_string(receiver);
  return count == ranks - 1 ? "all" : fmt::format("({}{})", count, is_narrow ? "" : " ranks");
}

// As "reduce 2 slices between hosts".
std::string describe_round(const ExplainReport& report, const Explanation::Round& round) {
  if (round.messages.empty()) return "";
  std::string text;
  if (report.has_data()) {
    text = fmt::format(" {} {}", round.messages.front().reduced ? "reduce" : "copy",
                       message_sizes(round));
  }
  if (report.has_levels()) {
    std::size_t level = report.domain_levels().size();
    for (const Explanation::Message& each : round.messages) {
      level = std::min(level, report.level_between(each.from, each.to));
    }
    return fmt::format("{} between {}s", text, report.explanation.levels[level].name);
  }
  if (!report.spans_hosts()) return text;
  const auto crossing = std::count_if(
      round.messages.begin(), round.messages.end(),
      [&](const auto& each) { return report.host_of(each.from) != report.host_of(each.to); });
  if (crossing == 0) return text + " in hosts";
  return text +
         (crossing == std::ssize(round.messages) ? " between hosts" : " in and between hosts");
}

// A cell for each pictured rank, with a bar between the outermost domains.
template <class Cell>
TableRow row_of_ranks(const ExplainReport& report, const std::string& heading, Cell cell) {
  TableRow row{heading};
  const std::vector<int>& ranks = report.explanation.pictured_ranks;
  for (std::size_t position = 0; position < ranks.size(); ++position) {
    if (position > 0 && !report.domain_levels().empty() && report.level_started_at(position) == 0)
      row.emplace_back("|");
    row.push_back(cell(ranks[position]));
  }
  return row;
}

void print_rounds(const ExplainReport& report, const Explanation::Lane& lane) {
  const Explanation& explanation = report.explanation;
  const int ranks = report.request.ranks;
  const std::size_t shown = explanation.pictured_ranks.size();
  fmt::print("\nWhom each rank sends to{}{}:\n", report.has_levels() ? " (or to how many)" : "",
             std::ssize(explanation.pictured_ranks) < ranks
                 ? fmt::format(", for {} of the {} ranks", shown, ranks)
                 : "");
  std::vector<TableRow> rows;
  for (std::size_t level = 0; level < report.domain_levels().size(); ++level) {
    rows.push_back(row_of_ranks(report, explanation.levels[level].name, [&](int rank) {
      return std::to_string(report.domain_of(level, rank));
    }));
  }
  rows.push_back(row_of_ranks(report, "rank", [](int rank) { return std::to_string(rank); }));
  int previous = 0;
  for (const Explanation::Round& round : lane.pictured_rounds) {
    if (round.number > previous + 1) {
      rows.push_back({fmt::format("... {} more rounds ...", round.number - previous - 1)});
    }
    previous = round.number;
    rows.push_back(row_of_ranks(report, fmt::format("round {}", round.number), [&](int rank) {
      return receivers(round, rank, ranks, report.has_levels());
    }));
    rows.back().push_back(describe_round(report, round));
  }
  print_table(rows, "l" + std::string(rows.front().size() - 1, 'r') + "l");
}

std::string describe_slices(const Explanation::Step& step, int total) {
  const std::vector<int>& listed = step.listed_slices;
  const auto at = [&](int index) {
    return listed.empty() ? (step.first_slice + index * step.slice_stride) % total : listed[index];
  };
  if (step.slice_count == total) return "all";
  // Listed slices have no stride, so "..." would mislead.
  if (listed.size() > max_listed_slices) {
    return fmt::format("{}, {}, {} and {} more", at(0), at(1), at(2), listed.size() - 3);
  }
  if (listed.empty() && step.slice_count > 4) {
    return fmt::format("{}, {}, ..., {}", at(0), at(1), at(step.slice_count - 1));
  }
  std::string text = std::to_string(at(0));
  for (int index = 1; index < step.slice_count; ++index) text += fmt::format(", {}", at(index));
  return text;
}

// Consecutive peers become a range.
std::string describe_operands(const std::vector<Explanation::End>& operands) {
  std::string text;
  std::size_t listed = 0;
  for (std::size_t first = 0, last = 0; first < operands.size(); first = ++last) {
    if (listed++ == max_listed_operands) {
      return fmt::format("{} and {} more", text, operands.size() - first);
    }
    if (first > 0) text += ", ";
    if (operands[first].place != Place::peer) {
      text += name_of(operands[first]);
      continue;
    }
    while (last + 1 < operands.size() && operands[last + 1].peer == operands[last].peer + 1) ++last;
    text += last == first ? fmt::format("rank {}", operands[first].peer)
                          : fmt::format("ranks {}-{}", operands[first].peer, operands[last].peer);
  }
  return text;
}

void print_steps(const ExplainReport& report, const Explanation::Lane& lane) {
  const std::vector<Explanation::Step>& steps = lane.steps;
  const int slices = lane.gathers ? report.request.ranks : report.explanation.chosen().slices;
  fmt::print("\nSteps of rank {}{}:\n", report.request.rank,
             report.has_data() ? "" : ", on buffers of no bytes");
  std::vector<TableRow> rows{{"round", "slices", "step"}};
  for (std::size_t index = 0; index < steps.size(); ++index) {
    if (steps.size() > max_steps_in_full && index == first_steps) {
      index = steps.size() - last_steps;
      rows.push_back(
          {fmt::format("... {} more steps, which --json lists ...", index - first_steps)});
    }
    const Explanation::Step& step = steps[index];
    std::string sources = describe_operands(step.sources);
    if (step.sources.size() > 1) sources = fmt::format("reduce({})", sources);
    rows.push_back({std::to_string(step.round), describe_slices(step, slices),
                    sources + " -> " + describe_operands(step.destinations)});
  }
  print_table(rows, "rll");
}

}  // namespace

void print_explanation(const ExplainReport& report) {
  fmt::print("{}\n", report.call());
  for (const std::string& note : report.notes) fmt::print("{}\n", note);
  print_candidates(report);
  print_choice(report);
  print_levels(report);
  const auto& lanes = report.explanation.lanes;
  for (std::size_t index = 0; index < lanes.size(); ++index) {
    if (lanes.size() > 1)
      fmt::print("\n{}{}.\n", report.lane(index), index > 0 ? ", at the same time" : "");
    if (report.request.ranks > 1) print_rounds(report, lanes[index]);
    print_steps(report, lanes[index]);
  }
}

}  // namespace shoal::cli
