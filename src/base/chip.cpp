#include "shoal/chip.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "base/fail.hpp"
#include "base/process.hpp"
#include "base/text.hpp"

namespace shoal {
namespace {

constexpr Chip chips[] = {
    {"Ascend910B", false, true, {256, 32, 7168, 32, 0}},
    {"Ascend910_93", false, true, {512, 1024, 8192, 1, 4}},
    {"Ascend950", true, false, {}},
};

[[noreturn]] void refuse_on(const Chip& chip, std::string_view call, std::string_view limit) {
  detail::fail(ErrorCode::unsupported, "{}: {}, which SHOAL_SOC names, {}.", call, chip.name,
               limit);
}

}  // namespace

const Chip* Chip::from_environment() {
  const auto name = detail::environment("SHOAL_SOC");
  return name ? &detail::find_row("SHOAL_SOC", *name, chips) : nullptr;
}

void Chip::check_reduces(std::string_view call, DataType type) const {
  const bool is_wide = type == DataType::uint64 || type == DataType::float64;
  const bool is_signed_or_float = type <= DataType::int64 || is_float(type);
  if (is_wide ? reduces_uint64_and_float64 : is_signed_or_float) return;
  refuse_on(
      *this, call,
      fmt::format("cannot reduce {}{}", to_string(type), is_wide ? ". That takes Ascend950" : ""));
}

void Chip::check_all_gather_add(std::string_view call, DataType type,
                                std::span<const std::int64_t> part, int ranks,
                                bool contiguous) const {
  constexpr std::array<std::int64_t, 2> only_part{240, 256};
  const auto takes_only = [&](std::string_view only, const auto& given) {
    refuse_on(*this, call, fmt::format("takes only {}, not {}", only, given));
  };
  if (!has_all_gather_add) {
    refuse_on(*this, call, "has no AllGatherAdd. That takes Ascend910B or Ascend910_93");
  }
  if (type != DataType::float16) takes_only("float16", to_string(type));
  if (ranks != 2) takes_only("2 ranks", ranks);
  if (!std::ranges::equal(part, only_part)) {
    takes_only("an input of [240, 256]", fmt::format("[{}]", fmt::join(part, ", ")));
  }
  if (!contiguous) takes_only("contiguous tensors", "strided ones");
}

void Chip::check_moe(std::string_view call, DataType type, const ExpertChoices& choices,
                     std::size_t hidden, const Experts& experts) const {
  const auto at_most = [&](std::size_t limit, std::string_view things, std::size_t given) {
    if (given > limit)
      refuse_on(*this, call, fmt::format("takes at most {} {}, not {}", limit, things, given));
  };
  if (type == DataType::float32) refuse_on(*this, call, "takes only float16 and bfloat16 tokens");
  at_most(16, "experts for a token", choices.top_k);
  at_most(1024, "experts", experts.count);
  at_most(moe.max_tokens, "tokens", choices.tokens);
  at_most(moe.max_shared_experts, "shared experts on ranks of their own",
          experts.shared_ranks == 0 ? 0 : experts.shared_count);
  if (hidden < moe.min_hidden || hidden > moe.max_hidden || hidden % moe.hidden_multiple != 0) {
    refuse_on(*this, call,
              fmt::format("takes hidden sizes from {} to {} in steps of {}, not {}", moe.min_hidden,
                          moe.max_hidden, moe.hidden_multiple, hidden));
  }
}

}  // namespace shoal
