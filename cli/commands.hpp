// The subcommands of `shoal` and their options. Each returns the exit status, or throws an `Error`.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

namespace shoal::cli {

inline constexpr int exit_failed = 1;
inline constexpr int exit_bad_input = 2;
inline constexpr int max_ranks = 65536;

struct RunOptions {
  int ranks = 1;
  bool label = false;
  bool pin = true;
  bool keep_going = false;
  bool dry_run = false;
  bool npu = false;
  std::optional<double> grace_seconds;
  std::vector<std::string> command;
};
int run(const RunOptions& options);

struct BenchOptions {
  std::string collective = "all_reduce";
  int ranks = 0;  // 0 for one on each core.
  std::size_t min_bytes = 8;
  std::size_t max_bytes = std::size_t{64} << 20;
  double factor = 2;
  std::string type = "float32";
  std::string op = "sum";
  std::string algorithm;
  std::string buffers = "heap";
  std::string device = "cpu";
  bool threads = false;
  bool join = false;  // This process is one rank of a job that something else started.
  bool json = false;
  std::string plot;
};
int bench(const BenchOptions& options);

struct ExplainOptions {
  std::string collective;
  int ranks = 0;  // 0 to take the number from the rank table or the machine.
  int hosts = 0;  // 0 for one, or those of the rank table.
  std::size_t bytes = 0;
  std::string type = "float32";
  std::string op = "sum";
  int root = 0;
  int rank = 0;  // Whose steps to list.
  std::string rank_table;
  std::string machine;
  std::string placement;
  std::string algorithm;
  bool json = false;
  std::string plot;
};
int explain(const ExplainOptions& options);

struct LayoutOptions {
  std::string op;
  std::vector<std::string> words;  // Tensors and arguments.
  std::string mesh;
  std::string policy = "auto";
  std::string type = "float32";
  std::optional<std::string> to;
  std::string rule;
  bool list = false;
  bool draw = false;
  bool json = false;
  std::string plot;
};
int layout(const LayoutOptions& options);

struct StatusOptions {
  int pid = 0;
  bool json = false;
  bool watch = false;
};
int status(const StatusOptions& options);

int topology(const std::string& file, bool json);

// An empty `output` stands for timeline.pftrace in the folder.
int trace(const std::string& folder, const std::string& output);

}  // namespace shoal::cli
