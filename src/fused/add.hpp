// The fusions that add to each piece of a collective's output as it arrives.
#pragma once

#include "fused/fusions.hpp"

namespace shoal::detail {

InnerCollective check_add(const ArgumentChecker& check, const Call& call, std::size_t rank,
                          std::size_t size);
std::unique_ptr<FusedOp> make_add(const FusedOp::Setting& setting);

InnerCollective check_add_rms_norm(const ArgumentChecker& check, const Call& call, std::size_t rank,
                                   std::size_t size);
std::unique_ptr<FusedOp> make_add_rms_norm(const FusedOp::Setting& setting);

}  // namespace shoal::detail
