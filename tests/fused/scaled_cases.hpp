// Products with int8 matrices, scales and addends, against a float64 reference.
#pragma once

#include <array>

#include "fused/cases.hpp"

namespace shoal::test {

enum class Int8Side { neither, right, both };

inline constexpr std::array product_collectives{Collective::all_gather, Collective::reduce_scatter,
                                                Collective::all_reduce};

// `seed` picks the data, the types, the right matrix's layout and the optional arguments. For
// reduce_scatter, `sizes.rows` is what each rank gets.
void check_scaled_matmul(const Communicator& group, Collective collective, Int8Side int8,
                         Sizes sizes, std::uint64_t seed);

// Every pair of the largest values, summed `inner` times. The bias then takes all but a little
// away, so that the output shows the last bits of each sum.
void check_int8_extremes(const Communicator& alone, std::size_t rows, std::size_t inner);

}  // namespace shoal::test
