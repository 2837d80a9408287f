#pragma once

#include <chrono>
#include <cstddef>
#include <filesystem>
#include <string>

namespace shoal::detail::rank_table {

inline constexpr std::size_t max_bytes = std::size_t{64} << 20;

// The bytes of a file or pipe. Refuses a pipe whose writer is silent for longer than `patience`.
std::string read_file(const std::filesystem::path& path,
                      std::chrono::milliseconds patience = std::chrono::minutes(1));

}  // namespace shoal::detail::rank_table
