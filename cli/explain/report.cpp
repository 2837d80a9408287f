#include "explain/report.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <iterator>

#include "text.hpp"

namespace shoal::cli {

std::string ExplainReport::call() const {
  std::string text(to_string(request.collective));
  if (has_data()) {
    std::string elements(to_string(request.type));
    if (reduces() && request.op != Reduce::sum) elements.append(", ").append(to_string(request.op));
    text += fmt::format(" of {} ({})", format_size(static_cast<double>(request.bytes)), elements);
  }
  text += " on " + counted(request.ranks, "rank");
  if (spans_hosts()) text += fmt::format(" in {} hosts", explanation.hosts);
  return has_root() ? fmt::format("{}, root {}", text, request.root) : text;
}

std::size_t ExplainReport::level_between(int rank, int other) const {
  const auto levels = domain_levels();
  const auto parts = [&](const auto& level) { return level.domains[rank] != level.domains[other]; };
  return std::ranges::find_if(levels, parts) - levels.begin();
}

std::size_t ExplainReport::level_started_at(std::size_t position) const {
  const std::vector<int>& ranks = explanation.pictured_ranks;
  return position == 0 ? 0 : level_between(ranks[position], ranks[position - 1]);
}

std::string ExplainReport::network(std::size_t index) const {
  const auto& [interface, bytes_per_second] = explanation.networks[index];
  const double megabits = bytes_per_second * 8e-6;
  const std::string rate = megabits < 1000 ? fmt::format("{:g} Mbit/s", megabits)
                                           : fmt::format("{:g} Gbit/s", megabits / 1000);
  return interface.empty() ? rate : interface + " at " + rate;
}

std::string ExplainReport::lane(std::size_t index) const {
  const Explanation::Lane& lane = explanation.lanes[index];
  return fmt::format("Lane {}: {} carries {:.3g}% of each slice over {}", index + 1, lane.algorithm,
                     100 * lane.share, network(index));
}

std::string format_duration(double seconds) {
  constexpr const char* units[] = {"ns", "us", "ms", "s"};
  double value = seconds * 1e9;
  std::size_t unit = 0;
  for (; value >= 999.5 && unit + 1 < std::size(units); ++unit) value /= 1000;
  return value < 0.5 ? "0" : fmt::format("{:.3g} {}", value, units[unit]);
}

std::string message_sizes(const Explanation::Round& round) {
  if (round.messages.empty()) return "";
  const auto [least, most] = std::ranges::minmax(round.messages, {}, &Explanation::Message::slices);
  if (least.slices == most.slices) return counted(most.slices, "slice");
  return fmt::format("{}-{} slices", least.slices, most.slices);
}

std::string name_of(const Explanation::End& buffer) {
  constexpr const char* names[] = {"input", "output", "scratch", "peer"};
  const char* name = names[static_cast<int>(buffer.place)];
  return buffer.slice < 0 ? name : fmt::format("{}[{}]", name, buffer.slice);
}

}  // namespace shoal::cli
