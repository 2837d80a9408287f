// The SHOAL_ environment variables, and the `Options` that override them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "algorithms/preference.hpp"
#include "base/log.hpp"
#include "shoal/communicator.hpp"
#include "support/clock.hpp"

namespace shoal::detail {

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
  Seconds time_to_start() const { return start_timeout.value_or(timeout); }

  Preference preference;
  CostFactors costs;
  Seconds timeout{1800};
  std::optional<Seconds> start_timeout;
  int threads = 1;
  LogLevel log_level = LogLevel::warn;
  Transport transport = Transport::automatic;
  bool encrypts = false;
  std::string interfaces;  // In NCCL's syntax.
  std::vector<Rate> rates;
  bool measure_rates = false;
  Seconds keep_alive{30};
  int first_network = 0;  // Not a user's setting: measuring the second network sets it.
};

}  // namespace shoal::detail
