// The fused calls, for shoal/fused.py, which has checked the tensors' shapes.
#include <c10/util/accumulate.h>

#include "backend.hpp"

namespace shoal::pytorch {

void Backend::fuse(const std::string& name, const at::Tensor& in, const at::Tensor& operand,
                   const std::optional<at::Tensor>& per_column, const at::Tensor& out,
                   const std::optional<at::Tensor>& intermediate, bool is_transposed,
                   float epsilon) {
  const std::string title = "shoal:" + name;
  const auto plan = [&](Request& request) {
    // Refuses a type that has no sum. A chip's limits are not about these calls.
    [[maybe_unused]] const Reduction sum(request.name, c10d::ReduceOp::SUM, in.scalar_type(),
                                         nullptr);
    Buffers& buffers = request.buffers();
    const Input first = buffers.read(in);
    const Input second = buffers.read(operand);
    const Input row = per_column ? buffers.read(*per_column) : Input();
    const Output result = buffers.write(out);
    const Output extra = intermediate ? buffers.write(*intermediate) : Output();
    request.overwrites(out);
    if (intermediate) request.overwrites(*intermediate);
    if (name == "all_gather_add") return request.all_gather_add(first, second, result, extra);
    if (name == "all_reduce_add_rms_norm") {
      return request.all_reduce_add_rms_norm(first, second, row, epsilon, result, extra);
    }
    const Matmul matmul{
        first,
        second,
        static_cast<std::size_t>(c10::multiply_integers(in.sizes().slice(0, in.dim() - 1))),
        static_cast<std::size_t>(in.size(-1)),
        static_cast<std::size_t>(out.size(-1)),
        is_transposed,
        row};
    if (name == "all_gather_matmul") return request.all_gather_matmul(matmul, result, extra);
    if (name == "matmul_all_reduce") return request.matmul_all_reduce(matmul, result);
    request.matmul_reduce_scatter(matmul, result);
  };
  run({c10d::OpType::UNKNOWN, title.c_str(), in, out, /*is_async=*/false}, plan);
}

}  // namespace shoal::pytorch
