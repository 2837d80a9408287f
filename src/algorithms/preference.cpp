#include "algorithms/preference.hpp"

#include <vector>

#include "base/fail.hpp"
#include "base/text.hpp"

namespace shoal::detail {
namespace {

// One of the flat families, or nothing for an empty name.
std::optional<Family> find_flat_family(std::string_view name) {
  if (name.empty()) return std::nullopt;
  std::vector<Family> valid;
  std::vector<std::string_view> names;
  for (const FamilyTraits& each : family_table) {
    if (!each.is_flat) continue;
    valid.push_back(each.value);
    names.push_back(each.name);
  }
  return valid[find_name("choice of algorithm", name, names)];
}

}  // namespace

void Preference::force(std::string_view name, std::string_view setting) {
  for (const Algorithm& each : all_algorithms()) {
    if (each.needs_hosts() || each.name() != name) continue;
    forced = each.family;
    variant = each.variant;
    return;
  }
  forced = find_row(setting, name, family_table).value;
  variant.clear();
}

void Preference::choose(const Options::Choice& choice) {
  const auto index = static_cast<std::size_t>(choice.collective);
  if (index >= levels.size()) {
    fail(ErrorCode::invalid_argument, "{} is not a valid collective.", index);
  }
  levels[index] = {find_flat_family(choice.in_one_host), find_flat_family(choice.between_hosts)};
}

std::string Preference::forced_name() const {
  if (!forced) return "";
  return std::string(to_string(*forced)) + (variant.empty() ? "" : " " + variant);
}

}  // namespace shoal::detail
