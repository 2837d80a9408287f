// The calls that `shoal bench` times, and their results.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "commands.hpp"
#include "shoal/types.hpp"

namespace shoal::cli {

// `Collective::send` stands for send_recv, in which every rank sends to the next in a ring.
std::string_view name_of(Collective collective);
inline constexpr int bench_root = 0;

// One line of a chart.
struct Series {
  bool operator==(const Series&) const = default;

  Collective collective;
  DataType type;
  std::optional<Reduce> op;  // Only where the collective reduces.
};

// One row of the table.
struct Case {
  std::size_t bytes() const { return whole * size_of(series.type); }

  Series series;
  std::size_t whole;  // Elements in the larger of a rank's two buffers.
  std::size_t count;  // As in nccl-tests: elements per rank, where the buffer is split by rank.
};

// Every case that the options ask for, grouped by series. Refuses bad names and sizes.
std::vector<Case> cases_for(const BenchOptions& options, int ranks);

struct Timing {
  double seconds;
  // In GB/s, as nccl-tests' algbw and busbw.
  double algorithm_bandwidth;
  double bus_bandwidth;
  // Of each rank's worst call, summed over the ranks.
  std::uint64_t wrong_elements;
};
Timing timing_of(const Case& what, int ranks, double seconds, std::uint64_t wrong_elements);

struct Result {
  Case what;
  Timing out_of_place;
  std::optional<Timing> in_place;
};

}  // namespace shoal::cli
