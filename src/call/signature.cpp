#include "call/signature.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <vector>

#include "algorithms/registry.hpp"
#include "base/bounds.hpp"
#include "fused/fusions.hpp"

namespace shoal::detail {
namespace {

namespace fields = signature_fields;

// Whether the fields lie end to end and fill both words.
constexpr bool fill_both_words(std::initializer_list<SignatureField> all) {
  int bits = 0;
  for (const SignatureField& field : all) {
    if (64 * field.word + field.shift != bits || field.shift + field.width > 64) return false;
    bits += field.width;
  }
  return bits == 128;
}

static_assert(fill_both_words({fields::count, fields::algorithm, fields::collective, fields::type,
                               fields::op, fields::root, fields::tag}));
static_assert(fill_both_words({fields::count, fields::algorithm, fields::collective, fields::type,
                               fields::op, fields::fusion, fields::row_length, fields::tag}));

static_assert(max_elements <= fields::count.max());
static_assert(max_algorithms <= fields::algorithm.max());
static_assert(collective_count <= fields::collective.max());
static_assert(data_type_count <= fields::type.max());
static_assert(reduce_count <= fields::op.max());
static_assert(max_ranks <= fields::root.max());
static_assert(max_fusions <= fields::fusion.max());

}  // namespace

// Null for a plain call.
const FusionTraits* Signature::fusion() const {
  const auto number = has_root(collective()) ? 0 : get<std::size_t>(fields::fusion);
  return number == 0 || number > fusion_table().size() ? nullptr : &fusion_table()[number - 1];
}

bool Signature::is_routed() const { return fusion() != nullptr && fusion()->is_routed(); }

std::string_view Signature::name() const {
  return is_routed() ? fusion()->name : to_string(collective());
}

// Empty for a plain call.
std::string Signature::describe_fusion() const {
  if (fusion() == nullptr) return "";
  std::string text = fmt::format("fused with {}", fusion()->arithmetic);
  if (!fusion()->has_rows) return text;
  // Only the remainder of a row's length is kept, but that length divides the count.
  std::vector<std::uint64_t> rows;
  for (auto row = get<std::uint64_t>(fields::row_length); row <= count() && row < 1 << 30;
       row += row_modulus) {
    if (row != 0 && count() % row == 0) rows.push_back(row);
  }
  return rows.empty() ? text : fmt::format("{}, in rows of {}", text, fmt::join(rows, " or "));
}

std::string Signature::arguments() const {
  const Collective kind = collective();
  if (kind == Collective::barrier || is_routed()) return "";
  if (kind == Collective::all_to_all_v && count() == 0) return "uneven parts";
  std::vector<std::string> notes;
  if (reduces(kind)) notes.emplace_back(to_string(op()));
  if (quantization() != Quantization::none)
    notes.push_back(fmt::format("quantised to {}", to_string(quantization())));
  if (has_root(kind)) notes.push_back(fmt::format("root {}", root()));
  if (const std::string fused = describe_fusion(); !fused.empty()) notes.push_back(fused);
  if (is_point_to_point(kind)) notes.push_back(fmt::format("tag {}", tag()));
  return fmt::format("{}{}{}", is_uneven(kind) ? "parts of " : fmt::format("{} x ", count()),
                     to_string(type()),
                     notes.empty() ? "" : fmt::format(" ({})", fmt::join(notes, ", ")));
}

}  // namespace shoal::detail
