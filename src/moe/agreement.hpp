// The first flow of a routed call, in which every rank learns all ranks' arguments. So they go on
// or refuse the call together, and no message has a length that its receiver does not expect.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "moe/flow.hpp"
#include "shoal/error.hpp"

namespace shoal::detail {

// The arguments that must be equal on all ranks.
using CommonArguments = std::array<std::uint64_t, 4>;

class RoutedOp;

class Agreement final : public DownwardFlow {
 public:
  using DownwardFlow::DownwardFlow;

  // `fault` says what is wrong with this rank's arguments, if anything. `assignments` is empty, or
  // says how many of this rank's go to each host, and lasts as long as the flow.
  void start(const CommonArguments& arguments, std::string_view fault,
             std::span<const std::size_t> assignments);

  // These two are for a finished flow. The error is the same on all ranks.
  std::optional<Error> find_refusal(const RoutedOp& op) const;
  std::size_t assignments_from(int source) const { return summaries_[source].assignments; }

 private:
  // It fits the cell of a channel in shared memory.
  struct Summary {
    CommonArguments arguments;
    std::uint64_t assignments;
    std::array<char, 184> fault;
  };

  std::size_t bytes_for(const TokenRange& /*range*/, Recipients /*recipients*/) const override {
    return sizeof(Summary);
  }
  void write(const TokenRange& range, const std::byte* message, Recipients recipients,
             std::byte* to) override;
  void deliver(const TokenRange& range, const std::byte* message) override;

  std::span<const std::size_t> assignments_;
  std::vector<Summary> summaries_;  // By rank.
};

}  // namespace shoal::detail
