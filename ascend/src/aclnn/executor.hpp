// The two phases of an aclnn operator. GetWorkspaceSize checks the arguments and returns an
// executor, and the second function runs that. None needs a workspace.
#pragma once

#include <functional>
#include <memory>

#include "aclnn/tensor.hpp"
#include "hccl/communicator.hpp"

namespace shoal::ascend {

// A tensor argument, with its name for errors. An optional one that is absent has no elements.
struct OpTensor : TensorView {
  static OpTensor required(const aclTensor* handle, std::string_view name) {
    if (handle == nullptr) refuse(codes::null, "{} is null.", name);
    return {*object_of<TensorView>(handle), name, true};
  }
  static OpTensor optional(const aclTensor* handle, std::string_view name) {
    return handle != nullptr ? required(handle, name) : OpTensor{{}, name, false};
  }

  void check_is_float() const {
    if (is_float(elements.type) && elements.type != DataType::float64) return;
    refuse(codes::invalid, "{} is {}, but must be float16, bfloat16 or float32.", name,
           to_string(elements.type));
  }
  void check_dimensions(std::size_t min, std::size_t max) const {
    if (sizes.size() >= min && sizes.size() <= max) return;
    refuse(codes::invalid, "{} is {}, which has too {} dimensions.", name, text_of(sizes),
           sizes.size() < min ? "few" : "many");
  }
  // It must have this shape and the type of `model`, with no gaps.
  void check(const Sizes& expected, const OpTensor& model, bool may_be_transposed = false) const {
    if (!is_given) return;
    if (elements.type != model.elements.type) {
      refuse(codes::invalid, "{} is {}, but {} is {}.", name, to_string(elements.type), model.name,
             to_string(model.elements.type));
    }
    if (sizes != expected) {
      refuse(codes::invalid, "{} has the shape {}, but must have {}.", name, text_of(sizes),
             text_of(expected));
    }
    if (!is_contiguous() && !(may_be_transposed && is_transposed())) {
      refuse(codes::invalid, "{} has the strides {}, but must be contiguous{}.", name,
             text_of(strides), may_be_transposed ? " or a transposed view" : "");
    }
  }

  std::string_view name;
  bool is_given;
};

// An operator's first phase. It stores the call that is made on it in a new executor.
class OpBuilder : public Calls<OpBuilder> {
 public:
  // Adds the operator's work to a stream, or with no stream, runs it.
  using Submit = std::function<void(const Comm&, AddressRange buffers, aclrtStream)>;

  OpBuilder(std::string_view function, std::uint64_t* workspace, aclOpExecutor** executor)
      : function_(function),
        workspace_(require(workspace, "workspaceSize")),
        executor_(require(executor, "executor")) {}

  const Comm& find_group(const char* name) { return *(comm_ = Comm::named(name)); }
  void use(std::initializer_list<const OpTensor*> operands) {
    for (const OpTensor* each : operands) buffers_ |= comm_->checked(each->name, each->elements);
  }
  void run(const Call& call) const;
  // In place of a call, for an operator that makes several.
  void finish(Submit submit) const;

 private:
  std::string_view function_;
  std::uint64_t& workspace_;
  aclOpExecutor*& executor_;
  std::shared_ptr<Comm> comm_;
  AddressRange buffers_;
};

// The second phase.
aclnnStatus execute(const char* function, aclOpExecutor* handle, aclrtStream stream);

}  // namespace shoal::ascend
