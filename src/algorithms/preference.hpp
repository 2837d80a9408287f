// What the user has asked of the choice of algorithm, by SHOAL_ALGORITHM or by `Options`.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "algorithms/registry.hpp"
#include "shoal/communicator.hpp"

namespace shoal::detail {

struct Preference {
  // One collective's families, as in `Options::Choice`.
  struct Levels {
    std::optional<Family> in_one_host;
    std::optional<Family> between_hosts;
    auto operator<=>(const Levels&) const = default;  // NOLINT(modernize-use-nullptr)
  };

  // Takes a family's name, or that of one variant. `setting` names the source in the error.
  void force(std::string_view name, std::string_view setting);
  void choose(const Options::Choice& choice);
  // As `force` takes it, or empty.
  std::string forced_name() const;

  auto operator<=>(const Preference&) const = default;  // NOLINT(modernize-use-nullptr)

  std::optional<Family> forced;
  bool reproducible = false;
  std::array<Levels, collective_count> levels{};  // They apply where no family is forced.
  std::string variant{};                          // Of the forced family, or empty for any.
};

}  // namespace shoal::detail
