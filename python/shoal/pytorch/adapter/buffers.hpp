#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/SmallVector.h>

#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "shoal/types.hpp"

namespace shoal::pytorch {

// Hides the adapter's own tensor operations from autograd and from Python's dispatch modes. They
// then mean the same on any thread, also for parameters and for inference tensors.
struct Unobserved {
  c10::impl::ExcludeDispatchKeyGuard guard{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::python_ks};
};

// The memory of one call, kept alive. Shoal sees a list of tensors as their elements end to end,
// in logical order. It uses their own memory where they already lie so, and a copy otherwise.
// Copies to and from a device are made on the current stream. They are done with host memory on
// return, but perhaps not with the device's.
class Buffers {
 public:
  explicit Buffers(const char* call) : call_(call) {}

  // Before all else, if the tensors are not on the CPU. Unless `is_direct`, Shoal sees host copies.
  void expect(c10::Device device, bool is_direct) {
    device_ = device;
    if (is_direct) workplace_ = device;
  }

  // Each takes at least one tensor. All tensors of a list that have elements have one type.
  Input read(at::TensorList tensors) { return place(tensors, true, false); }
  Output write(at::TensorList tensors) { return place(tensors, false, true); }
  Output update(at::TensorList tensors) { return place(tensors, true, true); }

  // `in` times `factor`, if there is one. `scalar` is the type of the tensors behind it.
  Input scaled(Input in, at::ScalarType scalar, std::optional<double> factor);
  // `in`, or a copy if it overlaps `out` in another way than by starting `in_place` elements later.
  Input apart(Input in, Output out, std::optional<std::ptrdiff_t> in_place);

  // Before the tensors are given, if the call may queue behind a callback that writes to them.
  void allow_repacking() { is_repackable_ = device_.is_cpu(); }
  // Makes the copies of the inputs again.
  void repack() const;
  // Copies results to the tensors that Shoal could not write directly.
  void deliver() const;
  // Keeps PyTorch from reusing any of the memory before `stream` has done what it holds when the
  // memory is freed.
  void record(c10::Stream stream) const;

 private:
  Output place(at::TensorList tensors, bool is_read, bool is_written);
  template <class Copy>
  void copy_input(const Copy& copy);
  void check(const at::Tensor& tensor, at::ScalarType scalar, bool is_written) const;
  std::byte* allocate(std::size_t bytes);
  // Memory of the workplace, as a tensor that does not own it.
  at::Tensor view(const void* data, at::IntArrayRef sizes, at::ScalarType scalar) const;
  void pack(const at::Tensor& tensor, std::byte* to) const;
  void unpack(const std::byte* from, const at::Tensor& tensor) const;

  const char* call_;
  c10::Device device_ = c10::kCPU;     // Of the tensors.
  c10::Device workplace_ = c10::kCPU;  // Of the memory that Shoal sees.
  c10::SmallVector<at::Tensor, 2> held_;
  std::vector<std::pair<at::Tensor, std::byte*>> deliveries_;
  bool is_repackable_ = false;
  std::vector<std::function<void(const Buffers&)>> input_copies_;
};

// That of the first tensor with elements, or else of the first. There is at least one.
at::ScalarType type_of(at::TensorList tensors);
// The tensor of a list that once held one for each of a process's devices.
const at::Tensor& only(const char* call, at::TensorList tensors);

}  // namespace shoal::pytorch
