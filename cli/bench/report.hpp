#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "bench/cases.hpp"

namespace shoal::cli {

// What rank 0 prints: the table row by row, or JSON at the end, and progress on a terminal.
class Report {
 public:
  Report(const BenchOptions& options, int ranks, std::size_t cases);
  Report(const Report&) = delete;
  Report& operator=(const Report&) = delete;
  ~Report() { show_progress(""); }

  void begin(const Case& what);
  void add(const Result& result);
  // Also writes the chart, if one is wanted.
  void finish() const;

 private:
  void show_progress(const std::string& text) const;
  // As "4 ranks as processes, heap buffers".
  std::string setting() const;
  std::uint64_t wrong_elements() const;
  double mean_bus_bandwidth() const;
  void print_json() const;

  const BenchOptions& options_;
  int ranks_;
  std::size_t cases_;
  bool on_terminal_;
  std::vector<Result> results_;
};

}  // namespace shoal::cli
