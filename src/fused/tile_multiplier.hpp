// The ways to multiply one tile, and the choice between them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "fused/gemm.hpp"
#include "fused/onednn_primitives.hpp"
#include "fused/openmp_team.hpp"
#include "fused/workspace.hpp"
#include "kernels/kernels.hpp"
#include "shoal/fused.hpp"

namespace shoal::detail {

enum class GemmMethod : std::uint8_t {
  float32,  // oneDNN's float32 product, of copies where a matrix is narrower.
  half,     // oneDNN's float16 or bfloat16 product.
  int8,     // oneDNN's int8 product.
  thin,     // Our own kernel, for few rows.
};

class TileMultiplier {
 public:
  TileMultiplier(const OneDnn& library, const Kernels& kernels)
      : library_(library), kernels_(kernels), primitives_(library) {}

  // For tiles of that many rows.
  GemmMethod method_for(const Matmul& matmul, std::size_t rows) const;
  // Two int8 matrices give exact int32 sums, and any others float32 ones. For the thin method, the
  // rows of the output must be padded as that kernel asks.
  void multiply(GemmMethod method, const Gemm& gemm, const OpenMpTeam& team);
  // Sums in float32 and rounds to the 16-bit type of all three matrices, if oneDNN can.
  bool try_multiply_and_round(const Gemm& gemm, const OpenMpTeam& team) {
    return primitives_.try_multiply(gemm, team);
  }

 private:
  void multiply_floats(Gemm gemm, const OpenMpTeam& team);
  void multiply_thin(const Gemm& gemm, const OpenMpTeam& team);
  bool try_multiply_halves(Gemm gemm, const OpenMpTeam& team);
  bool try_multiply_int8(const Gemm& gemm, const OpenMpTeam& team);
  void multiply_int8_in_parts(GemmMethod method, const Gemm& gemm, const OpenMpTeam& team);
  void widen(const std::byte* from, DataType type, float* to, std::size_t count) const;
  InputMatrix as_floats(InputMatrix matrix, std::size_t rows, std::size_t columns,
                        Workspace<std::byte>& space, const OpenMpTeam& team) const;

  const OneDnn& library_;
  const Kernels& kernels_;
  MatmulPrimitives primitives_;
  Workspace<std::byte> left_;
  Workspace<std::byte> right_;
  Workspace<std::byte> partial_sums_;
};

// Rows with room for `columns` elements, as the thin kernel needs them.
OutputMatrix padded_matrix(Workspace<std::byte>& space, std::size_t rows, std::size_t columns,
                           DataType type);

}  // namespace shoal::detail
