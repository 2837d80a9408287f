// The names that a trace file lists once, so that a record needs only a byte for each.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "shoal/traits.hpp"
#include "support/trace_format.hpp"

namespace shoal::detail {

class TraceNames {
 public:
  using Name = trace_format::Name;

  static const TraceNames& get();

  const std::string& operator[](Name name) const { return all_[name]; }
  // As `trace_format::Header` holds them.
  std::string text() const;

  // Each is indexed by the value that it names.
  std::vector<Name> collectives, fusions, types, ops, quantizations;
  std::vector<Name> outcomes;  // Success, and then each `ErrorCode`.
  std::array<std::vector<Name>, collective_count> algorithms;
  Name relayed, direct;  // The two ways of a routed call.

 private:
  TraceNames();
  Name add(std::string_view name);

  std::vector<std::string> all_{""};
};

}  // namespace shoal::detail
