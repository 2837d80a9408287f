#include "transport/signature.hpp"

#include <fmt/core.h>

#include "base/collective.hpp"

namespace shoal::detail {

std::string Signature::arguments() const {
  const Collective kind = collective();
  if (kind == Collective::barrier) return "";
  std::string notes;
  const auto note = [&](std::string_view text) {
    notes.append(notes.empty() ? "" : ", ").append(text);
  };
  if (reduces(kind)) note(to_string(op()));
  if (has_root(kind)) note(fmt::format("root {}", root()));
  if (is_transfer(kind)) note(fmt::format("tag {}", tag()));
  return fmt::format("{}{}{}", is_uneven(kind) ? "parts of " : fmt::format("{} x ", count),
                     to_string(type()), notes.empty() ? "" : " (" + notes + ")");
}

}  // namespace shoal::detail
