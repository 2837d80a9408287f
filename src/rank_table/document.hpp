// Parses a rank table into a JSON tree. The tree holds only the keys that the formats define, so
// the limit on ranks bounds its size, whatever else the file contains.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "rank_table/source.hpp"

namespace shoal::detail::rank_table {

struct JsonNode {
  enum class Kind { null, literal, string, list, object };

  // The member with this key, or null.
  const JsonNode* member(std::string_view name) const;
  // The same, but a value of null or "" counts as left out.
  const JsonNode* non_empty_member(std::string_view name) const;
  // Formats it for a message, as in `"rank_id": "3"`.
  std::string quote() const;

  Kind kind = Kind::null;
  std::string_view key;    // Empty for the root and for the entries of a list.
  std::string text;        // A string's content, or the spelling of a number, a boolean or null.
  std::size_t offset = 0;  // In the source text.
  std::vector<JsonNode> children;
};

// Throws on an empty file, bad syntax, a key with two values, or anything over a limit.
JsonNode parse_document(const SourceText& source);

}  // namespace shoal::detail::rank_table
