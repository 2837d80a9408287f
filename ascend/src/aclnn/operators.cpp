// The aclnn operators that are one of Shoal's fused calls.
#include <aclnnop/aclnn_all_gather_add.h>
#include <aclnnop/aclnn_all_gather_matmul.h>
#include <aclnnop/aclnn_matmul_all_reduce.h>
#include <aclnnop/aclnn_matmul_reduce_scatter.h>

#include "aclnn/executor.hpp"

namespace shoal::ascend {
namespace {

// The shape of the ranks' tensors, joined along dimension 0.
Sizes joined(Sizes sizes, int ranks) {
  if (__builtin_mul_overflow(sizes[0], ranks, sizes.data())) {
    refuse(codes::invalid, "the gathered tensor would be too large.");
  }
  return sizes;
}

// The operands of x1 times x2 plus bias. All but the last dimension of x1 are its rows.
struct MatmulOperands {
  MatmulOperands(const aclTensor* x1, const aclTensor* x2, const aclTensor* bias,
                 const aclTensor* output)
      : left(OpTensor::required(x1, "x1")),
        right(OpTensor::required(x2, "x2")),
        bias(OpTensor::optional(bias, "bias")),
        out(OpTensor::required(output, "output")) {}

  Matmul checked(std::size_t max_dimensions) const {
    left.check_is_float();
    left.check_dimensions(2, max_dimensions);
    right.check_dimensions(2, 2);
    left.check(left.sizes, left);
    right.check({left.sizes.back(), right.sizes[1]}, left, true);
    bias.check({right.sizes[1]}, left);
    if (!has_matmul()) {
      refuse(codes::unsupported, "matrix products need oneDNN, which cannot be loaded here.");
    }
    std::size_t rows = 1;
    for (const std::int64_t size : std::span(left.sizes).first(left.sizes.size() - 1)) rows *= size;
    return {.left = left.elements,
            .right = right.elements,
            .rows = rows,
            .inner = static_cast<std::size_t>(right.sizes[0]),
            .columns = static_cast<std::size_t>(right.sizes[1]),
            .right_is_transposed = !right.is_contiguous(),
            .bias = bias.elements};
  }
  Sizes sizes() const {
    Sizes sizes = left.sizes;
    sizes.back() = right.sizes[1];
    return sizes;
  }

  OpTensor left;
  OpTensor right;
  OpTensor bias;
  OpTensor out;
};

void check_is_sum(const char* op) {
  if (std::string_view(&require(op, "reduceOp")) == "sum") return;
  refuse(codes::invalid, R"(reduceOp is "{:.32}", but must be "sum".)", op);
}

}  // namespace
}  // namespace shoal::ascend

using namespace shoal::ascend;

aclnnStatus aclnnAllGatherAddGetWorkspaceSize(const aclTensor* a, const aclTensor* b, char* group,
                                              int64_t rankSize, const aclTensor* cOut,
                                              const aclTensor* gatherOut, uint64_t* workspaceSize,
                                              aclOpExecutor** executor) {
  const char* const function = __func__;
  return aclnn_call(function, [&] {
    OpBuilder builder("aclnnAllGatherAdd", workspaceSize, executor);
    const auto part = OpTensor::required(a, "a");
    const auto addend = OpTensor::required(b, "b");
    const auto sum = OpTensor::required(cOut, "cOut");
    const auto gathered = OpTensor::optional(gatherOut, "gatherOut");
    part.check_is_float();
    part.check_dimensions(1, SIZE_MAX);
    const Comm& comm = builder.find_group(group);
    if (rankSize != comm.size) {
      refuse(codes::invalid, "rankSize is {}, but the group has {} ranks.", rankSize, comm.size);
    }
    if (comm.chip != nullptr) {
      comm.chip->check_all_gather_add(function, part.elements.type, part.sizes, comm.size,
                                      part.is_contiguous() && addend.is_contiguous() &&
                                          sum.is_contiguous() && gathered.is_contiguous());
    }
    part.check(part.sizes, part);
    for (const OpTensor* whole : {&addend, &sum, &gathered}) {
      whole->check(joined(part.sizes, comm.size), part);
    }
    builder.use({&part, &addend, &sum, &gathered});
    builder.all_gather_add(part.elements, addend.elements, sum.elements, gathered.elements);
  });
}

aclnnStatus aclnnAllGatherMatmulGetWorkspaceSize(
    const aclTensor* x1, const aclTensor* x2, const aclTensor* bias, const char* group,
    int64_t gatherIndex, int64_t /*commTurn*/, int64_t /*streamMode*/, const aclTensor* output,
    const aclTensor* gatherOut, uint64_t* workspaceSize, aclOpExecutor** executor) {
  return aclnn_call(__func__, [&] {
    OpBuilder builder("aclnnAllGatherMatmul", workspaceSize, executor);
    const MatmulOperands product(x1, x2, bias, output);
    const auto gathered = OpTensor::optional(gatherOut, "gatherOut");
    const int ranks = builder.find_group(group).size;
    if (gatherIndex != 0) {
      refuse(codes::invalid, "gatherIndex is {}, but only x1 (0) can be gathered.", gatherIndex);
    }
    const shoal::Matmul matmul = product.checked(2);
    product.out.check(joined(product.sizes(), ranks), product.left);
    // Frameworks pass an empty tensor when they want none.
    if (gathered.elements.count != 0)
      gathered.check(joined(product.left.sizes, ranks), product.left);
    builder.use({&product.left, &product.right, &product.bias, &product.out, &gathered});
    builder.all_gather_matmul(matmul, product.out.elements, gathered.elements);
  });
}

aclnnStatus aclnnMatmulReduceScatterGetWorkspaceSize(
    const aclTensor* x1, const aclTensor* x2, const aclTensor* bias, const char* group,
    const char* reduceOp, int64_t /*commTurn*/, int64_t /*streamMode*/, const aclTensor* output,
    uint64_t* workspaceSize, aclOpExecutor** executor) {
  return aclnn_call(__func__, [&] {
    OpBuilder builder("aclnnMatmulReduceScatter", workspaceSize, executor);
    const MatmulOperands product(x1, x2, bias, output);
    const int ranks = builder.find_group(group).size;
    check_is_sum(reduceOp);
    const shoal::Matmul matmul = product.checked(2);
    const Sizes whole = product.sizes();
    if (whole[0] % ranks != 0) {
      refuse(codes::invalid, "x1 has {} rows, which do not divide among {} ranks.", whole[0],
             ranks);
    }
    product.out.check({whole[0] / ranks, whole[1]}, product.left);
    builder.use({&product.left, &product.right, &product.bias, &product.out});
    builder.matmul_reduce_scatter(matmul, product.out.elements);
  });
}

aclnnStatus aclnnMatmulAllReduceGetWorkspaceSize(const aclTensor* x1, const aclTensor* x2,
                                                 const aclTensor* bias, const char* group,
                                                 const char* reduceOp, int64_t /*commTurn*/,
                                                 int64_t /*streamMode*/, const aclTensor* output,
                                                 uint64_t* workspaceSize,
                                                 aclOpExecutor** executor) {
  return aclnn_call(__func__, [&] {
    OpBuilder builder("aclnnMatmulAllReduce", workspaceSize, executor);
    const MatmulOperands product(x1, x2, bias, output);
    builder.find_group(group);
    check_is_sum(reduceOp);
    const shoal::Matmul matmul = product.checked(3);
    product.out.check(product.sizes(), product.left);
    builder.use({&product.left, &product.right, &product.bias, &product.out});
    builder.matmul_all_reduce(matmul, product.out.elements);
  });
}

aclnnStatus aclnnAllGatherAdd(void* /*workspace*/, uint64_t /*workspaceSize*/,
                              aclOpExecutor* executor, aclrtStream stream) {
  return execute(__func__, executor, stream);
}

aclnnStatus aclnnAllGatherMatmul(void* /*workspace*/, uint64_t /*workspaceSize*/,
                                 aclOpExecutor* executor, aclrtStream stream) {
  return execute(__func__, executor, stream);
}

aclnnStatus aclnnMatmulReduceScatter(void* /*workspace*/, uint64_t /*workspaceSize*/,
                                     aclOpExecutor* executor, aclrtStream stream) {
  return execute(__func__, executor, stream);
}

aclnnStatus aclnnMatmulAllReduce(void* /*workspace*/, uint64_t /*workspaceSize*/,
                                 aclOpExecutor* executor, aclrtStream stream) {
  return execute(__func__, executor, stream);
}
