// What one rank knows of a routing. The public `Routing` is a handle to it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "shoal/moe.hpp"

namespace shoal::detail {

// One token's visit to one expert.
struct Assignment {
  std::int32_t token;
  std::int32_t rank;    // The expert's.
  std::int32_t expert;  // Among that rank's.
  std::int32_t choice;  // As in `RowOrigin`.
};

struct RoutingTable {
  static RoutingTable& of(const Routing& routing) { return *routing.table_; }

  std::uint64_t owner = 0;  // As in `MoeSetting`.
  std::uint64_t call = 0;   // The number of the `route` that filled it in, or 0.
  std::size_t expert_count = 0;
  std::size_t shared_count = 0;
  bool holds_shared_expert = false;
  std::size_t tokens = 0;
  std::size_t top_k = 0;
  std::size_t first_expert = 0;
  std::vector<std::size_t> counts;
  std::vector<RowOrigin> origins;

  // All of this rank's own, and for any other source those of the ranks that its messages to this
  // rank serve. They go by source, token, host, rank and choice.
  std::vector<Assignment> assignments;
  std::vector<std::size_t> starts;  // Of each source's assignments, and then the end.
  std::vector<std::size_t> rows;    // By assignment. Set only for this rank's experts.
};

// Calls `visit` with each run of assignments that have the same `key`.
template <class Key, class Visit>
void for_each_run(std::span<const Assignment> assignments, Key key, Visit visit) {
  for (std::size_t first = 0, end = 0; first < assignments.size(); first = end) {
    const auto value = key(assignments[first]);
    while (++end < assignments.size() && key(assignments[end]) == value) {
    }
    visit(assignments.subspan(first, end - first));
  }
}

template <class Visit>
void for_each_token(std::span<const Assignment> assignments, Visit visit) {
  const auto token_of = [](const Assignment& each) { return each.token; };
  for_each_run(assignments, token_of, visit);
}

}  // namespace shoal::detail
