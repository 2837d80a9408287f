// What `shoal explain` shows, as tables, JSON or a picture.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "shoal/explain.hpp"

namespace shoal::cli {

struct ExplainReport {
  bool has_root() const { return traits_of(request.collective).has_root(); }
  bool reduces() const { return traits_of(request.collective).reduces; }
  // A barrier's schedule has slices and reductions like any other, but they are empty.
  bool has_data() const { return request.collective != Collective::barrier; }
  // As "all_reduce of 1 MiB (float32) on 8 ranks".
  std::string call() const;
  bool spans_hosts() const { return explanation.hosts > 1; }
  int host_of(int rank) const { return spans_hosts() ? request.hosts[rank] : 0; }
  bool has_machine() const { return !request.machine.empty(); }
  // All levels but that of single ranks, and whether any lies inside the hosts.
  std::span<const Explanation::Level> domain_levels() const {
    return std::span(explanation.levels).first(explanation.levels.size() - 1);
  }
  bool has_levels() const { return domain_levels().size() > (spans_hosts() ? 1 : 0); }
  // A host keeps the number that the request gave it.
  int domain_of(std::size_t level, int rank) const {
    return level == 0 && spans_hosts() ? host_of(rank) : explanation.levels[level].domains[rank];
  }
  // The outermost of `domain_levels` at which two ranks lie apart, or else their number.
  std::size_t level_between(int rank, int other) const;
  // The same for `explanation.pictured_ranks[position]` and the one before it. 0 for the first.
  std::size_t level_started_at(std::size_t position) const;
  // As "eth0 at 25 Gbit/s".
  std::string network(std::size_t index) const;
  // As "Lane 1: mesh carries 75% of each slice over eth0 at 25 Gbit/s".
  std::string lane(std::size_t index) const;

  ExplainRequest request;
  Explanation explanation{};
  std::vector<std::string> notes{};  // Assumptions made, and options that had no effect.
};

void print_explanation(const ExplainReport& report);
void print_explanation_as_json(const ExplainReport& report);
std::string draw_explanation(const ExplainReport& report);

// As "340 ns" or "1.25 ms".
std::string format_duration(double seconds);
// As "1 slice" or "1-2 slices", for the messages of a round. Empty if it has none.
std::string message_sizes(const Explanation::Round& round);
// As "input" or "scratch[3]".
std::string name_of(const Explanation::End& buffer);

}  // namespace shoal::cli
