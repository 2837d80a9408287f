#include "base/settings.hpp"

#include <array>
#include <charconv>
#include <cstdio>
#include <cstdlib>

#include "base/fail.hpp"
#include "base/names.hpp"
#include "base/process.hpp"

namespace shoal::detail {
namespace {

constexpr std::array<std::string_view, 6> family_names = {
    "mesh", "ring", "rhd", "nhr", "hierarchical", "concurrent_mesh_nhr"};
constexpr std::array<std::string_view, 3> level_names = {"warn", "info", "debug"};
constexpr std::array<std::string_view, 4> transport_names = {"auto", "shm", "tcp", "ucx"};
constexpr std::array<std::string_view, 2> switch_names = {"0", "1"};

// The first name is the default.
std::size_t choice(const char* variable, std::span<const std::string_view> valid) {
  const auto value = environment(variable);
  return value ? find_name(variable, *value, valid) : 0;
}

Seconds parse_timeout(std::string_view text) {
  double seconds = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), seconds);
  if (error != std::errc{} || end != text.end() || !(seconds > 0)) {
    fail(ErrorCode::invalid_argument,
         "\"{}\" is not a valid SHOAL_TIMEOUT. Give a positive number of seconds, as 60 or 0.5.",
         text);
  }
  return Seconds(seconds);
}

void print(std::string_view level, std::string_view text) {
  const NoCancellation no_cancellation;
  // One write, so that the lines of several ranks do not mix.
  std::fputs(fmt::format("shoal {}: {}\n", level, text).c_str(), stderr);
}

}  // namespace

Clock::time_point deadline_after(Seconds limit) {
  if (limit > Seconds(1e9)) return Clock::time_point::max();
  return Clock::now() +
         std::chrono::duration_cast<Clock::duration>(limit.count() > 0 ? limit : Seconds(0));
}

std::string_view to_string(Family family) { return family_names.at(static_cast<int>(family)); }

Family parse_family(std::string_view name, std::string_view what) {
  return static_cast<Family>(find_name(what, name, family_names));
}

Settings Settings::from_environment() {
  Settings settings;
  if (const auto name = environment("SHOAL_ALGORITHM")) {
    settings.algorithm = parse_family(*name, "SHOAL_ALGORITHM");
  }
  if (const auto text = environment("SHOAL_TIMEOUT")) settings.timeout = parse_timeout(*text);
  settings.reproducible = choice("SHOAL_REPRODUCIBLE", switch_names) == 1;
  settings.log_level = static_cast<LogLevel>(choice("SHOAL_LOG", level_names));
  const std::string_view transport = transport_names.at(choice("SHOAL_TRANSPORT", transport_names));
  if (transport != "auto" && transport != "shm") {
    fail(ErrorCode::unsupported,
         "SHOAL_TRANSPORT={} is not available: this version has only shared memory (auto or shm).",
         transport);
  }
  return settings;
}

Settings Settings::with(const Options& options) const {
  Settings settings = *this;
  if (!options.algorithm.empty()) settings.algorithm = parse_family(options.algorithm);
  if (options.timeout) {
    if (!(options.timeout->count() > 0)) {
      fail(ErrorCode::invalid_argument, "the timeout must be positive, not {} s.",
           options.timeout->count());
    }
    settings.timeout = *options.timeout;
  }
  return settings;
}

void Settings::log(LogLevel level, std::string_view text) const {
  if (logs(level)) print(level_names.at(static_cast<int>(level)), text);
}

void warn(std::string_view text) { print("warn", text); }

std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

}  // namespace shoal::detail
