// Presents an operation's tensors to Shoal as flat buffers, and keeps their memory alive.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/SmallVector.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "elements.hpp"
#include "npu/device.hpp"
#include "shoal/types.hpp"

namespace shoal::pytorch {

// Hides the adapter's own tensor operations from autograd and from Python's dispatch modes. They
// then mean the same on any thread, also for parameters and for inference tensors.
struct NoAutogradGuard {
  c10::impl::ExcludeDispatchKeyGuard guard{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::python_ks};
};

// Whether the host can address the device's memory, and its streams hold no unfinished work. Its
// tensors are then treated like the CPU's.
inline bool is_host_memory(c10::Device device) { return device.is_cpu() || npu::is_npu(device); }
inline bool is_host_memory(const at::Tensor& tensor) {
  return tensor.is_cpu() || npu::is_npu(tensor.device());
}

// When an operation's calls run, which decides what must be kept for them.
enum class StartMode : std::uint8_t {
  blocking,  // They end before the backend's method returns.
  async,     // They start before it returns.
  queued,    // They may start later, after a future's callback that still writes to the inputs.
};

// Shoal sees a list of tensors as their elements end to end, in logical order. It uses the tensors'
// own memory if they already lie that way, and otherwise a packed copy. Copies to and from a device
// run on the current stream: on return they no longer use host memory, but may use the device's.
class TensorBuffers {
 public:
  // In blocking mode it takes no reference to a tensor that it uses in place.
  TensorBuffers(const char* call, StartMode mode) : call_(call), mode_(mode) {}

  // One of these must come first if the tensors are not on the CPU.
  void set_host_device(c10::Device device) { device_ = device; }
  // Unless `is_direct`, Shoal gets host copies.
  void set_device(c10::Device device, bool is_direct) {
    device_ = device;
    is_on_host_ = false;
    is_staged_ = !is_direct;
    if (is_direct) buffer_device_ = device;
  }

  // Each takes at least one tensor. All tensors of a list that have elements have one type.
  Input read(at::TensorList tensors) { return map(tensors, true, false); }
  Output write(at::TensorList tensors) { return map(tensors, false, true); }
  Output update(at::TensorList tensors) { return map(tensors, true, true); }
  // Returns one buffer, whose result goes to each of `outputs`, which must be alike. It starts as
  // the first of `inputs`, which are among them, and `combine` folds the others into it.
  Output merged(at::TensorList inputs, at::TensorList outputs, Combine combine);

  // Returns `in` times `factor`, if there is one. `scalar` is the type of its tensors.
  Input scaled(Input in, at::ScalarType scalar, std::optional<double> factor);
  // Returns a copy of `in` if it overlaps `out`, unless it starts `in_place` elements after `out`.
  Input without_overlap(Input in, Output out, std::optional<std::ptrdiff_t> in_place);

  // Copies inputs in host memory again, for a queued operation that is about to start.
  void repack() const;
  // Copies results to the tensors that Shoal could not write directly.
  void copy_out() const;
  bool has_output_copies() const { return !output_copies_.empty(); }
  // Calls `record_stream` on all device memory, so that it is not reused while `stream` needs it.
  void record(c10::Stream stream) const;

 private:
  Output map(at::TensorList tensors, bool is_read, bool is_written);
  template <class Copy>
  void copy_input(const Copy& copy);
  void check(const at::Tensor& tensor, at::ScalarType scalar, bool is_written) const;
  std::byte* allocate(std::size_t bytes);
  // Wraps memory of `buffer_device_` in a tensor that does not own it.
  at::Tensor view(const void* data, at::IntArrayRef sizes, at::ScalarType scalar) const;
  void pack(const at::Tensor& tensor, std::byte* to) const;
  void unpack(const std::byte* from, const at::Tensor& tensor) const;

  const char* call_;
  StartMode mode_;
  bool is_on_host_ = true;                 // Whether the tensors are in host memory.
  bool is_staged_ = false;                 // Whether Shoal cannot use their memory.
  c10::Device device_ = c10::kCPU;         // Where the tensors are.
  c10::Device buffer_device_ = c10::kCPU;  // Where the buffers that Shoal sees are.
  // Not the tensors, whose `data` the program may set to other memory meanwhile.
  c10::SmallVector<c10::Storage, 2> held_;
  std::vector<std::pair<at::Tensor, std::byte*>> output_copies_;
  std::vector<std::function<void(const TensorBuffers&)>> input_copies_;
};

// Whether the memory holds the elements as they are, in logical order.
inline bool is_plain(const at::Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

// The type of the first tensor that has elements, or else of the first. The list is not empty.
inline at::ScalarType type_of(at::TensorList tensors) {
  if (tensors.size() == 1) return tensors[0].scalar_type();
  for (const at::Tensor& tensor : tensors) {
    if (tensor.numel() != 0) return tensor.scalar_type();
  }
  return tensors[0].scalar_type();
}

// c10d passes a list where only one tensor is allowed. Returns that tensor.
const at::Tensor& single_tensor(const char* call, at::TensorList tensors);

}  // namespace shoal::pytorch
