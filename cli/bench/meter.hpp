// Times and checks calls, on one rank.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "bench/cases.hpp"
#include "bench/gpu.hpp"
#include "bench/reference.hpp"
#include "shoal/communicator.hpp"

namespace shoal::cli {

struct Shape;

// Before each call the input is rewritten with new values and the ranks meet in a barrier, and
// after it the whole output is checked; none of that is timed. A sample is the slowest rank's mean,
// and a time is the median of the samples.
class Meter {
 public:
  static constexpr int samples = 5;

  // `cases` are all that will be measured, which sets the buffers' size and each one's share of
  // time.
  Meter(Communicator world, std::span<const Case> cases, const BenchOptions& options);

  // A collective. Every rank gets the same result.
  Result measure(const Case& what);

  // Known without any communication, which is what is under test.
  bool saw_wrong_elements() const { return saw_wrong_elements_; }

 private:
  using Buffer = std::unique_ptr<std::byte, void (*)(void*)>;
  struct Sample {
    double seconds_in_call = 0;
    double seconds_in_all = 0;
    std::uint64_t wrong_elements = 0;
  };

  static Buffer make_buffer(std::size_t bytes, bool from_shoal);
  Timing time(const Case& what, bool in_place);
  Sample sample(const Series& series, const Shape& shape, bool in_place, int calls);
  template <class CallOrBatch>
  void run(const CallOrBatch& calls) const {
    gpu_ ? gpu_->run(calls) : world_.run(calls);
  }
  Sample combine(const Sample& own) const;

  Communicator world_;
  Buffer input_;
  Buffer output_;
  std::optional<Gpu> gpu_;  // The calls then run on its buffers, and the two above are copies.
  double sample_seconds_;
  std::optional<Series> series_;
  std::optional<Reference> reference_;
  // Grows with each call and shifts the inputs, so that no earlier output is right again.
  std::size_t shift_ = 0;
  bool saw_wrong_elements_ = false;
};

std::size_t largest_bytes(std::span<const Case> cases);

}  // namespace shoal::cli
