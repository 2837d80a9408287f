// Proves, on symbols instead of data, that the ranks' schedules together make up a collective.
//
// The proof assumes this of the engine. A rank takes its steps in order. A send waits for a free
// slot at each of its peers, and a channel has one slot or more. A write waits until all its
// sources have arrived. The schedule is repeated in passes, which share only the scratch. The
// source of a zero-copy send may be read at any time until its receiver has taken that step.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "schedule/schedule.hpp"

namespace shoal::detail {

enum class Defect : std::uint8_t {
  malformed,           // Not a schedule that the engine could run.
  forbidden_access,    // Writes the input, or uses a slice that this rank's buffer lacks.
  unmatched_message,   // Sent and never received, or the reverse.
  wrong_round,         // Received in another round than it was sent in.
  wrong_slices,        // The two ends of a message disagree about what it holds.
  deadlock,            // With one slot in each channel.
  unwritten_read,      // Reads a slice of the output or the scratch before writing it.
  repeated_addend,     // A rank's contribution enters a reduction twice.
  wrong_result,        // An output is unwritten, lacks a contribution or is another rank's.
  wrong_completion,    // An average would not divide the full sum exactly once.
  wrong_form,          // Takes a partial result for elements, or the reverse.
  rank_order,          // Not a left fold over the ranks in order, though that was claimed.
  unequal_bits,        // Two ranks reduce the same slice by different trees.
  unsafe_in_place,     // Right only while the input and the output are apart.
  hazard,              // A zero-copy send's source may be overwritten before it is read.
  incomplete_barrier,  // A rank may leave before another has come.
  wrong_flag,          // A flag of a `Plan` claims what is not true of its steps.
};

struct Violation {
  Defect defect;
  std::string message;
};

// What the schedules are meant to do.
struct ExpectedResult {
  Collective collective;
  int root = 0;
  bool keeps_rank_order = false;
  // Which steps of one of the schedules are zero-copy sends.
  std::function<std::vector<bool>(const Schedule&, bool in_place)> zero_copy = zero_copy_steps;
  bool marks_partials = false;  // Whether to check `StepOperand::partial`.
};

// The first violation, if any, given one schedule for each rank. The proof holds for any number of
// passes, any timing, and any mix of ranks that work in place and ranks that do not.
std::optional<Violation> verify(const ExpectedResult& expected,
                                std::span<const Schedule> schedules);

}  // namespace shoal::detail
