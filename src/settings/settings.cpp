#include "settings/settings.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "base/fail.hpp"
#include "base/float_mode.hpp"
#include "base/process.hpp"
#include "base/text.hpp"

namespace shoal::detail {
namespace {

constexpr std::array<std::string_view, 3> level_names = {"warn", "info", "debug"};
constexpr std::array<std::string_view, 4> transport_names = {"auto", "shm", "tcp", "ucx"};
constexpr std::array<std::string_view, 2> switch_names = {"0", "1"};

// The first name is the default.
std::size_t choice(const char* variable, std::span<const std::string_view> valid) {
  const auto value = environment(variable);
  return value ? find_name(variable, *value, valid) : 0;
}

// The number that is the whole of `text`, or else 0.
template <class Number>
Number number_or_zero(std::string_view text) {
  Number number = 0;
  return std::from_chars(text.begin(), text.end(), number).ptr == text.end() ? number : 0;
}

Seconds seconds_in(const char* variable, Seconds fallback) {
  const auto text = environment(variable);
  if (!text) return fallback;
  if (const auto seconds = number_or_zero<double>(*text); seconds > 0) return Seconds(seconds);
  fail(ErrorCode::invalid_argument,
       "\"{}\" is not a valid {}. Give a positive number of seconds, as 60 or 0.5.", *text,
       variable);
}

int threads_in(const char* variable) {
  const std::string text = environment(variable).value_or("1");
  const int threads = number_or_zero<int>(text);
  if (threads >= 1 && threads <= Settings::max_threads) return threads;
  fail(ErrorCode::invalid_argument, "\"{}\" is not a valid {}. Give a number from 1 to {}.", text,
       variable, Settings::max_threads);
}

CostFactors costs_in(const char* variable) {
  constexpr std::array<std::string_view, 3> names = {"waiting", "moving", "computing"};
  std::array<double, 3> factors{1, 1, 1};
  for (const std::string& item : split_list(environment(variable).value_or(""))) {
    const std::size_t equals = item.find('=');
    double& factor = factors.at(find_name("part of SHOAL_COSTS", item.substr(0, equals), names));
    factor = equals == item.npos ? 0 : number_or_zero<double>(item.substr(equals + 1));
    if (factor > 0 && factor < 1e6) continue;
    fail(ErrorCode::invalid_argument,
         "\"{}\" is not valid in {}. Give positive factors, as waiting=1.5,moving=2,computing=1.",
         item, variable);
  }
  return {factors[0], factors[1], factors[2]};
}

Rate parse_rate(std::string_view text) {
  constexpr std::array<std::string_view, 4> units = {"kbit", "mbit", "gbit", "tbit"};
  const std::size_t equals = text.find('=');
  double number = 0;
  const auto [end, error] = std::from_chars(text.begin() + (equals + 1), text.end(), number);
  std::string unit(end, text.end());
  for (char& each : unit) each = static_cast<char>(std::tolower(static_cast<unsigned char>(each)));
  if (unit.ends_with("/s")) unit.resize(unit.size() - 2);
  const auto* known = std::find(units.begin(), units.end(), unit);
  if (equals == 0 || equals == text.npos || error != std::errc{} ||
      !(number > 0 && number < 1e15) || known == units.end()) {
    fail(ErrorCode::invalid_argument,
         "\"{}\" is not valid in SHOAL_BANDWIDTH. Give measure, or rates as "
         "eth0=25Gbit,eth1=10Gbit, in Kbit, Mbit, Gbit or Tbit.",
         text);
  }
  return {std::string(text.substr(0, equals)),
          number * std::pow(1000.0, known - units.begin() + 1) / 8};
}

Seconds positive(Seconds timeout) {
  if (timeout.count() > 0) return timeout;
  fail(ErrorCode::invalid_argument, "the timeout must be positive, not {} s.", timeout.count());
}

}  // namespace

Settings Settings::from_environment() {
  Settings settings;
  if (const auto name = environment("SHOAL_ALGORITHM")) {
    settings.preference.force(*name, "SHOAL_ALGORITHM");
  }
  settings.timeout = seconds_in("SHOAL_TIMEOUT", settings.timeout);
  settings.keep_alive = seconds_in("SHOAL_KEEPALIVE", settings.keep_alive);
  settings.preference.reproducible = choice("SHOAL_REPRODUCIBLE", switch_names) == 1;
  // The choice of algorithm rests on the costs and rates, so all ranks must round them alike.
  settings.costs = in_default_float_mode([] { return costs_in("SHOAL_COSTS"); });
  settings.threads = threads_in("SHOAL_THREADS");
  settings.log_level = static_cast<LogLevel>(choice("SHOAL_LOG", level_names));
  settings.transport = static_cast<Transport>(choice("SHOAL_TRANSPORT", transport_names));
  settings.encrypts = choice("SHOAL_ENCRYPT", switch_names) == 1;
  if (settings.encrypts && settings.transport == Transport::ucx) {
    fail(ErrorCode::invalid_argument,
         "SHOAL_ENCRYPT=1 cannot be used with SHOAL_TRANSPORT=ucx, since UCX would send the data "
         "in clear. Use auto or tcp.");
  }
  settings.interfaces = environment("SHOAL_SOCKET_IFNAME").value_or("");
  const std::string rates = environment("SHOAL_BANDWIDTH").value_or("");
  settings.measure_rates = rates == "measure";
  if (!settings.measure_rates) {
    for (const std::string& each : split_list(rates)) {
      settings.rates.push_back(in_default_float_mode([&] { return parse_rate(each); }));
    }
  }
  return settings;
}

Settings Settings::with(const Options& options) const {
  Settings settings = *this;
  if (!options.algorithm.empty()) settings.preference.force(options.algorithm, "algorithm");
  for (const Options::Choice& each : options.choices) settings.preference.choose(each);
  if (options.timeout) settings.timeout = positive(*options.timeout);
  if (options.start_timeout) settings.start_timeout = positive(*options.start_timeout);
  settings.preference.reproducible = options.reproducible.value_or(preference.reproducible);
  if (!options.interfaces.empty()) settings.interfaces = options.interfaces;
  return settings;
}

void Settings::log(LogLevel level, std::string_view text) const {
  if (logs(level)) print_log_line(level_names.at(static_cast<int>(level)), text);
}

}  // namespace shoal::detail
