#include "engine/trace/trace_names.hpp"

#include <algorithm>

#include "algorithms/registry.hpp"
#include "fused/fusions.hpp"

namespace shoal::detail {

const TraceNames& TraceNames::get() {
  // Never destroyed: other threads may still make calls while the process exits.
  static const TraceNames* const names = new TraceNames;
  return *names;
}

TraceNames::TraceNames() {
  for (const auto& row : collective_table) collectives.push_back(add(row.name));
  for (const auto& row : fusion_table()) fusions.push_back(add(row.name));
  for (const auto& row : data_type_table) types.push_back(add(row.name));
  for (const auto& row : reduce_table) ops.push_back(add(row.name));
  quantizations = {0, add(to_string(Quantization::int8)), add(to_string(Quantization::fp8))};
  outcomes.push_back(add(trace_format::success));
  for (const char* code : {"invalid_argument", "unsupported", "mismatch", "timeout", "peer_died",
                           "peer_left", "aborted", "system", "forked", "cancelled"}) {
    outcomes.push_back(add(code));
  }
  for (int collective = 0; collective < collective_count; ++collective) {
    for (const Algorithm& algorithm : algorithms_for(static_cast<Collective>(collective)))
      algorithms.at(collective).push_back(add(algorithm.name()));
  }
  relayed = add("relays");
  direct = add("direct");
}

TraceNames::Name TraceNames::add(std::string_view name) {
  const auto position = std::ranges::find(all_, name) - all_.begin();
  if (position == std::ssize(all_)) all_.emplace_back(name);
  return static_cast<Name>(position);
}

std::string TraceNames::text() const {
  std::string joined;
  for (const std::string& name : all_) joined.append(name).push_back('\0');
  return joined;
}

}  // namespace shoal::detail
