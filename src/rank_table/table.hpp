// Interprets a parsed rank table, in any of Ascend's formats, as hosts and ranks.
#pragma once

#include <string>
#include <string_view>

#include "shoal/rank_table.hpp"

namespace shoal::detail::rank_table {

// `read_rank_table` for bytes that are already in memory. Errors call the file `name`.
RankTable parse(std::string_view name, std::string bytes);

}  // namespace shoal::detail::rank_table
