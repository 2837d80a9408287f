#include "bench/timer.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>

#include "errors.hpp"
#include "shoal/memory.hpp"
#include "support/clock.hpp"

namespace shoal::cli {
namespace {

// The first builds the plan and shows roughly how long a call takes. The second warms the caches.
constexpr int warm_up_samples = 2;
constexpr double run_seconds = 2;
constexpr double shortest_sample_seconds = 100e-6;
constexpr double longest_sample_seconds = 10e-3;

}  // namespace

std::size_t largest_bytes(std::span<const Case> cases) {
  return std::ranges::max(cases, {}, &Case::bytes).bytes();
}

CallTimer::CallTimer(Communicator world, std::span<const Case> cases, const BenchOptions& options)
    : world_(std::move(world)),
      input_(make_buffer(largest_bytes(cases), options.buffers == "shoal")),
      output_(make_buffer(largest_bytes(cases), options.buffers == "shoal")),
      sample_seconds_(std::clamp(run_seconds / static_cast<double>(2 * samples * cases.size()),
                                 shortest_sample_seconds, longest_sample_seconds)) {
  if (options.device == "cuda") gpu_.emplace(world_, largest_bytes(cases));
}

CallTimer::Buffer CallTimer::make_buffer(std::size_t bytes, bool from_shoal) {
  constexpr std::size_t line = 64;
  bytes = (bytes / line + 1) * line;
  void* memory = from_shoal ? allocate(bytes) : std::aligned_alloc(line, bytes);
  if (memory == nullptr) {
    throw Error(ErrorCode::system, fmt::format("cannot allocate {} bytes. Lower -e.", bytes));
  }
  std::memset(memory, 0, bytes);
  return {static_cast<std::byte*>(memory), from_shoal ? deallocate : std::free};
}

Result CallTimer::measure(const Case& what) {
  if (series_ != what.series) {
    series_ = what.series;
    reference_.emplace(what.series, world_.size());
  }
  Result result{what, time(what, false), std::nullopt};
  const Collective collective = what.series.collective;
  if (collective != Collective::send && collective != Collective::barrier) {
    result.in_place = time(what, true);
  }
  return result;
}

Timing CallTimer::time(const Case& what, bool in_place) {
  const RankBuffers buffers(what, world_.rank(), world_.size());
  std::array<double, samples> times{};
  std::uint64_t wrong_elements = 0;
  int calls = 1;
  for (int index = -warm_up_samples; index < samples; ++index) {
    const TimeSample all = combine(sample(what.series, buffers, in_place, calls));
    if (index >= 0) times[index] = all.seconds_in_call;
    wrong_elements = std::max(wrong_elements, all.wrong_elements);
    calls =
        static_cast<int>(std::max(1.0, sample_seconds_ / std::max(1e-7, all.seconds_with_checks)));
  }
  std::ranges::sort(times);
  return timing_of(what, world_.size(), times[samples / 2], wrong_elements);
}

CallTimer::TimeSample CallTimer::sample(const Series& series, const RankBuffers& buffers,
                                        bool in_place, int calls) {
  const int rank = world_.rank();
  const int ranks = world_.size();
  const std::size_t width = size_of(series.type);
  const auto place_in = [&](std::byte* input, std::byte* output) {
    return std::pair(in_place ? output + buffers.in_offset * width : input,
                     output + (in_place ? buffers.out_offset * width : 0));
  };
  const auto [in, out] = place_in(input_.get(), output_.get());
  const auto [call_in, call_out] =
      gpu_ ? place_in(gpu_->input(), gpu_->output()) : std::pair(in, out);

  Call call{.collective = series.collective,
            .op = series.op.value_or(Reduce::sum),
            .peer = traits_of(series.collective).has_root() ? bench_root : 0,
            .in_parts = buffers.in_parts,
            .out_parts = buffers.out_parts};
  if (series.collective != Collective::barrier) {
    call.in = {call_in, buffers.in_count, series.type};
    call.out = {call_out, buffers.out_count, series.type};
  }
  const bool point_to_point = series.collective == Collective::send;
  Batch ring;
  if (point_to_point)
    ring.send(call.in, (rank + 1) % ranks).recv(call.out, buffers.expected[0].source);
  const auto run = [&](const auto& work) { gpu_ ? gpu_->run(work) : world_.run(work); };

  std::uint64_t max_wrong = 0;
  Clock::duration in_calls{};
  const auto begin = Clock::now();
  for (int made = 0; made < calls; ++made, ++shift_) {
    reference_->of(rank).write(in, shift_, buffers.in_count);
    if (gpu_) gpu_->copy(in, call_in, buffers.in_count * width);
    world_.barrier();
    const auto start = Clock::now();
    point_to_point ? run(ring) : run(call);
    in_calls += Clock::now() - start;
    // No check may take a core, or memory bandwidth, from a rank that is still being timed.
    world_.barrier();

    if (gpu_) gpu_->copy(call_out, out, buffers.out_count * width);
    std::uint64_t wrong = 0;
    const std::byte* next = out;
    for (const RankBuffers::ExpectedRange& range : buffers.expected) {
      wrong += reference_->of(range.source).differences(next, range.position + shift_, range.count);
      next += range.count * width;
    }
    max_wrong = std::max(max_wrong, wrong);
  }
  saw_wrong_elements_ = saw_wrong_elements_ || max_wrong > 0;
  return {Seconds(in_calls).count() / calls, Seconds(Clock::now() - begin).count() / calls,
          max_wrong};
}

CallTimer::TimeSample CallTimer::combine(const TimeSample& own) const {
  std::vector<TimeSample> each(world_.size());
  world_.all_gather({&own, sizeof own, DataType::uint8},
                    {each.data(), each.size() * sizeof own, DataType::uint8});
  TimeSample all;
  for (const TimeSample& sample : each) {
    all.seconds_in_call = std::max(all.seconds_in_call, sample.seconds_in_call);
    all.seconds_with_checks = std::max(all.seconds_with_checks, sample.seconds_with_checks);
    all.wrong_elements += sample.wrong_elements;
  }
  return all;
}

}  // namespace shoal::cli
