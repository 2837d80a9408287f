// Reads a rank table's bytes from a file or a pipe, with limits on size and on waiting.
#pragma once

#include <chrono>
#include <cstddef>
#include <filesystem>
#include <string>

namespace shoal::detail::rank_table {

inline constexpr std::size_t max_bytes = std::size_t{64} << 20;

// Throws if the file is too large, or is a pipe whose writer sends nothing for `idle_timeout`.
std::string read_file(const std::filesystem::path& path,
                      std::chrono::milliseconds idle_timeout = std::chrono::minutes(1));

}  // namespace shoal::detail::rank_table
