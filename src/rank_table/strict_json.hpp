#pragma once

#include <string>

#include "rank_table/source.hpp"

namespace shoal::detail::rank_table {

// The source's text with spaces over what people type but JSON forbids: comments, code fences,
// trailing commas, leading zeros, unusual spaces and tabs in strings. Every offset stays the same.
std::string strict_json(const Source& source);

}  // namespace shoal::detail::rank_table
