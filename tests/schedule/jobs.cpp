#include "jobs.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <optional>
#include <stdexcept>

namespace shoal::detail::test {

std::vector<const Algorithm*> every_algorithm(bool needing_hosts) {
  std::vector<const Algorithm*> all;
  for (int index = 0; index < collective_count; ++index) {
    for (const Algorithm& each : algorithms_for(static_cast<Collective>(index))) {
      if (each.needs_hosts() == needing_hosts) all.push_back(&each);
    }
  }
  return all;
}

const Algorithm& find_algorithm(Collective collective, const std::string& name) {
  for (const Algorithm& each : algorithms_for(collective)) {
    if (each.name() == name) return each;
  }
  throw std::invalid_argument("no algorithm is called " + name);
}

Schedules schedules_of(const Algorithm& algorithm, int ranks, int root) {
  Schedules schedules(ranks);
  for (int rank = 0; rank < ranks; ++rank) schedules[rank] = algorithm.build({rank, ranks, root});
  return schedules;
}

ExpectedResult expected_of(const Algorithm& algorithm, int root) {
  return {algorithm.collective, root, algorithm.keeps_rank_order(), zero_copy_steps,
          /*marks_partials=*/true};
}

std::string label(const Algorithm& algorithm, int ranks, int root) {
  return fmt::format("{} by {}, {} ranks, root {}", to_string(algorithm.collective),
                     algorithm.name(), ranks, root);
}

namespace {

using Number = std::uint64_t;
constexpr int passes = 3;

// Stands in for an average's division. It is not linear, so it shows wherever it is misplaced.
Number complete(Number sum) { return sum / 3; }

class Interpreter {
 public:
  Interpreter(const ExpectedResult& expected, const Schedules& schedules, std::mt19937& random)
      : claim_(expected),
        schedules_(schedules),
        size_(static_cast<int>(schedules.size())),
        slices_(schedules.front().slices),
        slots_(random() % 2 == 0 ? 1 : 4),
        channels_(size_ * size_) {
    const auto noise = [&] {
      std::vector<Number> numbers(passes * slices_);
      for (Number& each : numbers) each = random();
      return numbers;
    };
    for (const Schedule& schedule : schedules) {
      const bool in_place = random() % 2 == 0;
      const std::vector<Number> given = noise();
      ranks_.push_back(
          {in_place, expected.zero_copy(schedule, in_place), given, given, noise(), noise()});
    }
  }

  bool finished(int rank) const {
    return ranks_[rank].taken == passes * schedules_[rank].steps.size();
  }

  bool try_step(int rank) {
    if (finished(rank)) return false;
    const auto& steps = schedules_[rank].steps;
    const std::size_t index = ranks_[rank].taken % steps.size();
    const int pass = static_cast<int>(ranks_[rank].taken / steps.size());
    const bool taken = steps[index].sends()
                           ? try_send(rank, pass, steps[index], ranks_[rank].zero_copy[index])
                           : try_write(rank, pass, steps[index]);
    if (taken) ++ranks_[rank].taken;
    return taken;
  }

  std::string check_outputs() {
    for (int rank = 0; rank < size_; ++rank) {
      for (int index = 0; index < passes * slices_; ++index) {
        const int pass = index / slices_;
        const int slice = index % slices_;
        if (slice >= schedules_[rank].data_slices()) continue;
        const std::optional<Number> wanted = expected(rank, pass, slice);
        if (wanted && *wanted != at(rank, BufferKind::output, pass, slice)) {
          return fmt::format("slice {} of rank {} is wrong in pass {}", slice, rank, pass);
        }
      }
    }
    return "";
  }

 private:
  struct Rank {
    bool in_place;
    std::vector<bool> zero_copy;
    std::vector<Number> given, input, output, scratch;
    std::size_t taken = 0;
  };
  struct Item {
    Number copy;
    const Number* zero_copy;
  };
  using Message = std::vector<Item>;
  using Channel = std::vector<Message>;  // The oldest comes last.

  Number& at(int rank, BufferKind buffer, int pass, int slice) {
    Rank& own = ranks_[rank];
    if (buffer == BufferKind::scratch) return own.scratch[slice];
    return (buffer == BufferKind::input || own.in_place ? own.input
                                                        : own.output)[pass * slices_ + slice];
  }

  Channel& channel(int from, int to) { return channels_[from * size_ + to]; }

  bool try_send(int rank, int pass, const Step& step, bool is_zero_copy) {
    for (const StepOperand& to : step.destinations) {
      if (channel(rank, to.peer).size() == slots_) return false;
    }
    Message message;
    for (int i = 0; i < step.slices.count; ++i) {
      const Number& source = at(rank, step.sources[0].buffer, pass, step.slices.at(i, slices_));
      message.push_back({source, is_zero_copy ? &source : nullptr});
    }
    for (const StepOperand& to : step.destinations) {
      channel(rank, to.peer).insert(channel(rank, to.peer).begin(), message);
    }
    return true;
  }

  bool try_write(int rank, int pass, const Step& step) {
    for (const StepOperand& from : step.sources) {
      if (from.is_peer() && channel(from.peer, rank).empty()) return false;
    }
    for (int i = 0; i < step.slices.count; ++i) {
      const int slice = step.slices.at(i, slices_);
      Number sum = 0;
      for (const StepOperand& from : step.sources) {
        const Item item =
            from.is_peer()
                ? channel(from.peer, rank).back().at(i)
                : Item{at(rank, from.buffer, pass, from.slice < 0 ? slice : from.slice), nullptr};
        sum += item.zero_copy != nullptr ? *item.zero_copy : item.copy;
      }
      at(rank, step.destinations[0].buffer, pass, slice) = step.completes ? complete(sum) : sum;
    }
    for (const StepOperand& from : step.sources) {
      if (from.is_peer()) channel(from.peer, rank).pop_back();
    }
    return true;
  }

  std::optional<Number> expected(int rank, int pass, int slice) const {
    const auto given = [&](int by, int part) { return ranks_[by].given[pass * slices_ + part]; };
    const auto only_if = [](bool has, Number number) {
      return has ? std::optional(number) : std::nullopt;
    };
    Number sum = 0;
    for (int each = 0; each < size_; ++each) sum += given(each, slice);
    switch (claim_.collective) {
      case Collective::all_reduce: return complete(sum);
      case Collective::reduce: return only_if(rank == claim_.root, complete(sum));
      case Collective::reduce_scatter:
      case Collective::reduce_scatter_v: return only_if(slice == rank, complete(sum));
      case Collective::broadcast: return given(claim_.root, slice);
      case Collective::scatter: return only_if(slice == rank, given(claim_.root, slice));
      case Collective::gather: return only_if(rank == claim_.root, given(slice, slice));
      case Collective::all_gather:
      case Collective::all_gather_v: return given(slice, slice);
      case Collective::all_to_all:
      case Collective::all_to_all_v: return given(slice, rank);
      default: return std::nullopt;
    }
  }

  const ExpectedResult& claim_;
  const Schedules& schedules_;
  int size_;
  int slices_;
  std::size_t slots_;
  std::vector<Rank> ranks_;
  std::vector<Channel> channels_;
};

}  // namespace

std::string run_on_numbers(const ExpectedResult& expected, const Schedules& schedules,
                           std::mt19937& random) {
  Interpreter interpreter(expected, schedules, random);
  const int size = static_cast<int>(schedules.size());
  for (bool moved = true; moved;) {
    moved = false;
    const int first = static_cast<int>(random() % size);
    for (int i = 0; i < size && !moved; ++i) {
      while (interpreter.try_step((first + i) % size)) {
        moved = true;
        if (random() % 4 == 0) break;
      }
    }
  }
  for (int rank = 0; rank < size; ++rank) {
    if (!interpreter.finished(rank)) return fmt::format("rank {} is stuck", rank);
  }
  return interpreter.check_outputs();
}

}  // namespace shoal::detail::test
