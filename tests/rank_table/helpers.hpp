// Helpers that parse, edit and print rank tables in tests.
#pragma once

#include <gtest/gtest.h>

#include <ostream>
#include <string>
#include <string_view>

#include "rank_table/table.hpp"
#include "shoal/error.hpp"

namespace shoal {

inline void PrintTo(const RankTable::Rank& rank, std::ostream* out) {
  *out << "host " << rank.host << " device " << rank.device;
}

inline void PrintTo(const RankTable::Host& host, std::ostream* out) {
  *out << host.id << " at " << host.address << ':' << host.port.value_or(0) << " in pod "
       << host.super_pod;
}

inline RankTable parse(std::string_view bytes) {
  return detail::rank_table::parse("t.json", std::string(bytes));
}

// The message of the error that `action` throws, or "accepted".
template <class Action>
std::string refusal_by(Action action) {
  try {
    action();
  } catch (const Error& error) {
    EXPECT_EQ(error.code(), ErrorCode::invalid_argument);
    return error.what();
  }
  return "accepted";
}

inline std::string refusal(std::string_view bytes) {
  return refusal_by([&] { parse(bytes); });
}

// Replaces every `from`, of which there must be one at least.
inline std::string edit(std::string_view original, std::string_view from, std::string_view to) {
  std::string text(original);
  EXPECT_NE(text.find(from), std::string::npos) << from;
  for (auto at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size())) {
    text.replace(at, from.size(), to);
  }
  return text;
}

}  // namespace shoal
