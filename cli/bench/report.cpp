#include "bench/report.hpp"

#include <unistd.h>

#include <nlohmann/json.hpp>

#include "bench/chart.hpp"
#include "bench/timer.hpp"
#include "errors.hpp"
#include "text.hpp"

namespace shoal::cli {
namespace {

using Json = nlohmann::ordered_json;

void print_heading(Collective collective) {
  fmt::print(
      "#\n# {:<44}{:^32}{:>24}\n",
      fmt::format("{}{}", name_of(collective),
                  traits_of(collective).has_root() ? fmt::format(", root {}", bench_root) : ""),
      "out-of-place", "in-place");
  const std::string names =
      fmt::format("{:>11}{:>9}{:>9}{:>7}", "time", "algbw", "busbw", "#wrong");
  const std::string units = fmt::format("{:>11}{:>9}{:>9}", "(us)", "(GB/s)", "(GB/s)");
  fmt::print("#{0:>11}{1:>12}{2:>9}{3:>8}{4}{4}\n", "size", "count", "type", "redop", names);
  fmt::print("#{0:>11}{1:>12}{2:17}{3}{2:7}{3}\n", "(B)", "(elements)", "", units);
}

std::string columns_of(const std::optional<Timing>& timing) {
  if (!timing) return fmt::format("{0:>11}{0:>9}{0:>9}{0:>7}", "N/A");
  const double micros = timing->seconds * 1e6;
  return fmt::format(" {:10.{}f} {:8.2f} {:8.2f} {:6}", micros, micros < 1000 ? 2 : 0,
                     timing->algorithm_bandwidth, timing->bus_bandwidth, timing->wrong_elements);
}

bool has_type(const Series& series) { return series.collective != Collective::barrier; }

Json json_of(const std::optional<Timing>& timing) {
  if (!timing) return nullptr;
  return {{"time_us", timing->seconds * 1e6},
          {"algbw_gb_s", timing->algorithm_bandwidth},
          {"busbw_gb_s", timing->bus_bandwidth},
          {"wrong", timing->wrong_elements}};
}

}  // namespace

BenchReport::BenchReport(const BenchOptions& options, int ranks, std::size_t cases)
    : options_(options), ranks_(ranks), cases_(cases), on_terminal_(isatty(STDERR_FILENO) != 0) {
  if (options_.json) return;
  fmt::print("# Shoal {}: {}\n", SHOAL_VERSION, describe_job());
  fmt::print(
      "# A time is the slowest rank's mean, the median of {} samples. Every call is checked.\n",
      CallTimer::samples);
}

void BenchReport::begin(const Case& what) {
  const Collective collective = what.series.collective;
  if (!options_.json &&
      (results_.empty() || results_.back().what.series.collective != collective)) {
    print_heading(collective);
  }
  checked(std::fflush(stdout), "write the output");
  show_progress(fmt::format("[{}/{}] {} {}", results_.size() + 1, cases_, name_of(collective),
                            format_size(static_cast<double>(what.bytes()))));
}

void BenchReport::add(const Result& result) {
  show_progress("");
  results_.push_back(result);
  for (const std::optional<Timing>& timing :
       {std::optional(result.out_of_place), result.in_place}) {
    if (!timing) continue;
    ++timings_;
    wrong_elements_ += timing->wrong_elements;
    bus_bandwidth_sum_ += timing->bus_bandwidth;
  }
  if (options_.json) return;
  const Series& series = result.what.series;
  fmt::print("{:12} {:11} {:>8} {:>7}{}{}\n", result.what.bytes(), result.what.count,
             has_type(series) ? to_string(series.type) : "none",
             series.op ? to_string(*series.op) : "none", columns_of(result.out_of_place),
             columns_of(result.in_place));
}

void BenchReport::finish() const {
  if (options_.json) {
    print_json();
  } else {
    fmt::print("#\n# Wrong elements    : {} {}\n", wrong_elements_,
               wrong_elements_ == 0 ? "OK" : "FAILED");
    fmt::print("# Avg bus bandwidth : {:.2f} GB/s\n", bus_bandwidth_sum_ / timings_);
  }
  checked(std::fflush(stdout), "write the output");
  if (!options_.plot.empty()) write_plot(options_.plot, draw_chart(results_, describe_job()));
}

void BenchReport::show_progress(const std::string& text) const {
  if (on_terminal_) std::fputs(("\r\033[K" + text).c_str(), stderr);
}

std::string BenchReport::describe_job() const {
  std::string text = ranks_ == 1 ? "1 rank"
                                 : fmt::format("{} ranks as {}", ranks_,
                                               options_.threads ? "threads" : "processes");
  text += options_.device == "cuda"    ? ", GPU buffers"
          : options_.buffers == "heap" ? ", heap buffers"
                                       : ", buffers from shoal::allocate";
  if (!options_.algorithm.empty()) text += fmt::format(", {} where it applies", options_.algorithm);
  return text;
}

void BenchReport::print_json() const {
  Json rows = Json::array();
  for (const Result& result : results_) {
    const Series& series = result.what.series;
    rows.push_back({{"collective", name_of(series.collective)},
                    {"bytes", result.what.bytes()},
                    {"count", result.what.count},
                    {"type", has_type(series) ? Json(to_string(series.type)) : Json()},
                    {"op", series.op ? Json(to_string(*series.op)) : Json()},
                    {"out_of_place", json_of(result.out_of_place)},
                    {"in_place", json_of(result.in_place)}});
  }
  const Json all = {{"version", SHOAL_VERSION},
                    {"ranks", ranks_},
                    {"threads", options_.threads},
                    {"buffers", options_.buffers},
                    {"device", options_.device},
                    {"algorithm", options_.algorithm.empty() ? Json() : Json(options_.algorithm)},
                    {"wrong", wrong_elements_},
                    {"results", rows}};
  fmt::print("{}\n", all.dump(2));
}

}  // namespace shoal::cli
