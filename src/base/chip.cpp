#include "shoal/chip.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <map>
#include <mutex>

#include "base/fail.hpp"
#include "base/process.hpp"

namespace shoal {
namespace {

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }

// Chips whose names start alike, and whose limits are the same.
struct Family {
  std::string_view prefix;
  bool (*has_model)(std::string_view suffix);
  Chip typical;  // What the bare prefix stands for.
};

constexpr Family families[] = {
    // Programs take a bare Ascend910B for the older 910, which has no bfloat16.
    {"Ascend910B",
     [](std::string_view suffix) {
       constexpr std::string_view models[] = {"1", "2", "2C", "3", "4", "4-1"};
       return std::ranges::count(models, suffix) != 0;
     },
     {"Ascend910B3", false, true, {256, 32, 7168, 32, 0}}},
    {"Ascend910_93",
     [](std::string_view suffix) {
       return suffix.size() == 2 && std::ranges::all_of(suffix, is_digit);
     },
     {"Ascend910_9391", false, true, {512, 1024, 8192, 1, 4}}},
    {"Ascend950",
     [](std::string_view suffix) {
       return !is_digit(suffix.front()) && std::ranges::all_of(suffix, [](unsigned char letter) {
         return std::isalnum(letter) != 0 || letter == '_';
       });
     },
     {"Ascend950", true, false, {}}},
};

// Callers keep the pointer, so each name's chip lives for ever.
const Chip* interned(const std::string& name, const Chip& limits) {
  static std::mutex mutex;
  static auto& chips = *new std::map<std::string, Chip>;
  const std::lock_guard lock(mutex);
  const auto [entry, is_new] = chips.try_emplace(name, limits);
  if (is_new) entry->second.name = entry->first;
  return &entry->second;
}

[[noreturn]] void refuse_on(const Chip& chip, std::string_view call, std::string_view limit) {
  detail::fail(ErrorCode::unsupported, "{}: {}, which SHOAL_SOC names, {}.", call, chip.name,
               limit);
}

}  // namespace

const Chip* Chip::from_environment() {
  const auto name = detail::environment("SHOAL_SOC");
  if (!name) return nullptr;
  for (const Family& family : families) {
    if (*name == family.prefix) return &family.typical;
    if (name->starts_with(family.prefix) && family.has_model(name->substr(family.prefix.size()))) {
      return interned(*name, family.typical);
    }
  }
  detail::fail(ErrorCode::invalid_argument,
               "\"{}\" is not a valid SHOAL_SOC. Choose a family from Ascend910B, Ascend910_93, "
               "Ascend950, or one of their chips, such as Ascend910B3 or Ascend910_9391.",
               *name);
}

const char* Chip::reported_name() {
  const Chip* chip = from_environment();
  return (chip != nullptr ? *chip : families[0].typical).name.data();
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
