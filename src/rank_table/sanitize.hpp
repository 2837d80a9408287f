// Turns the lenient JSON that people write into strict JSON for the parser.
#pragma once

#include <string>

#include "rank_table/source.hpp"

namespace shoal::detail::rank_table {

// Returns the text with spaces in place of what JSON forbids: comments, code fences, trailing
// commas, leading zeros, unusual spaces, and tabs in strings. Every offset stays the same, so
// errors still point into the original.
std::string sanitize_json(const SourceText& source);

}  // namespace shoal::detail::rank_table
