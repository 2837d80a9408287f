// An algorithm as data: one rank's steps, with no pointer, byte count or protocol.
//
// A collective's data is cut into slices, and slice s means the same place in the input, the output
// and the scratch. (A buffer that holds only this rank's part has just the slice `rank`.) A rank
// takes its steps in order. Messages between two ranks arrive in order, and each is received in the
// round in which it is sent.
//
// A schedule that `gathers` is the exception. Its data is all of slice 0, and each slice of its
// scratch has room for that. So a rank can collect several ranks' inputs, and send them on in one
// message. The two ends of a message may keep it in different slices.
#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "shoal/types.hpp"

namespace shoal::detail {

// The slices first, first + stride, ..., modulo the schedule's number of slices.
struct Slices {
  int first = 0;
  int count = 1;
  int stride = 1;
  // If not empty, these instead: `count` of them, starting with `first`.
  std::vector<int> listed{};

  static Slices of(std::vector<int> slices) {
    return {slices.front(), static_cast<int>(slices.size()), 1, std::move(slices)};
  }
  // The same, but with a stride where there is one.
  static Slices compact(std::vector<int> slices);
  int at(int index, int total) const {
    return listed.empty() ? (first + index * stride) % total : listed[index];
  }
};

enum class BufferKind : std::uint8_t { input, output, scratch, peer };

// A source or a destination of a step: one of this rank's buffers, or a peer.
struct StepOperand {
  BufferKind buffer;
  int peer = -1;
  // What is read or written there is a partial result, which may be wider than an element. A send
  // has the form of its source.
  bool partial = false;
  // Only in a schedule that gathers: the slice that a write reads here, if not the step's own.
  int slice = -1;

  bool is_peer() const { return buffer == BufferKind::peer; }
};

inline constexpr StepOperand input{BufferKind::input};
inline constexpr StepOperand output{BufferKind::output};
inline constexpr StepOperand scratch{BufferKind::scratch};
// The scratch, while it holds a partial result.
inline constexpr StepOperand accumulator{BufferKind::scratch, -1, true};
constexpr StepOperand peer(int rank, bool partial = false) {
  return {BufferKind::peer, rank, partial};
}

constexpr StepOperand slice_of(StepOperand local, int slice) {
  return {local.buffer, -1, false, slice};
}

// Either a send, from one local buffer to some peers, or a write to one local buffer, of one source
// or of the reduction of several, in order. All its slices travel as one message.
struct Step {
  int round;
  Slices slices;
  std::vector<StepOperand> sources;
  std::vector<StepOperand> destinations;
  // The reduction has every rank's contribution, so this is where an average divides.
  bool completes = false;

  bool sends() const { return destinations.front().is_peer(); }
  // The operands among which its peers are, if it has any.
  const std::vector<StepOperand>& peer_side() const { return sends() ? destinations : sources; }
};

// All but the steps is the same on every rank.
struct Schedule {
  int slices = 1;
  int rounds = 1;
  std::vector<Step> steps;
  bool gathers = false;

  int data_slices() const { return gathers ? 1 : slices; }
};

class Domains;

// All that an algorithm may know: which rank's schedule it builds, and in what group.
struct RankInfo {
  int rank;
  int size;
  int root = 0;
  // Each rank's host, counted from 0 in the order of their lowest ranks. Empty for one host.
  std::span<const int> hosts{};
  // The same hosts, and the levels inside them. If it is null, they have none.
  const Domains* domains = nullptr;
  int partial_width = 0;  // As in base/partials.hpp.

  int ahead(int distance) const { return (rank + distance) % size; }
  int behind(int distance) const { return (rank + size - distance) % size; }
  // The distance from the root, for algorithms that work outward from it.
  int depth() const { return behind(root); }
  bool is_root() const { return rank == root; }
};

// An algorithm is a function that builds one rank's schedule.
using BuildSchedule = Schedule (*)(RankInfo);

class ScheduleBuilder {
 public:
  explicit ScheduleBuilder(int slices, bool gathers = false)
      : schedule_{.slices = slices, .rounds = 0, .steps = {}, .gathers = gathers} {}

  // Opens a round, the first one too; local steps before it join it. Idle ranks count it as well.
  void next_round() { ++schedule_.rounds; }
  void copy(Slices slices, StepOperand from, StepOperand to) {
    add(std::move(slices), {from}, {to});
  }
  void multicast(Slices slices, StepOperand from, std::vector<StepOperand> peers) {
    if (!peers.empty()) add(std::move(slices), {from}, std::move(peers));
  }
  void reduce(Slices slices, std::vector<StepOperand> sources, StepOperand to, bool completes) {
    add(std::move(slices), std::move(sources), {to}, completes);
  }
  Schedule finish() { return std::move(schedule_); }

 private:
  void add(Slices slices, std::vector<StepOperand> sources, std::vector<StepOperand> destinations,
           bool completes = false);

  Schedule schedule_;
};

// For each step, whether it may be a zero-copy send: its peers read its source where it lies, at
// any time until they have finished that round. They may unless this rank overwrites the source
// before it has heard from all of them in a later round. In place, writing the output overwrites
// the input.
std::vector<bool> zero_copy_steps(const Schedule& schedule, bool in_place);

}  // namespace shoal::detail
