#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shoal/communicator.hpp"

namespace shoal::detail {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// Saturates, so that an infinite limit is a time that never comes.
Clock::time_point deadline_after(Seconds limit);

enum class Family : std::uint8_t { mesh, ring, rhd, nhr, hierarchical, concurrent_mesh_nhr };
std::string_view to_string(Family family);

// A collective's `Options::Choice`.
struct Levels {
  std::optional<Family> in_one_host;
  std::optional<Family> between_hosts;

  auto operator<=>(const Levels&) const = default;  // NOLINT(modernize-use-nullptr)
};
using LevelTable = std::array<Levels, collective_count>;

enum class LogLevel : std::uint8_t { warn, info, debug };

enum class Transport : std::uint8_t { automatic, shm, tcp, ucx };

struct Rate {
  std::string interface;
  double bytes_per_second;
};

// How much longer than the model of one host predicts each part of a call takes on this machine.
struct CostFactors {
  double waiting = 1;
  double moving = 1;
  double computing = 1;
};

// Read once, when a job starts. A bad value is an error that lists the valid ones.
struct Settings {
  static constexpr int max_threads = 16;

  static Settings from_environment();
  Settings with(const Options& options) const;

  bool logs(LogLevel level) const { return level <= log_level; }
  void log(LogLevel level, std::string_view text) const;
  void force(std::string_view name, std::string_view what);
  // As `force` takes it, or empty.
  std::string forced() const;
  Seconds time_to_start() const { return start_timeout.value_or(timeout); }

  std::optional<Family> algorithm;
  std::string variant;  // Of mesh, or empty for either.
  CostFactors costs;
  LevelTable levels{};
  Seconds timeout{1800};
  std::optional<Seconds> start_timeout;
  bool reproducible = false;
  int threads = 1;
  LogLevel log_level = LogLevel::warn;
  Transport transport = Transport::automatic;
  std::string interfaces;  // In NCCL's syntax.
  std::vector<Rate> rates;
  bool measure_rates = false;
  Seconds keep_alive{30};
  int first_network = 0;  // No user sets it: it lets a group measure the second.
};

// Prints the two as one line. Never throws, so destructors and handlers may call it.
void warn(std::string_view text, std::string_view cause = {});

// An empty variable counts as unset.
std::optional<std::string> environment(const char* name);

}  // namespace shoal::detail
