#include "settings.hpp"

#include <arpa/inet.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <set>

#include "errors.hpp"
#include "shoal/explain.hpp"

namespace shoal::ascend {
namespace {

using C = Collective;

constexpr Seconds default_execution_timeout{1800};
constexpr Seconds default_connect_timeout{120};
constexpr int max_devices = 1024;

std::atomic<bool> deterministic_by_default{false};

// Returns nothing if the variable is unset. `valid` describes the range in the error.
template <class Number>
std::optional<Number> number_in(const char* name, Number min, Number max, std::string_view valid) {
  const auto text = variable(name);
  if (!text) return std::nullopt;
  Number number{};
  const char* const end = text->data() + text->size();
  const auto [stop, error] = std::from_chars(text->data(), end, number);
  if (error == std::errc() && stop == end && number >= min && number <= max) return number;
  refuse(codes::invalid, "\"{}\" is not a valid {}. Give {}.", *text, name, valid);
}

Seconds timeout_in(const char* name, Seconds fallback) {
  const auto seconds = number_in<double>(name, 0, 1e18, "a number of seconds, or 0 for no limit");
  return !seconds ? fallback : *seconds == 0 ? Seconds::max() : Seconds(*seconds);
}

// Returns the text in lower case, and without spaces.
std::string normalized(std::string text) {
  std::erase_if(text, [](unsigned char each) { return std::isspace(each); });
  for (char& each : text) each = static_cast<char>(std::tolower(static_cast<unsigned char>(each)));
  return text;
}

// Leaves out empty pieces.
std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> pieces;
  for (std::size_t from = 0, to = 0; from < text.size(); from = to + 1) {
    to = std::min(text.find(separator, from), text.size());
    if (to > from) pieces.emplace_back(text.substr(from, to - from));
  }
  return pieces;
}

void warn_once(const std::string& text) {
  static std::mutex mutex;
  static auto& given = *new std::set<std::string>;
  const std::lock_guard lock(mutex);
  if (given.insert(text).second) std::fputs(("shoal warn: " + text + "\n").c_str(), stderr);
}

// Parses HCCL_ALGO, such as "level0:NA;level1:ring/broadcast=level1:NHR".
class AlgorithmReader {
 public:
  explicit AlgorithmReader(std::string setting) : setting_(std::move(setting)) {}

  std::vector<Options::Choice> read() {
    // Later choices replace earlier ones, so those for one operator go last.
    std::vector<std::string> entries = split(setting_, '/');
    std::stable_partition(entries.begin(), entries.end(),
                          [](const std::string& each) { return each.find('=') == each.npos; });
    for (const std::string& entry : entries) read_entry(entry);
    if (!unsupported_.empty()) {
      warn_once(
          fmt::format("HCCL_ALGO asks for {}, which Shoal lacks. It chooses for itself there.",
                      fmt::join(unsupported_, ", ")));
    }
    return choices_;
  }

 private:
  static constexpr std::pair<std::string_view, C> operators[] = {
      {"allreduce", C::all_reduce},
      {"reduce", C::reduce},
      {"broadcast", C::broadcast},
      {"allgather", C::all_gather},
      {"reducescatter", C::reduce_scatter},
      {"barrier", C::barrier},
      {"scatter", C::scatter},
      {"alltoall", C::all_to_all},
      {"alltoallv", C::all_to_all_v},
      {"alltoallvc", C::all_to_all_v},
      {"allgatherv", C::all_gather_v},
      {"reducescatterv", C::reduce_scatter_v}};
  static constexpr std::pair<std::string_view, std::string_view> algorithms[] = {
      {"fullmesh", "mesh"}, {"mesh", "mesh"}, {"ring", "ring"}, {"h-d_r", "rhd"}, {"nhr", "nhr"}};

  void read_entry(const std::string& entry) {
    const std::size_t equals = entry.find('=');
    const std::string only = equals == entry.npos ? "" : normalized(entry.substr(0, equals));
    std::array<std::string, 2> levels;
    for (const std::string& level : split(entry.substr(equals + 1), ';')) read_level(level, levels);
    const std::size_t before = choices_.size();
    for (const auto& [name, collective] : operators) {
      if (!only.empty() && only != name) continue;
      choices_.push_back({collective, levels[0], levels[1]});
      for (const std::string& level : levels) {
        if (!only.empty() && !level.empty() && !has_algorithm(collective, level)) {
          unsupported_.push_back(fmt::format("{} in {}", level, only));
        }
      }
    }
    if (choices_.size() != before) return;
    std::string valid;
    for (const auto& each : operators) valid.append(valid.empty() ? "" : ", ").append(each.first);
    refuse(codes::invalid, "\"{}\" in HCCL_ALGO is no operator. Choose from {}.", only, valid);
  }

  void read_level(const std::string& given, std::array<std::string, 2>& levels) {
    const std::string text = normalized(given);
    if (text.empty()) return;
    if (text.size() < 8 || !text.starts_with("level") || text[5] < '0' || text[5] > '3' ||
        text[6] != ':') {
      refuse(codes::invalid,
             "\"{}\" is not a valid HCCL_ALGO. Write it as level0:NA;level1:ring or "
             "broadcast=level1:NHR, with / between operators.",
             setting_);
    }
    const std::size_t level = text[5] - '0';
    const std::string name = text.substr(7);
    if (name == "na" || name == "null") return;
    for (const auto& [theirs, ours] : algorithms) {
      if (name != theirs || level >= levels.size()) continue;
      levels[level] = ours;
      return;
    }
    unsupported_.push_back(given);
  }

  std::string setting_;
  std::vector<Options::Choice> choices_;
  std::vector<std::string> unsupported_;
};

// The variable's IP address in canonical form, as libshoal compares it.
std::string address_in(const char* name) {
  const std::string given = *variable(name);
  const std::string text = given.substr(0, given.find('%'));
  for (const int family : {AF_INET, AF_INET6}) {
    in6_addr address{};
    std::array<char, INET6_ADDRSTRLEN> written{};
    if (inet_pton(family, text.c_str(), &address) == 1) {
      return inet_ntop(family, &address, written.data(), written.size());
    }
  }
  refuse(codes::invalid, "\"{}\" is not a valid {}. Give an IP address of this host.", given, name);
}

std::optional<bool> deterministic_in(const char* name) {
  const auto given = variable(name);
  if (!given) return std::nullopt;
  const std::string text = normalized(*given);
  if (text == "true" || text == "strict" || text == "1") return true;
  if (text == "false" || text == "0") return false;
  refuse(codes::invalid, "\"{}\" is not a valid {}. Choose from true, false, strict.", *given,
         name);
}

}  // namespace

std::optional<std::string> variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

DeviceBackend& chosen_backend() {
  const std::string name = variable("SHOAL_DEVICE").value_or("cpu");
  if (name == "cpu") return cpu_backend();
  if (name == "cuda") return cuda_backend();
  refuse(codes::invalid, "\"{}\" is not a valid SHOAL_DEVICE. Choose from cpu, cuda.", name);
}

int device_count() {
  return number_in("SHOAL_DEVICE_COUNT", 1, max_devices, "a number from 1 to 1024").value_or(8);
}

Seconds execution_timeout() {
  return timeout_in(variable("SHOAL_TIMEOUT") ? "SHOAL_TIMEOUT" : "HCCL_EXEC_TIMEOUT",
                    default_execution_timeout);
}

const char* interface_variable() {
  for (const char* name : {"SHOAL_SOCKET_IFNAME", "HCCL_IF_IP"}) {
    if (variable(name)) return name;
  }
  return "HCCL_SOCKET_IFNAME";
}

void set_deterministic(bool deterministic) { deterministic_by_default = deterministic; }

Options hccl_options(std::optional<bool> deterministic) {
  Options options;
  if (!variable("SHOAL_TIMEOUT")) {
    options.timeout = execution_timeout();
    options.start_timeout = timeout_in("HCCL_CONNECT_TIMEOUT", default_connect_timeout);
  }
  if (!variable("SHOAL_REPRODUCIBLE")) {
    options.reproducible = deterministic.value_or(
        deterministic_in("HCCL_DETERMINISTIC").value_or(deterministic_by_default));
  }
  if (const auto setting = variable("HCCL_ALGO"); setting && !variable("SHOAL_ALGORITHM")) {
    options.choices = AlgorithmReader(*setting).read();
  }
  const char* const source = interface_variable();
  options.interfaces =
      std::string_view(source) == "HCCL_IF_IP" ? address_in(source) : variable(source).value_or("");
  number_in<std::int64_t>("HCCL_BUFFSIZE", 1, INT64_MAX, "a positive number of megabytes");
  return options;
}

}  // namespace shoal::ascend
