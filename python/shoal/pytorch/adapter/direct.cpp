#include "direct.hpp"

#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/python_variable.h>

namespace shoal::pytorch {

namespace py = pybind11;

c10::intrusive_ptr<Backend> backend_of(c10d::ProcessGroup& group, const at::Tensor& tensor) {
  return c10::dynamic_intrusive_pointer_cast<Backend>(group.getBackend(tensor.device().type()));
}

bool skips_dispatcher(py::handle object) {
  if (!THPVariable_CheckExact(object.ptr())) return false;
  using Key = c10::DispatchKey;
  static const c10::DispatchKeySet passive =
      c10::autograd_dispatch_keyset_with_ADInplaceOrView |
      c10::DispatchKeySet({Key::Dense, Key::BackendSelect, Key::AutocastCPU, Key::AutocastCUDA,
                           Key::AutocastPrivateUse1, Key::Conjugate, Key::Negative}) |
      c10::DispatchKeySet(c10::DispatchKeySet::RAW, c10::full_backend_mask);
  const at::Tensor& tensor = THPVariable_Unpack(object.ptr());
  const c10::DispatchKeySet keys =
      tensor.key_set() | c10::impl::tls_local_dispatch_key_set().included_;
  return (keys | passive) == passive && !tensor.is_meta() &&
         !(tensor.requires_grad() && c10::GradMode::is_enabled()) &&
         !tensor.unsafeGetTensorImpl()->_fw_grad(0, tensor).defined() &&
         !at::impl::torch_function_mode_enabled();
}

c10::intrusive_ptr<Backend> direct_backend(py::handle input, py::handle group) {
  // The usual caster looks this up on every call.
  static const auto* const group_type = py::detail::get_type_info(typeid(c10d::ProcessGroup));
  py::detail::type_caster_generic caster(group_type);
  if (!skips_dispatcher(input) || group.is_none() || !caster.load(group, /*convert=*/false))
    return {};
  return backend_of(*static_cast<c10d::ProcessGroup*>(caster.value),
                    THPVariable_Unpack(input.ptr()));
}

}  // namespace shoal::pytorch
