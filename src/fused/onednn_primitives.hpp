// oneDNN's matmul primitives, which use AMX, AVX-512 BF16 and VNNI where the processor has them.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <vector>

#include "fused/gemm.hpp"
#include "fused/onednn.hpp"
#include "fused/openmp_team.hpp"
#include "fused/workspace.hpp"

namespace shoal::detail {

// Keeps the primitives that it used last, since making one compiles code. For one thread at a time,
// which may change from call to call.
class MatmulPrimitives {
 public:
  explicit MatmulPrimitives(const OneDnn& library) : library_(library) {}

  // False, with nothing done, if oneDNN has no fast primitive for this product. The types are
  // uint8 x int8 into int32, or one float type into float32 or itself.
  bool try_multiply(const Gemm& gemm, const OpenMpTeam& team);
  // Whether there is a fast one for ordinary shapes of that type of right matrix.
  static bool exist_for(const OneDnn& library, DataType right);

 private:
  using Object = std::unique_ptr<void, int (*)(void*)>;
  // All that a primitive is made for: sizes, strides, types, flags and the number of threads.
  using Key = std::array<std::size_t, 11>;
  struct Entry {
    Key key;
    Object primitive{nullptr, nullptr};  // Null if there is no fast one.
    std::vector<Object> memories{};      // Left, right, out and scratchpad.
    std::size_t scratchpad_bytes = 0;
  };

  const Entry& find(const Gemm& gemm, int threads);
  Entry make(const Key& key, const Gemm& gemm) const;

  const OneDnn& library_;
  Object stream_{nullptr, nullptr};
  std::vector<Entry> entries_;  // The one used last comes first.
  Workspace<std::byte> scratchpad_;
};

}  // namespace shoal::detail
