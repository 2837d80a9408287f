#include "call/signature.hpp"

#include <fmt/format.h>

#include <array>
#include <vector>

namespace shoal::detail {

// Empty for a plain call.
std::string Signature::fusion() const {
  constexpr std::array kinds{"", "add", "matmul", "add and rms_norm"};
  const std::uint64_t kind = has_root(collective()) ? 0 : rest >> 16 & 3;
  if (kind == 0) return "";
  std::string text = fmt::format("fused with {}", kinds.at(kind));
  if (kind == field(Fusion::Kind::add)) return text;
  // Only its remainder is kept, but it divides the count.
  std::vector<std::uint64_t> rows;
  for (std::uint64_t row = rest >> 18 & 0x3fff; row <= count && row < 1 << 30; row += row_modulus) {
    if (row != 0 && count % row == 0) rows.push_back(row);
  }
  return rows.empty() ? text : fmt::format("{}, in rows of {}", text, fmt::join(rows, " or "));
}

std::string Signature::arguments() const {
  const Collective kind = collective();
  if (kind == Collective::barrier) return "";
  if (kind == Collective::all_to_all_v && count == 0) return "uneven parts";
  std::string notes;
  const auto note = [&](std::string_view text) {
    notes.append(notes.empty() ? "" : ", ").append(text);
  };
  if (reduces(kind)) note(to_string(op()));
  if (has_root(kind)) note(fmt::format("root {}", root()));
  if (const std::string fused = fusion(); !fused.empty()) note(fused);
  if (is_transfer(kind)) note(fmt::format("tag {}", tag()));
  return fmt::format("{}{}{}", is_uneven(kind) ? "parts of " : fmt::format("{} x ", count),
                     to_string(type()), notes.empty() ? "" : " (" + notes + ")");
}

}  // namespace shoal::detail
