// Reads the files that ranks write under SHOAL_TRACE.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "support/trace_format.hpp"

namespace shoal::cli {

struct RankTrace {
  enum class State : std::uint8_t { left, running, killed };

  // The time of its last record.
  std::int64_t last_time() const;

  trace_format::Header header;
  State state = State::left;
  bool is_truncated = false;
  bool is_aligned_by_wall_clock = false;
  std::uint64_t dropped = 0;  // Calls that the rank made, and that the file no longer holds.
  // All text is printable.
  std::string host;
  std::vector<std::string> names;  // One for every `trace_format::Name`.
  std::map<std::uint64_t, std::string> groups;
  std::vector<trace_format::CallRecord> calls;  // By their starts. An unfinished one ends there.
};

// The ranks of one job that have a file, in order.
using JobTrace = std::vector<RankTrace>;

// Throws an error that says why, if the file is no trace that this version can read.
RankTrace read_rank_trace(const std::filesystem::path& path);

// Any rank's file may hold the name.
std::string group_name(const JobTrace& job, std::uint64_t group);

}  // namespace shoal::cli
