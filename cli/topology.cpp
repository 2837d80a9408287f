// `shoal topology`: checks a rank table, and shows which ranks and devices each host has.
#include <fmt/core.h>

#include <algorithm>
#include <string>
#include <vector>

#include "commands.hpp"
#include "shoal/rank_table.hpp"
#include "text.hpp"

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

// Leaves out the columns that are empty below the heading.
void print_used_columns(const std::vector<TableRow>& rows) {
  std::vector<TableRow> shown(rows.size());
  for (std::size_t column = 0; column < rows[0].size(); ++column) {
    const auto is_empty = [&](const TableRow& row) { return row[column].empty(); };
    if (std::all_of(rows.begin() + 1, rows.end(), is_empty)) continue;
    for (std::size_t row = 0; row < rows.size(); ++row) {
      shown[row].push_back(is_empty(rows[row]) ? "-" : rows[row][column]);
    }
  }
  print_table(shown, std::string(rows[0].size(), 'l'), "", 40);
}

void print_summary(const std::string& file, const RankTable& table) {
  std::vector<std::vector<int>> ranks(table.hosts.size());
  std::vector<std::vector<int>> devices(table.hosts.size());
  for (int rank = 0; const auto [host, device] : table.ranks) {
    ranks[host].push_back(rank++);
    devices[host].push_back(device);
  }
  std::vector<TableRow> rows{
      {"host", "server", "address", "port", "super pod", "ranks", "devices"}};
  for (std::size_t i = 0; i < table.hosts.size(); ++i) {
    const RankTable::Host& host = table.hosts[i];
    rows.push_back({std::to_string(i), host.id, host.address,
                    host.port ? std::to_string(*host.port) : "", host.super_pod,
                    format_ranges(ranks[i]), format_ranges(devices[i])});
  }
  fmt::print("{}: {} on {}\n\n", file, counted(table.ranks.size(), "rank"),
             counted(table.hosts.size(), "host"));
  print_used_columns(rows);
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
