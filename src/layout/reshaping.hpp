// Lets a reshape move nothing even where a minor factor is sharded, which its rule cannot say.
#pragma once

#include "shoal/infer.hpp"

namespace shoal::layouts {

// Removes a reshape's collectives if some layout of its result gives each rank the elements that it
// has. A sharded minor factor becomes segments, and segments that repeat become a sharded minor
// factor. So the heads of [batch, heads, ...] stay on their ranks in [batch x heads, ...].
void keep_reshape_local(OperatorPlan& plan);

}  // namespace shoal::layouts
