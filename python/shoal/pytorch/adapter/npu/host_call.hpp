// Runs an operator on the CPU's kernel. Its npu arguments become CPU tensors on the same bytes, and
// its results become npu tensors, so nothing is copied.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <cstdint>

namespace shoal::pytorch::npu {

// What a call needs to know of its operator's schema.
struct ArgumentRoles {
  explicit ArgumentRoles(const c10::FunctionSchema& schema);

  struct Role {
    bool is_written;
    bool is_resized;
    bool may_be_cpu_scalar;
    bool may_be_on_cpu;
    bool may_be_anywhere;
    bool is_generator;
  };
  c10::SmallVector<Role, 8> roles;
};

void call_on_host(const c10::OperatorHandle& op, const ArgumentRoles& arguments,
                  torch::jit::Stack& stack);

}  // namespace shoal::pytorch::npu
