#include "schedule/schedule.hpp"

#include <algorithm>

namespace shoal::detail {

Slices Slices::compact(std::vector<int> slices) {
  const int stride = slices.size() > 1 ? slices[1] - slices[0] : 1;
  const auto uneven = [&](int a, int b) { return b - a != stride; };
  if (stride < 0 || std::ranges::adjacent_find(slices, uneven) != slices.end()) {
    return of(std::move(slices));
  }
  return {slices.front(), static_cast<int>(slices.size()), stride};
}

void ScheduleBuilder::add(Slices slices, std::vector<StepOperand> sources,
                          std::vector<StepOperand> destinations, bool completes) {
  schedule_.steps.push_back({std::max(schedule_.rounds - 1, 0), std::move(slices),
                             std::move(sources), std::move(destinations), completes});
}

namespace {

bool may_be_zero_copy(const Schedule& schedule, std::size_t index, bool in_place) {
  const Step& send = schedule.steps[index];
  const BufferKind source = send.sources.front().buffer;
  // The next pass over the schedule reuses the scratch.
  if (source == BufferKind::scratch) return false;
  if (source == BufferKind::input && !in_place) return true;

  std::vector<bool> is_sent(schedule.slices);
  for (int i = 0; i < send.slices.count; ++i) is_sent[send.slices.at(i, schedule.slices)] = true;
  std::vector<StepOperand> readers = send.destinations;
  for (std::size_t next = index + 1; next < schedule.steps.size(); ++next) {
    const Step& step = schedule.steps[next];
    if (step.round > send.round) {
      for (const StepOperand& from : step.sources) {
        std::erase_if(readers, [&](const StepOperand& each) { return each.peer == from.peer; });
      }
      if (readers.empty()) return true;
    }
    if (step.destinations.front().buffer != BufferKind::output) continue;
    // In place, a copy from the input to the output writes nothing.
    if (in_place && step.sources.size() == 1 && step.sources.front().buffer == BufferKind::input)
      continue;
    for (int i = 0; i < step.slices.count; ++i) {
      if (is_sent[step.slices.at(i, schedule.slices)]) return false;
    }
  }
  return true;
}

}  // namespace

std::vector<bool> zero_copy_steps(const Schedule& schedule, bool in_place) {
  std::vector<bool> zero_copy(schedule.steps.size());
  for (std::size_t index = 0; index < zero_copy.size(); ++index) {
    zero_copy[index] = schedule.steps[index].sends() && may_be_zero_copy(schedule, index, in_place);
  }
  return zero_copy;
}

}  // namespace shoal::detail
