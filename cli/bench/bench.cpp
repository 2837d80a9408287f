// `shoal bench`: checks the options, then starts the ranks, or runs as one of them.
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <mutex>
#include <thread>

#include "bench/chart.hpp"
#include "bench/report.hpp"
#include "bench/timer.hpp"
#include "commands.hpp"
#include "errors.hpp"
#include "run/placement.hpp"
#include "run/signals.hpp"
#include "shoal/init.hpp"
#include "text.hpp"

namespace shoal::cli {
namespace {

namespace fs = std::filesystem;

void check_plot_file(const fs::path& file) {
  if (file.extension() != ".svg") refuse("--plot: \"{}\" must end in .svg.", file.string());
  std::error_code ignored;
  if (fs::is_directory(file, ignored)) refuse("--plot: \"{}\" is a folder.", file.string());
  const fs::path written = fs::exists(file, ignored) ? file : file.parent_path() / ".";
  if (access(written.c_str(), W_OK) != 0) {
    const char* reason = std::strerror(errno);
    refuse("--plot: cannot write \"{}\": {}.", file.string(), reason);
  }
}

void check_device(const BenchOptions& options) {
  if (options.device == "cpu") return;
  if (options.device != "cuda")
    refuse("\"{}\" is not a valid device. Choose from: cpu, cuda.", options.device);
  if (options.buffers != "heap") refuse("--buffers chooses host memory, so it needs --device cpu.");
  // Opening a device throws an error that says what is missing. Here it is printed only once.
  if (cuda::device_count() == 0) const cuda::Device missing(0);
}

void check_memory(std::span<const Case> cases, int ranks) {
  const auto each = static_cast<double>(largest_bytes(cases));
  const double present = static_cast<double>(sysconf(_SC_PHYS_PAGES)) * getpagesize();
  if (2 * each * ranks > present) {
    refuse("two buffers of {} for each rank make {}, but this machine has {}. Lower -e or -n.",
           format_size(each), format_size(2 * each * ranks), format_size(present));
  }
}

// Returns this rank's exit status.
int run_rank(const Communicator& world, const BenchOptions& options) {
  const std::vector<Case> cases = cases_for(options, world.size());
  CallTimer timer(world, cases, options);
  std::optional<BenchReport> report;
  if (world.rank() == 0) report.emplace(options, world.size(), cases.size());
  for (const Case& each : cases) {
    if (report) report->begin(each);
    const Result result = timer.measure(each);
    if (report) report->add(result);
  }
  if (report) report->finish();
  // A launcher would cut the report short if another rank failed before its end.
  world.barrier();
  if (!timer.saw_wrong_elements()) return 0;
  std::fputs(fmt::format("shoal: rank {} got wrong elements.\n", world.rank()).c_str(), stderr);
  return exit_failed;
}

int run_threads(const BenchOptions& options, int ranks) {
  const std::vector<Cpus> cpus = place_ranks(ranks);
  const std::vector<Communicator> worlds = init_all(ranks, {.algorithm = options.algorithm});
  std::atomic<int> status = 0;
  std::once_flag failed;
  std::exception_ptr first_error;
  const auto abort_job = [&] {
    std::call_once(failed, [&] { first_error = std::current_exception(); });
    for (const Communicator& world : worlds) world.abort();
  };
  const auto rank_main = [&](int rank) {
    try {
      pin_to(cpus[rank]);
      status |= run_rank(worlds[rank], options);
    } catch (const std::exception&) {
      abort_job();
    }
  };

  std::vector<std::thread> threads;
  try {
    threads.reserve(ranks);
    for (int rank = 0; rank < ranks; ++rank)
      threads.push_back(start_thread_keeping_mask("bench-rank", [&, rank] { rank_main(rank); }));
  } catch (const std::exception&) {
    abort_job();
  }
  for (std::thread& thread : threads) thread.join();
  if (first_error) std::rethrow_exception(first_error);
  return status;
}

int run_processes(const BenchOptions& options, int ranks) {
  RunOptions job;
  job.ranks = ranks;
  job.command = {fs::read_symlink("/proc/self/exe"), "bench", options.collective, "--join"};
  const auto pass = [&](const char* name, const auto& value) {
    job.command.insert(job.command.end(), {name, fmt::format("{}", value)});
  };
  pass("-b", options.min_bytes);
  pass("-e", options.max_bytes);
  pass("-f", options.factor);
  pass("-d", options.type);
  pass("-o", options.op);
  pass("--buffers", options.buffers);
  pass("--device", options.device);
  if (!options.algorithm.empty()) pass("--algorithm", options.algorithm);
  if (!options.plot.empty()) pass("--plot", options.plot);
  if (options.json) job.command.emplace_back("--json");
  return run(job);
}

}  // namespace

int bench(const BenchOptions& options) {
  const Options settings{.algorithm = options.algorithm};
  if (options.join) return run_rank(init(settings), options);

  if (options.buffers != "heap" && options.buffers != "shoal") {
    refuse("\"{}\" is not a valid kind of buffer. Choose from: heap, shoal.", options.buffers);
  }
  check_device(options);
  const int usual_ranks = options.device == "cpu" ? usable_cores() : cuda::device_count();
  const int ranks = options.ranks > 0 ? options.ranks : std::max(2, usual_ranks);
  const std::vector<Case> cases = cases_for(options, ranks);
  if (!options.plot.empty()) {
    check_drawable(cases);
    check_plot_file(options.plot);
  }
  // A bad algorithm or setting fails here, so that not every rank prints the error.
  init_all(1, settings);

  if (options.ranks == 0 && !options.threads) {
    const Communicator world = init(settings);
    if (world.size() > 1) return run_rank(world, options);
  }
  check_memory(cases, ranks);
  return options.threads ? run_threads(options, ranks) : run_processes(options, ranks);
}

}  // namespace shoal::cli
