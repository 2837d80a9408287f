// What rank 0 of `shoal bench` prints: a table or JSON, and progress on a terminal.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "bench/cases.hpp"

namespace shoal::cli {

class BenchReport {
 public:
  BenchReport(const BenchOptions& options, int ranks, std::size_t cases);
  BenchReport(const BenchReport&) = delete;
  BenchReport& operator=(const BenchReport&) = delete;
  ~BenchReport() { show_progress(""); }

  void begin(const Case& what);
  void add(const Result& result);
  // Also writes the chart, if one is wanted.
  void finish() const;

 private:
  void show_progress(const std::string& text) const;
  // As "4 ranks as processes, heap buffers".
  std::string describe_job() const;
  void print_json() const;

  const BenchOptions& options_;
  int ranks_;
  std::size_t cases_;
  bool on_terminal_;
  std::vector<Result> results_;
  // Over the timings so far, both out of place and in place.
  int timings_ = 0;
  std::uint64_t wrong_elements_ = 0;
  double bus_bandwidth_sum_ = 0;
};

}  // namespace shoal::cli
