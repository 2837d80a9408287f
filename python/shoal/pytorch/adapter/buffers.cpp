#include "buffers.hpp"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/mul.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <cstring>

#include "elements.hpp"
#include "errors.hpp"

namespace shoal::pytorch {
namespace {

// Returns the tensors' first byte, if they are contiguous and adjacent.
std::optional<std::byte*> start_of(at::TensorList tensors, bool is_written) {
  std::byte* start = nullptr;
  std::size_t bytes = 0;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.numel() == 0) continue;
    // Asking for a writable pointer would copy a copy-on-write tensor.
    const void* data = is_written ? tensor.mutable_data_ptr() : tensor.const_data_ptr();
    if (bytes == 0) start = static_cast<std::byte*>(const_cast<void*>(data));
    if (!is_plain(tensor) || data != start + bytes) return std::nullopt;
    bytes += tensor.nbytes();
  }
  return start;
}

// PyTorch cannot copy some of its one-byte types, so they are viewed as bytes.
at::Tensor copyable(const at::Tensor& tensor) {
  return tensor.itemsize() == 1 && !tensor.is_neg() ? tensor.view(at::kByte) : tensor;
}

// It keeps its memory and shape, even if the program then sets the tensor's `data`.
at::Tensor snapshot_of(const at::Tensor& tensor) {
  const NoAutogradGuard no_autograd;
  return tensor.alias();
}

}  // namespace

const at::Tensor& single_tensor(const char* call, at::TensorList tensors) {
  if (tensors.size() != 1) refuse(call, "it takes one tensor, not ", tensors.size());
  return tensors.front();
}

template <class Copy>
void TensorBuffers::copy_input(const Copy& copy) {
  copy(*this);
  if (mode_ == StartMode::queued && is_on_host_) input_copies_.emplace_back(copy);
}

void TensorBuffers::repack() const {
  for (const auto& copy : input_copies_) copy(*this);
}

void TensorBuffers::check(const at::Tensor& tensor, at::ScalarType scalar, bool is_written) const {
  if (tensor.device() != device_) {
    refuse(call_, "the tensors must be on one device, but are on ", device_, " and ",
           tensor.device());
  }
  if (tensor.layout() != at::kStrided || tensor.is_nested()) {
    refuse(call_, "a tensor is not dense. Only all_reduce takes a sparse one");
  }
  if (tensor.scalar_type() != scalar && tensor.numel() != 0) {
    refuse(call_, "a list has both ", name_of(scalar), " and ", name_of(tensor.scalar_type()));
  }
  if (tensor.numel() != 0 && tensor.storage().nbytes() == 0) {
    refuse(call_, "a tensor has ", tensor.numel(), " elements, but its storage has been freed");
  }
  if (is_written && !tensor.is_contiguous() &&
      at::has_internal_overlap(tensor) == at::MemOverlap::Yes) {
    refuse(call_, "the output is expanded: its elements share memory. Clone it first");
  }
}

Output TensorBuffers::map(at::TensorList tensors, bool is_read, bool is_written) {
  const at::ScalarType scalar = type_of(tensors);
  std::size_t bytes = 0;
  for (const at::Tensor& tensor : tensors) {
    check(tensor, scalar, is_written);
    bytes += tensor.nbytes();
  }
  const DataType type = DtypeInfo(scalar).type;
  if (const auto start = is_staged_ ? std::nullopt : start_of(tensors, is_written)) {
    for (const at::Tensor& tensor : mode_ != StartMode::blocking ? tensors : at::TensorList()) {
      held_.push_back(tensor.storage());
    }
    return {*start, bytes / size_of(type), type};
  }
  std::byte* const start = allocate(bytes);
  std::byte* at = start;
  for (const at::Tensor& given : tensors) {
    if (given.numel() == 0) continue;
    const at::Tensor tensor = mode_ == StartMode::blocking ? given : snapshot_of(given);
    if (is_read) copy_input([tensor, at](const TensorBuffers& self) { self.pack(tensor, at); });
    if (is_written) output_copies_.emplace_back(tensor, at);
    at += tensor.nbytes();
  }
  return {start, bytes / size_of(type), type};
}

Output TensorBuffers::merged(at::TensorList inputs, at::TensorList outputs, Combine combine) {
  const at::Tensor& model = outputs.front();
  for (const at::Tensor& tensor : outputs) {
    check(tensor, model.scalar_type(), /*is_written=*/true);
    if (tensor.sizes() != model.sizes()) {
      refuse(call_, "the tensors must have one shape, but are ", model.sizes(), " and ",
             tensor.sizes());
    }
  }
  const DataType type = DtypeInfo(model.scalar_type()).type;
  if (model.numel() == 0) return {nullptr, 0, type};
  std::byte* const start = allocate(model.nbytes());
  copy_input([inputs = inputs.vec(), start, combine](const TensorBuffers& self) {
    if (inputs.empty()) return;
    self.pack(inputs.front(), start);
    const NoAutogradGuard no_autograd;
    at::Tensor into = self.view(start, inputs.front().sizes(), inputs.front().scalar_type());
    for (const at::Tensor& other : at::TensorList(inputs).slice(1)) {
      combine(into, other.to(self.buffer_device_));
    }
  });
  for (const at::Tensor& tensor : outputs) output_copies_.emplace_back(tensor, start);
  return {start, model.nbytes() / size_of(type), type};
}

std::byte* TensorBuffers::allocate(std::size_t bytes) {
  const NoAutogradGuard no_autograd;
  const auto options = at::dtype(at::kByte).device(buffer_device_).pinned_memory(is_staged_);
  held_.push_back(at::empty({static_cast<std::int64_t>(bytes)}, options).storage());
  return static_cast<std::byte*>(held_.back().mutable_data());
}

at::Tensor TensorBuffers::view(const void* data, at::IntArrayRef sizes,
                               at::ScalarType scalar) const {
  return at::for_blob(const_cast<void*>(data), sizes)
      .options(at::dtype(scalar).device(buffer_device_))
      .target_device(buffer_device_)
      .make_tensor();
}

void TensorBuffers::pack(const at::Tensor& tensor, std::byte* to) const {
  if (is_on_host_ && is_plain(tensor)) {
    std::memcpy(to, tensor.const_data_ptr(), tensor.nbytes());
  } else {
    const NoAutogradGuard no_autograd;
    const at::Tensor from = copyable(tensor);
    view(to, from.sizes(), from.scalar_type()).copy_(from);
  }
}

void TensorBuffers::unpack(const std::byte* from, const at::Tensor& tensor) const {
  if (is_on_host_ && is_plain(tensor)) {
    std::memcpy(tensor.mutable_data_ptr(), from, tensor.nbytes());
  } else {
    const NoAutogradGuard no_autograd;
    const at::Tensor to = copyable(tensor);
    to.copy_(view(from, to.sizes(), to.scalar_type()));
  }
}

Input TensorBuffers::scaled(Input in, at::ScalarType scalar, std::optional<double> factor) {
  if (!factor || in.count == 0) return in;
  const auto count = static_cast<std::int64_t>(in.count);
  const at::ScalarType real = c10::toRealValueType(scalar);
  std::byte* const product = allocate(in.count * size_of(in.type));
  copy_input([=](const TensorBuffers& self) {
    const NoAutogradGuard no_autograd;
    at::Tensor to = self.view(product, count, real);
    at::mul_out(to, self.view(in.data, count, real), *factor);
  });
  return {product, in.count, in.type};
}

Input TensorBuffers::without_overlap(Input in, Output out, std::optional<std::ptrdiff_t> in_place) {
  const auto size = static_cast<std::ptrdiff_t>(size_of(in.type));
  const auto bytes = static_cast<std::ptrdiff_t>(in.count) * size;
  const std::ptrdiff_t later =
      reinterpret_cast<std::intptr_t>(in.data) - reinterpret_cast<std::intptr_t>(out.data);
  const bool overlaps = -bytes < later && later < static_cast<std::ptrdiff_t>(out.count) * size;
  if (!overlaps || bytes == 0 || (in_place && later == *in_place * size)) return in;
  std::byte* const copy = allocate(bytes);
  copy_input([=](const TensorBuffers& self) {
    const NoAutogradGuard no_autograd;
    self.view(copy, bytes, at::kByte).copy_(self.view(in.data, bytes, at::kByte));
  });
  return {copy, in.count, in.type};
}

void TensorBuffers::copy_out() const {
  for (const auto& [tensor, from] : output_copies_) unpack(from, tensor);
}

void TensorBuffers::record(c10::Stream stream) const {
  const c10::impl::VirtualGuardImpl devices(stream.device_type());
  const auto record_one = [&](const c10::Storage& storage) {
    if (!storage.device().is_cpu()) devices.recordDataPtrOnStream(storage.data_ptr(), stream);
  };
  for (const c10::Storage& storage : held_) record_one(storage);
  for (const auto& [tensor, from] : output_copies_) record_one(tensor.storage());
}

}  // namespace shoal::pytorch
