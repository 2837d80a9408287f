// Byte counts as people write them.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace shoal::cli {

// Reads 4096, 64K, 1.5M, 1GB or 4KiB, in any letter case. Every unit is a power of 1024, as in
// nccl-tests. An error names `option`.
std::size_t parse_size(std::string_view option, std::string_view text);

// As "512 B", "64 KiB" or "1.5 MiB".
std::string format_size(double bytes);

}  // namespace shoal::cli
