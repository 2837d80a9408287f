// A rank table as a tree. It holds only the keys that the formats define, so its size is bounded
// by the limit on ranks whatever else the file contains.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "rank_table/source.hpp"

namespace shoal::detail::rank_table {

inline constexpr std::size_t max_depth = 32;
inline constexpr std::size_t max_ranks = 65'536;

struct Node {
  enum class Kind { null, literal, string, list, object };

  // The member with this key, or null.
  const Node* member(std::string_view name) const;
  // The same, but a value of null or "" counts as left out.
  const Node* given(std::string_view name) const;
  // As in `"rank_id": "3"`, for messages.
  std::string quote() const;

  Kind kind = Kind::null;
  std::string_view key;  // Empty for the root and for the entries of a list.
  std::string text;      // A string's content, or the spelling of a number, a boolean or null.
  std::size_t offset = 0;
  std::vector<Node> children;
};

// Refuses an empty file, bad syntax, a key with two values, and whatever is over a limit.
Node parse_document(const Source& source);

}  // namespace shoal::detail::rank_table
