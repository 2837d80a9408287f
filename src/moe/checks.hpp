// The checks that the routed calls share.
#pragma once

#include <string>

#include "fused/argument_checker.hpp"
#include "moe/agreement.hpp"

namespace shoal::detail {

// With `rows` x `columns` elements of `type`. An empty buffer may have any type.
Argument typed(const ArgumentChecker& check, std::string_view name, Input buffer, DataType type,
               std::size_t rows, std::size_t columns);
// The first `rows` rows of a buffer that may have more.
Input leading_rows(Input buffer, std::size_t rows, std::size_t columns);

const RoutingTable& checked_table(const ArgumentChecker& check, const Routing& routing,
                                  const MoeSetting& setting);

// What ranks must agree on in a call that moves rows. `variant` is the call's own.
CommonArguments row_arguments(const Routing& routing, std::size_t hidden, DataType type,
                              std::uint64_t variant = 0);
// As "rows of 7168 x bfloat16 with the routing of call #3".
std::string describe_rows(const CommonArguments& arguments);

}  // namespace shoal::detail
