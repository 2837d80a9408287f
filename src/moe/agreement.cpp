#include "moe/agreement.hpp"

#include <fmt/core.h>

#include <cstring>

#include "moe/routed_op.hpp"

namespace shoal::detail {

void Agreement::start(const CommonArguments& arguments, std::string_view fault,
                      std::span<const std::size_t> assignments) {
  assignments_ = assignments;
  summaries_.resize(setting.tree.size());
  Summary& own = summaries_[setting.tree.rank()] = {arguments, 0, {}};
  fault.copy(own.fault.data(), own.fault.size() - 1);
  begin();
}

void Agreement::write(const TokenRange& range, const std::byte* message, Recipients recipients,
                      std::byte* to) {
  if (range.role == TreeRole::source) {
    Summary& own = summaries_[range.source];
    own.assignments = assignments_.empty() ? 0 : assignments_[recipients.host];
    message = reinterpret_cast<const std::byte*>(&own);
  }
  std::memcpy(to, message, sizeof(Summary));
}

void Agreement::deliver(const TokenRange& range, const std::byte* message) {
  if (range.role != TreeRole::source)
    std::memcpy(&summaries_[range.source], message, sizeof(Summary));
}

std::optional<Error> Agreement::find_refusal(const RoutedOp& op) const {
  // Arguments that differ come first, since they may be why an id is out of range.
  for (int rank = 1; rank < setting.tree.size(); ++rank) {
    if (summaries_[rank].arguments == summaries_[0].arguments) continue;
    return Error(
        ErrorCode::mismatch,
        fmt::format("rank {} passed {}, but rank 0 passed {}. All ranks must agree.", rank,
                    op.describe(summaries_[rank].arguments), op.describe(summaries_[0].arguments)));
  }
  for (int rank = 0; rank < setting.tree.size(); ++rank) {
    const char* const fault = summaries_[rank].fault.data();
    if (*fault != 0)
      return Error(ErrorCode::invalid_argument, fmt::format("on rank {}, {}", rank, fault));
  }
  return std::nullopt;
}

}  // namespace shoal::detail
