// Sizes, counts, lists and tables, as the subcommands read and print them.
#pragma once

#include <charconv>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shoal::cli {

template <class Number>
std::optional<Number> whole_text_as(std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc{} || end != text.end()) return std::nullopt;
  return number;
}

// Reads 4096, 64K, 1.5M, 1GB or 4KiB, in any letter case. Every unit is a power of 1024, as in
// nccl-tests. An error names `option`.
std::size_t parse_size(std::string_view option, std::string_view text);
// As "512 B", "64 KiB" or "1.5 MiB".
std::string format_size(double bytes);
// As "1 rank" or "8 ranks".
std::string counted(std::size_t count, std::string_view noun);
// As taskset writes a list, "0-3,8,5", in the order given.
std::string format_ranges(const std::vector<int>& numbers);

// `alignments` has an 'l' or an 'r' for each column. A row of one cell spans all columns. A cell
// longer than `max_width` overflows, so that it does not push every other row apart.
using TableRow = std::vector<std::string>;
void print_table(const std::vector<TableRow>& rows, std::string_view alignments,
                 std::string_view indent = "  ", std::size_t max_width = 1000);

// Writes the file that --plot names.
void write_plot(const std::string& path, const std::string& svg);

}  // namespace shoal::cli
