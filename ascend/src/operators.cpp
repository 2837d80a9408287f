// The aclnn operators, as Shoal's fused calls. None needs a workspace.
#include <aclnnop/aclnn_all_gather_add.h>
#include <aclnnop/aclnn_all_gather_matmul.h>
#include <aclnnop/aclnn_matmul_all_reduce.h>
#include <aclnnop/aclnn_matmul_reduce_scatter.h>

#include "communicator.hpp"
#include "handles.hpp"
#include "tensor.hpp"

namespace shoal::ascend {
namespace {

// A tensor in its role. An optional one that is absent has no elements.
struct Operand : Tensor {
  static Operand required(const aclTensor* handle, std::string_view name) {
    if (handle == nullptr) refuse(Fault::null, "{} is null.", name);
    return {*Handles<Tensor>::get(handle), name, true};
  }
  static Operand optional(const aclTensor* handle, std::string_view name) {
    return handle != nullptr ? required(handle, name) : Operand{{}, name, false};
  }

  void check_is_float() const {
    if (is_float(elements.type) && elements.type != DataType::float64) return;
    refuse(Fault::invalid, "{} is {}, but must be float16, bfloat16 or float32.", name,
           to_string(elements.type));
  }
  void check_dimensions(std::size_t least, std::size_t most) const {
    if (sizes.size() >= least && sizes.size() <= most) return;
    refuse(Fault::invalid, "{} is {}, which has too {} dimensions.", name, text_of(sizes),
           sizes.size() < least ? "few" : "many");
  }
  // It must have this shape and the type of `model`, with no gaps.
  void check(const Sizes& expected, const Operand& model, bool may_be_transposed = false) const {
    if (!is_given) return;
    if (elements.type != model.elements.type) {
      refuse(Fault::invalid, "{} is {}, but {} is {}.", name, to_string(elements.type), model.name,
             to_string(model.elements.type));
    }
    if (sizes != expected) {
      refuse(Fault::invalid, "{} has the shape {}, but must have {}.", name, text_of(sizes),
             text_of(expected));
    }
    if (!is_contiguous() && !(may_be_transposed && is_transposed())) {
      refuse(Fault::invalid, "{} has the strides {}, but must be contiguous{}.", name,
             text_of(strides), may_be_transposed ? " or a transposed view" : "");
    }
  }

  std::string_view name;
  bool is_given;
};

// A checked call, between an operator's two phases.
struct Executor {
  static constexpr std::string_view kind = "executor";

  std::string_view function;  // The name of the second phase.
  std::weak_ptr<Comm> comm;
  OwnedCall call;
  Extent buffers;
};

// An operator's first phase. It keeps the fused call that it is given.
class Planner : public Calls<Planner> {
 public:
  Planner(std::string_view function, std::uint64_t* workspace, aclOpExecutor** executor)
      : function_(function),
        workspace_(require(workspace, "workspaceSize")),
        executor_(require(executor, "executor")) {}

  const Comm& find_group(const char* name) { return *(comm_ = Comm::named(name)); }
  void use(std::initializer_list<const Operand*> operands) {
    for (const Operand* each : operands) buffers_ |= comm_->checked(each->name, each->elements);
  }
  void run(const Call& call) const {
    const auto made =
        std::make_shared<Executor>(Executor{function_, comm_, OwnedCall(call), buffers_});
    executor_ = static_cast<aclOpExecutor*>(Handles<Executor>::add(made));
    workspace_ = 0;
  }

 private:
  std::string_view function_;
  std::uint64_t& workspace_;
  aclOpExecutor*& executor_;
  std::shared_ptr<Comm> comm_;
  Extent buffers_;
};

aclnnStatus execute(const char* function, aclOpExecutor* handle, aclrtStream stream) {
  return aclnn_call(function, [&] {
    if (const std::string_view own = Handles<Executor>::get(handle)->function; own != function) {
      refuse(Fault::unfit, "the executor is one of {}.", own);
    }
    // First, so that a bad handle does not use the executor up.
    AclStream::find(stream);
    const std::shared_ptr<Executor> executor = Handles<Executor>::remove(handle);
    const std::shared_ptr<Comm> comm = executor->comm.lock();
    if (!comm) refuse(Fault::unfit, "the executor's communicator has been destroyed.");
    comm->submit(*executor->call, executor->buffers, stream, executor->call->out);
  });
}

// The ranks' tensors of this shape, joined along dimension 0.
Sizes joined(Sizes sizes, int ranks) {
  if (__builtin_mul_overflow(sizes[0], ranks, sizes.data())) {
    refuse(Fault::invalid, "the gathered tensor would be too large.");
  }
  return sizes;
}

// The operands of x1 times x2 plus bias. All but the last dimension of x1 are its rows.
struct Product {
  Product(const aclTensor* x1, const aclTensor* x2, const aclTensor* bias, const aclTensor* output)
      : left(Operand::required(x1, "x1")),
        right(Operand::required(x2, "x2")),
        bias(Operand::optional(bias, "bias")),
        out(Operand::required(output, "output")) {}

  Matmul checked(std::size_t max_dimensions) const {
    left.check_is_float();
    left.check_dimensions(2, max_dimensions);
    right.check_dimensions(2, 2);
    left.check(left.sizes, left);
    right.check({left.sizes.back(), right.sizes[1]}, left, true);
    bias.check({right.sizes[1]}, left);
    if (!has_matmul()) {
      refuse(Fault::unsupported, "matrix products need oneDNN, which cannot be loaded here.");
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

  Operand left;
  Operand right;
  Operand bias;
  Operand out;
};

void check_is_sum(const char* op) {
  if (std::string_view(&require(op, "reduceOp")) == "sum") return;
  refuse(Fault::invalid, R"(reduceOp is "{:.32}", but must be "sum".)", op);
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
    Planner planner("aclnnAllGatherAdd", workspaceSize, executor);
    const auto part = Operand::required(a, "a");
    const auto addend = Operand::required(b, "b");
    const auto sum = Operand::required(cOut, "cOut");
    const auto gathered = Operand::optional(gatherOut, "gatherOut");
    part.check_is_float();
    part.check_dimensions(1, SIZE_MAX);
    const Comm& comm = planner.find_group(group);
    if (rankSize != comm.size) {
      refuse(Fault::invalid, "rankSize is {}, but the group has {} ranks.", rankSize, comm.size);
    }
    if (comm.chip != nullptr) {
      comm.chip->check_all_gather_add(function, part.elements.type, part.sizes, comm.size,
                                      part.is_contiguous() && addend.is_contiguous() &&
                                          sum.is_contiguous() && gathered.is_contiguous());
    }
    part.check(part.sizes, part);
    for (const Operand* whole : {&addend, &sum, &gathered}) {
      whole->check(joined(part.sizes, comm.size), part);
    }
    planner.use({&part, &addend, &sum, &gathered});
    planner.all_gather_add(part.elements, addend.elements, sum.elements, gathered.elements);
  });
}

aclnnStatus aclnnAllGatherMatmulGetWorkspaceSize(
    const aclTensor* x1, const aclTensor* x2, const aclTensor* bias, const char* group,
    int64_t gatherIndex, int64_t /*commTurn*/, int64_t /*streamMode*/, const aclTensor* output,
    const aclTensor* gatherOut, uint64_t* workspaceSize, aclOpExecutor** executor) {
  return aclnn_call(__func__, [&] {
    Planner planner("aclnnAllGatherMatmul", workspaceSize, executor);
    const Product product(x1, x2, bias, output);
    const auto gathered = Operand::optional(gatherOut, "gatherOut");
    const int ranks = planner.find_group(group).size;
    if (gatherIndex != 0) {
      refuse(Fault::invalid, "gatherIndex is {}, but only x1 (0) can be gathered.", gatherIndex);
    }
    const shoal::Matmul matmul = product.checked(2);
    product.out.check(joined(product.sizes(), ranks), product.left);
    // Frameworks pass an empty tensor when they want none.
    if (gathered.elements.count != 0)
      gathered.check(joined(product.left.sizes, ranks), product.left);
    planner.use({&product.left, &product.right, &product.bias, &product.out, &gathered});
    planner.all_gather_matmul(matmul, product.out.elements, gathered.elements);
  });
}

aclnnStatus aclnnMatmulReduceScatterGetWorkspaceSize(
    const aclTensor* x1, const aclTensor* x2, const aclTensor* bias, const char* group,
    const char* reduceOp, int64_t /*commTurn*/, int64_t /*streamMode*/, const aclTensor* output,
    uint64_t* workspaceSize, aclOpExecutor** executor) {
  return aclnn_call(__func__, [&] {
    Planner planner("aclnnMatmulReduceScatter", workspaceSize, executor);
    const Product product(x1, x2, bias, output);
    const int ranks = planner.find_group(group).size;
    check_is_sum(reduceOp);
    const shoal::Matmul matmul = product.checked(2);
    const Sizes whole = product.sizes();
    if (whole[0] % ranks != 0) {
      refuse(Fault::invalid, "x1 has {} rows, which do not divide among {} ranks.", whole[0],
             ranks);
    }
    product.out.check({whole[0] / ranks, whole[1]}, product.left);
    planner.use({&product.left, &product.right, &product.bias, &product.out});
    planner.matmul_reduce_scatter(matmul, product.out.elements);
  });
}

aclnnStatus aclnnMatmulAllReduceGetWorkspaceSize(const aclTensor* x1, const aclTensor* x2,
                                                 const aclTensor* bias, const char* group,
                                                 const char* reduceOp, int64_t /*commTurn*/,
                                                 int64_t /*streamMode*/, const aclTensor* output,
                                                 uint64_t* workspaceSize,
                                                 aclOpExecutor** executor) {
  return aclnn_call(__func__, [&] {
    Planner planner("aclnnMatmulAllReduce", workspaceSize, executor);
    const Product product(x1, x2, bias, output);
    planner.find_group(group);
    check_is_sum(reduceOp);
    const shoal::Matmul matmul = product.checked(3);
    product.out.check(product.sizes(), product.left);
    planner.use({&product.left, &product.right, &product.bias, &product.out});
    planner.matmul_all_reduce(matmul, product.out.elements);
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
