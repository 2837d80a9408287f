// Times and checks calls, on one rank.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "bench/cases.hpp"
#include "bench/gpu.hpp"
#include "bench/rank_buffers.hpp"
#include "bench/reference.hpp"
#include "shoal/communicator.hpp"

namespace shoal::cli {

// Before each call the input is rewritten with new values and the ranks meet in a barrier, and
// after it the whole output is checked; none of that is timed. A sample is the slowest rank's mean,
// and a time is the median of the samples.
class CallTimer {
 public:
  static constexpr int samples = 5;

  // `cases` must hold all that will be measured: they set the buffers' size and the time for each.
  CallTimer(Communicator world, std::span<const Case> cases, const BenchOptions& options);

  // Every rank must call this, and all get the same result.
  Result measure(const Case& what);

  // On this rank. It does not rely on communication, since that is under test.
  bool saw_wrong_elements() const { return saw_wrong_elements_; }

 private:
  using Buffer = std::unique_ptr<std::byte, void (*)(void*)>;
  struct TimeSample {
    double seconds_in_call = 0;
    double seconds_with_checks = 0;
    std::uint64_t wrong_elements = 0;
  };

  static Buffer make_buffer(std::size_t bytes, bool from_shoal);
  Timing time(const Case& what, bool in_place);
  TimeSample sample(const Series& series, const RankBuffers& buffers, bool in_place, int calls);
  TimeSample combine(const TimeSample& own) const;

  Communicator world_;
  Buffer input_;
  Buffer output_;
  std::optional<Gpu> gpu_;  // If set, calls use its buffers, and the two above are host copies.
  double sample_seconds_;
  std::optional<Series> series_;
  std::optional<Reference> reference_;
  // Grows with each call and shifts the inputs, so that no earlier output is right again.
  std::size_t shift_ = 0;
  bool saw_wrong_elements_ = false;
};

std::size_t largest_bytes(std::span<const Case> cases);

}  // namespace shoal::cli
