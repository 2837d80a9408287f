#include "bench/meter.hpp"

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdlib>
#include <cstring>

#include "bench/shape.hpp"
#include "errors.hpp"
#include "shoal/memory.hpp"

namespace shoal::cli {
namespace {

using Clock = std::chrono::steady_clock;

// The first builds the plan and shows roughly how long a call takes. The second warms the caches.
constexpr int warm_up_samples = 2;
constexpr double run_seconds = 2;
constexpr double shortest_sample_seconds = 100e-6;
constexpr double longest_sample_seconds = 10e-3;

double seconds(Clock::duration time) { return std::chrono::duration<double>(time).count(); }

}  // namespace

std::size_t largest_bytes(std::span<const Case> cases) {
  std::size_t largest = 0;
  for (const Case& each : cases) largest = std::max(largest, each.bytes());
  return largest;
}

Meter::Meter(Communicator world, std::span<const Case> cases, const BenchOptions& options)
    : world_(std::move(world)),
      input_(make_buffer(largest_bytes(cases), options.buffers == "shoal")),
      output_(make_buffer(largest_bytes(cases), options.buffers == "shoal")),
      sample_seconds_(std::clamp(run_seconds / static_cast<double>(2 * samples * cases.size()),
                                 shortest_sample_seconds, longest_sample_seconds)) {
  if (options.device == "cuda") gpu_.emplace(world_, largest_bytes(cases));
}

Meter::Buffer Meter::make_buffer(std::size_t bytes, bool from_shoal) {
  constexpr std::size_t line = 64;
  bytes = (bytes / line + 1) * line;
  void* memory = from_shoal ? allocate(bytes) : std::aligned_alloc(line, bytes);
  if (memory == nullptr) {
    throw Error(ErrorCode::system, fmt::format("cannot allocate {} bytes. Lower -e.", bytes));
  }
  std::memset(memory, 0, bytes);
  return {static_cast<std::byte*>(memory), from_shoal ? deallocate : std::free};
}

Result Meter::measure(const Case& what) {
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

Timing Meter::time(const Case& what, bool in_place) {
  const Shape shape(what, world_.rank(), world_.size());
  std::array<double, samples> times{};
  std::uint64_t wrong_elements = 0;
  int calls = 1;
  for (int index = -warm_up_samples; index < samples; ++index) {
    const Sample all = combine(sample(what.series, shape, in_place, calls));
    if (index >= 0) times[index] = all.seconds_in_call;
    wrong_elements = std::max(wrong_elements, all.wrong_elements);
    calls = static_cast<int>(std::max(1.0, sample_seconds_ / std::max(1e-7, all.seconds_in_all)));
  }
  std::sort(times.begin(), times.end());
  return timing_of(what, world_.size(), times[samples / 2], wrong_elements);
}

Meter::Sample Meter::sample(const Series& series, const Shape& shape, bool in_place, int calls) {
  const int rank = world_.rank();
  const int ranks = world_.size();
  const std::size_t width = size_of(series.type);
  const auto place_in = [&](std::byte* input, std::byte* output) {
    return std::pair(in_place ? output + shape.in_offset * width : input,
                     output + (in_place ? shape.out_offset * width : 0));
  };
  const auto [in, out] = place_in(input_.get(), output_.get());
  const auto [call_in, call_out] =
      gpu_ ? place_in(gpu_->input(), gpu_->output()) : std::pair(in, out);

  Call call{.collective = series.collective,
            .op = series.op.value_or(Reduce::sum),
            .peer = has_root(series.collective) ? bench_root : 0,
            .in_parts = shape.in_parts,
            .out_parts = shape.out_parts};
  if (series.collective != Collective::barrier) {
    call.in = {call_in, shape.in_count, series.type};
    call.out = {call_out, shape.out_count, series.type};
  }
  const bool point_to_point = series.collective == Collective::send;
  Batch ring;
  if (point_to_point) ring.send(call.in, (rank + 1) % ranks).recv(call.out, shape.runs[0].source);

  std::uint64_t most_wrong = 0;
  Clock::duration in_calls{};
  const auto begin = Clock::now();
  for (int made = 0; made < calls; ++made, ++shift_) {
    reference_->of(rank).write(in, shift_, shape.in_count);
    if (gpu_) gpu_->copy(in, call_in, shape.in_count * width);
    world_.barrier();
    const auto start = Clock::now();
    point_to_point ? run(ring) : run(call);
    in_calls += Clock::now() - start;
    // No check may take a core, or memory bandwidth, from a rank that is still being timed.
    world_.barrier();

    if (gpu_) gpu_->copy(call_out, out, shape.out_count * width);
    std::uint64_t wrong = 0;
    const std::byte* next = out;
    for (const Shape::Run& run : shape.runs) {
      wrong += reference_->of(run.source).differences(next, run.position + shift_, run.count);
      next += run.count * width;
    }
    most_wrong = std::max(most_wrong, wrong);
  }
  saw_wrong_elements_ = saw_wrong_elements_ || most_wrong > 0;
  return {seconds(in_calls) / calls, seconds(Clock::now() - begin) / calls, most_wrong};
}

Meter::Sample Meter::combine(const Sample& own) const {
  std::vector<Sample> each(world_.size());
  world_.all_gather({&own, sizeof own, DataType::uint8},
                    {each.data(), each.size() * sizeof own, DataType::uint8});
  Sample all;
  for (const Sample& sample : each) {
    all.seconds_in_call = std::max(all.seconds_in_call, sample.seconds_in_call);
    all.seconds_in_all = std::max(all.seconds_in_all, sample.seconds_in_all);
    all.wrong_elements += sample.wrong_elements;
  }
  return all;
}

}  // namespace shoal::cli
