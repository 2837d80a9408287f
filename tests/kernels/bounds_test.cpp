// Each buffer here is an allocation of its exact size, so AddressSanitizer sees any stray access.
#include <gtest/gtest.h>

#include <vector>

#include "kernels/instruction_sets.hpp"

namespace shoal::test {
namespace {

using Bounds = InstructionSetTest;
using Bytes = std::vector<std::byte>;

INSTANTIATE_TEST_SUITE_P(, Bounds, Bounds::all(), Bounds::name);

TEST_P(Bounds, KernelsTouchOnlyTheirBuffers) {
  for (const std::size_t limit : {0, 1, 2, 4, 8, 15, 16, 31, 63, 64, 127, 255, 256, 511, 1279}) {
    for (const auto stores : {detail::Stores::cached, detail::Stores::streamed}) {
      for (const auto [type, op] : valid_operations()) {
        const std::size_t bytes = limit - limit % size_of(type);
        const Bytes first(bytes);
        const Bytes second(bytes);
        Bytes output(bytes, std::byte{0xff});
        const std::byte* sources[] = {first.data(), second.data()};
        kernel(type, op)({sources, 2, output.data(), bytes, 2, stores});
        ASSERT_TRUE(output == first) << bytes << " bytes of " << to_string(type);
      }
      const Bytes from(limit, std::byte{1});
      Bytes to(limit);
      kernels().copy(from.data(), to.data(), limit, stores);
      ASSERT_TRUE(to == from) << limit << " bytes";
    }
  }
}

}  // namespace
}  // namespace shoal::test
