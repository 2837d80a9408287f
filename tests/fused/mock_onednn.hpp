// A mock of oneDNN 3's matmul primitive, which plays processors that the tests do not run on.
#pragma once

#include <atomic>

namespace shoal::test {

// The library exports one, as `mock_onednn`. A test sets the first fields before any product.
struct MockOneDnn {
  enum Type { f16 = 1, bf16, f32, s32, s8, u8 };

  unsigned isa = 0;
  const char* implementation = "";
  long refused_inner = 0;  // It has no primitive for this inner size.
  std::atomic<int> created = 0;
  std::atomic<int> executed[u8 + 1]{};  // By the type of the left matrix.
  std::atomic<int> rounded = 0;         // Those with a 16-bit output.
};

}  // namespace shoal::test
