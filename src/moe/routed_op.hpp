// A call of a mixture of experts: its checks, and the flows that it runs once all ranks agree.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "moe/agreement.hpp"
#include "shoal/call.hpp"

namespace shoal::detail {

// For one thread at a time. It keeps its memory from call to call.
class RoutedOp {
 public:
  virtual ~RoutedOp() = default;

  virtual CommonArguments common_arguments(const Call& call) const = 0;
  virtual std::string describe(const CommonArguments& arguments) const = 0;
  // Throws if an argument is bad. `number` is the call's in its group. Returns what `Agreement`
  // takes as its `assignments`.
  virtual std::span<const std::size_t> start(const Call& call, std::uint64_t number) = 0;
  // Begins the flow that follows `finished` others, or returns null when the call has completed.
  virtual Flow* next_flow(int finished, const Agreement& agreement) = 0;
};

std::unique_ptr<RoutedOp> make_route(const MoeSetting& setting);
std::unique_ptr<RoutedOp> make_dispatch(const MoeSetting& setting);
std::unique_ptr<RoutedOp> make_combine(const MoeSetting& setting);

}  // namespace shoal::detail
