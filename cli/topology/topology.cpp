#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "commands.hpp"
#include "shoal/rank_table.hpp"
#include "words.hpp"

namespace shoal::cli {
namespace {

void print_json(const RankTable& table) {
  fmt::print("{{\"ranks\": [");
  for (std::size_t rank = 0; rank < table.ranks.size(); ++rank) {
    fmt::print("{}\n  {{\"rank\": {}, \"host\": {}, \"device\": {}}}", rank == 0 ? "" : ",", rank,
               table.ranks[rank].host, table.ranks[rank].device);
  }
  fmt::print("\n]}}\n");
}

constexpr std::size_t columns = 7;
using RankRow = std::array<std::string, columns>;

// Leaves out the columns that are empty below the heading.
void print_rows(const RankRow& heading, const std::vector<RankRow>& rows) {
  constexpr std::size_t widest = 40;  // One long cell must not push every other row apart.
  std::array<std::size_t, columns> widths{};
  for (const RankRow& row : rows) {
    for (std::size_t i = 0; i < columns; ++i) {
      if (row[i].empty()) continue;
      widths[i] = std::max({widths[i], heading[i].size(), std::min(row[i].size(), widest)});
    }
  }
  const auto print = [&](const RankRow& row) {
    std::string line;
    for (std::size_t i = 0; i < columns; ++i) {
      if (widths[i] > 0) line += fmt::format("{:{}}  ", row[i].empty() ? "-" : row[i], widths[i]);
    }
    fmt::print("{}\n", line.erase(line.find_last_not_of(' ') + 1));
  };
  print(heading);
  for (const RankRow& row : rows) print(row);
}

void print_summary(const std::string& file, const RankTable& table) {
  std::vector<std::vector<int>> ranks(table.hosts.size());
  std::vector<std::vector<int>> devices(table.hosts.size());
  for (int rank = 0; const auto [host, device] : table.ranks) {
    ranks[host].push_back(rank++);
    devices[host].push_back(device);
  }
  std::vector<RankRow> rows;
  for (std::size_t i = 0; i < table.hosts.size(); ++i) {
    const RankTable::Host& host = table.hosts[i];
    rows.push_back({std::to_string(i), host.id, host.address,
                    host.port ? std::to_string(*host.port) : "", host.super_pod, as_runs(ranks[i]),
                    as_runs(devices[i])});
  }
  fmt::print("{}: {} on {}\n\n", file, counted(table.ranks.size(), "rank"),
             counted(table.hosts.size(), "host"));
  print_rows({"host", "server", "address", "port", "super pod", "ranks", "devices"}, rows);
  if (table.hosts.size() > 1 && table.hosts[table.ranks[0].host].address.empty()) {
    fmt::print(
        "\nThe table has no address for the host of rank 0. Give that server a \"host_ip\", or set "
        "MASTER_ADDR.\n");
  }
}

}  // namespace

int topology(const std::string& file, bool json) {
  const RankTable table = read_rank_table(file);
  if (json) {
    print_json(table);
  } else {
    print_summary(file, table);
  }
  return 0;
}

}  // namespace shoal::cli
