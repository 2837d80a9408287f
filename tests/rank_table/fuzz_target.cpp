#include "fuzz_target.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <clocale>
#include <cstdlib>
#include <stdexcept>
#include <string>

#include "rank_table/table.hpp"
#include "shoal/error.hpp"

namespace shoal {
namespace {

void require(bool holds, std::string_view promise, std::string_view evidence = {}) {
  if (!holds) throw std::logic_error(fmt::format("broken promise: {}. {}", promise, evidence));
}

bool is_utf8(const char* text) {
  static const locale_t utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  require(utf8 != nullptr, "this system has the locale C.UTF-8");
  const locale_t before = uselocale(utf8);
  const bool valid = std::mbstowcs(nullptr, text, 0) != static_cast<std::size_t>(-1);
  uselocale(before);
  return valid;
}

void check_error(const Error& error) {
  const std::string_view message = error.what();
  require(error.code() == ErrorCode::invalid_argument, "bad input is an invalid argument", message);
  require(message.starts_with("rank table fuzzed.json"), "a message names the file", message);
  require(message.ends_with('.') || message.ends_with('?'), "a message is whole", message);
  require(message.size() < 1200, "a message is short", message);
  require(is_utf8(error.what()) &&
              std::none_of(message.begin(), message.end(), [](unsigned char c) { return c < ' '; }),
          "a message is one printable line", message);
}

std::string json_string(std::string_view text) {
  std::string quoted = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\') quoted += '\\';
    quoted += c;
  }
  return quoted + '"';
}

// A valid table that is written out again in version 1.0 must read the same.
void check_table(RankTable table) {
  std::vector<std::vector<std::string>> devices(table.hosts.size());
  for (int rank = 0; const auto [host, device] : table.ranks) {
    devices.at(host).push_back(fmt::format(R"({{"rank_id":{},"device_id":{}}})", rank++, device));
  }
  std::vector<std::string> servers;
  for (std::size_t i = 0; i < table.hosts.size(); ++i) {
    RankTable::Host& host = table.hosts[i];
    host.super_pod.clear();
    servers.push_back(fmt::format(
        R"({{"server_id":{},"host_ip":"{}","host_port":{},"device":[{}]}})", json_string(host.id),
        host.address, host.port.value_or(0), fmt::join(devices[i], ",")));
  }
  const std::string text = fmt::format(R"({{"server_list":[{}]}})", fmt::join(servers, ","));
  const RankTable again = detail::rank_table::parse("rewritten.json", text);
  require(again.ranks == table.ranks && again.hosts == table.hosts, "a table survives", text);
}

}  // namespace
}  // namespace shoal

int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  shoal::RankTable table;
  try {
    table = shoal::detail::rank_table::parse("fuzzed.json", std::string(data, data + size));
  } catch (const shoal::Error& error) {
    shoal::check_error(error);
    return 0;
  }
  shoal::check_table(std::move(table));
  return 0;
}
