#include "text.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <fstream>

#include "errors.hpp"

namespace shoal::cli {
namespace {

constexpr std::array<std::string_view, 5> units = {"B", "KiB", "MiB", "GiB", "TiB"};

std::optional<double> bytes_in(std::string_view unit) {
  std::string upper;
  for (const unsigned char letter : unit) {
    if (letter != ' ') upper += static_cast<char>(std::toupper(letter));
  }
  if (upper.empty() || upper == "B") return 1;
  for (std::size_t power = 1; power < units.size(); ++power) {
    const std::string prefix(units[power].substr(0, 1));
    if (upper == prefix || upper == prefix + "B" || upper == prefix + "IB") {
      return std::pow(1024.0, power);
    }
  }
  return std::nullopt;
}

}  // namespace

std::size_t parse_size(std::string_view option, std::string_view text) {
  double number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  const auto unit = bytes_in({end, text.end()});
  if (error != std::errc{} || !unit || !(number >= 0)) {
    refuse("{}: \"{}\" is not a size. Give bytes, as 4096, 64K, 16M, 1G or 4KiB.", option, text);
  }
  const double bytes = number * *unit;
  // Below this a double holds every whole number.
  if (bytes >= 0x1p53) refuse("{}: \"{}\" is too large.", option, text);
  if (*unit == 1 && bytes != std::floor(bytes)) {
    refuse("{}: \"{}\" is not a whole number of bytes.", option, text);
  }
  return static_cast<std::size_t>(bytes);
}

std::string format_size(double bytes) {
  std::size_t power = 0;
  for (; bytes >= 1024 && power + 1 < units.size(); ++power) bytes /= 1024;
  return fmt::format("{:.4g} {}", bytes, units[power]);
}

std::string counted(std::size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string format_ranges(const std::vector<int>& numbers) {
  std::string text;
  for (std::size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] - 1 == numbers[last]) ++last;
    text += fmt::format("{}{}", first == 0 ? "" : ",", numbers[first]);
    if (last > first) text += fmt::format("-{}", numbers[last]);
  }
  return text;
}

void print_table(const std::vector<TableRow>& rows, std::string_view alignments,
                 std::string_view indent, std::size_t max_width) {
  std::vector<std::size_t> widths(alignments.size());
  for (const TableRow& row : rows) {
    for (std::size_t i = 0; row.size() > 1 && i < row.size(); ++i) {
      widths[i] = std::max(widths[i], std::min(row[i].size(), max_width));
    }
  }
  for (const TableRow& row : rows) {
    std::string line(indent);
    for (std::size_t i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - std::min(widths[i], row[i].size()), ' ');
      line += (alignments[i] == 'l' ? row[i] + padding : padding + row[i]) + "  ";
    }
    line.erase(line.find_last_not_of(' ') + 1);
    fmt::print("{}\n", line);
  }
}

void write_plot(const std::string& path, const std::string& svg) {
  std::ofstream file(path);
  if (!file) refuse("--plot: cannot write {}: {}.", path, std::strerror(errno));
  file << svg;
  file.close();
  checked(file ? 0 : -1, ("write " + path).c_str());
}

}  // namespace shoal::cli
