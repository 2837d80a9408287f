#include "host_call.hpp"

#include "generator.hpp"
#include "memory.hpp"
#include "pending_work.hpp"

namespace shoal::pytorch::npu {
namespace {

using Role = ArgumentRoles::Role;

void copy_layout(const c10::TensorImpl& from, c10::TensorImpl& to) {
  to.set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}

// A tensor like `model` on another storage, whose device it takes.
at::Tensor like(const at::Tensor& model, c10::Storage storage, c10::DispatchKey key) {
  constexpr c10::DispatchKeySet lazy_keys{c10::DispatchKey::Conjugate, c10::DispatchKey::Negative,
                                          c10::DispatchKey::ZeroTensor};
  at::Tensor made = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), (model.key_set() & lazy_keys).add(key), model.dtype());
  copy_layout(*model.unsafeGetTensorImpl(), *made.unsafeGetTensorImpl());
  return made;
}

bool holds_tensors(const c10::IValue& value) {
  return value.isTensorList() || value.isOptionalTensorList();
}

// Replaces each tensor of a value with what `convert` returns. A list is the caller's, so it stays.
template <class Convert>
void convert_tensors(c10::IValue& value, Convert convert) {
  if (value.isTensor()) {
    at::Tensor& tensor = value.toTensor();
    if (tensor.defined()) tensor = convert(std::move(tensor));
  } else if (value.isList() && holds_tensors(value)) {
    c10::impl::GenericList list(value.toList().elementType());
    list.reserve(value.toListRef().size());
    for (c10::IValue element : value.toListRef()) {
      convert_tensors(element, convert);
      list.push_back(std::move(element));
    }
    value = list;
  }
}

class HostCall {
 public:
  explicit HostCall(const c10::OperatorHandle& op) : op_(op) {}

  void convert_argument(c10::IValue& value, Role role) {
    if (value.isDevice()) {
      if (value.toDevice().type() != device_type) return;
      use(device_at(value.toDevice().index()), role);
      value = c10::Device(c10::kCPU);
    } else if (value.isStorage()) {
      use(value.toStorage().device(), role);
      if (value.toStorage().device_type() == device_type) value = to_host(value.toStorage());
    } else {
      const bool is_single = value.isTensor();
      convert_tensors(
          value, [&](at::Tensor tensor) { return to_host(std::move(tensor), role, is_single); });
    }
  }

  // The tensors have set the device by now.
  void convert_generator(c10::IValue& value) const {
    if (!device_ || device_->type() != device_type) return;
    const bool is_given = value.isGenerator() && value.toGenerator().defined();
    const at::Generator generator = is_given ? value.toGenerator() : default_generator(*device_);
    TORCH_CHECK(generator.device().type() == device_type,
                "Expected a 'npu' device type for generator but found '", generator.device().type(),
                "'");
    value = next_host_generator(generator);
  }

  // Carries a resize or a change of storage over to the npu tensors.
  void update_arguments() {
    for (const StoragePair& pair : storages_) follow_host_storage(pair.npu);
    for (const TensorPair& pair : tensors_) {
      if (!pair.is_written) continue;
      c10::TensorImpl& npu = *pair.npu.unsafeGetTensorImpl();
      const c10::TensorImpl& host = *pair.host.unsafeGetTensorImpl();
      if (host.storage().unsafeGetStorageImpl() != pair.first_storage)
        npu.set_storage_keep_dtype(to_npu(host.storage()));
      if (npu.sizes() != host.sizes() || npu.strides() != host.strides() ||
          npu.storage_offset() != host.storage_offset()) {
        copy_layout(host, npu);
      }
      if (npu.is_conj() != host.is_conj()) npu._set_conj(host.is_conj());
    }
  }

  at::Tensor to_npu(at::Tensor result) {
    if (result.use_count() > 1) {
      for (const TensorPair& pair : tensors_) {
        if (pair.host.is_same(result)) return pair.npu;
      }
    }
    if (!device_ || device_->type() != device_type) return result;
    TORCH_CHECK_NOT_IMPLEMENTED(
        result.layout() == at::kStrided && !result.is_nested() && !result.is_quantized(),
        op_.operator_name(), ": an npu has only dense tensors.");
    c10::Storage storage = to_npu(result.storage());
    if (result.use_count() > 1)
      return like(result, std::move(storage), c10::DispatchKey::PrivateUse1);
    c10::TensorImpl& impl = *result.unsafeGetTensorImpl();
    impl.set_storage_keep_dtype(std::move(storage));
    impl._change_backend_component_keys(*device_);
    return result;
  }

 private:
  struct TensorPair {
    at::Tensor npu;
    at::Tensor host;
    const c10::StorageImpl* first_storage;  // Of `host`.
    bool is_written;
  };
  struct StoragePair {
    c10::Storage npu;
    c10::Storage host;
  };

  void use(c10::Device device, Role role) {
    if (!device_) device_ = device;
    TORCH_CHECK(device == *device_ || role.may_be_anywhere,
                "Expected all tensors to be on the same device, but found at least two devices, ",
                *device_, " and ", device, "! (in ", op_.operator_name(), ")");
  }

  c10::Storage to_host(const c10::Storage& storage) {
    return storages_.emplace_back(StoragePair{storage, host_storage(storage)}).host;
  }

  at::Tensor to_host(at::Tensor tensor, Role role, bool is_single) {
    if (tensor.device().type() != device_type) {
      const bool is_scalar = tensor.is_cpu() && tensor.dim() == 0 && role.may_be_cpu_scalar;
      if (!is_scalar && !(role.may_be_on_cpu && tensor.is_cpu())) use(tensor.device(), role);
      return tensor;
    }
    use(tensor.device(), role);
    if (role.is_resized) finish_work_using(tensor.storage());
    // Kernels compare their arguments' identities. Lists can be too long to search.
    for (std::size_t at = 0; is_single && at < tensors_.size(); ++at) {
      if (!tensors_[at].npu.is_same(tensor)) continue;
      tensors_[at].is_written |= role.is_written;
      return tensors_[at].host;
    }
    at::Tensor host = like(tensor, to_host(tensor.storage()), c10::DispatchKey::CPU);
    tensors_.push_back(
        {std::move(tensor), host, host.storage().unsafeGetStorageImpl(), role.is_written});
    return host;
  }

  c10::Storage to_npu(const c10::Storage& host) {
    if (host.use_count() == 1) return adopt(host, *device_);
    for (const StoragePair& pair : storages_) {
      if (pair.host.is_alias_of(host)) return pair.npu;
    }
    return storages_.emplace_back(StoragePair{adopt(host, *device_), host}).npu;
  }

  const c10::OperatorHandle& op_;
  std::optional<c10::Device> device_;
  c10::SmallVector<TensorPair, 4> tensors_;
  c10::SmallVector<StoragePair, 4> storages_;
};

// As on other accelerators: an operand, but no member of a list and nothing that selects.
bool may_be_cpu_scalar(const c10::Argument& argument) {
  const std::string& name = argument.name();
  return argument.type()->kind() != c10::TypeKind::ListType && name != "index" &&
         name != "indices" && name != "target";
}

// As on other accelerators: indices, and the lengths of sequences.
bool may_be_on_cpu(const c10::Argument& argument) {
  return argument.name().ends_with("lengths") ||
         (argument.name() == "indices" && *argument.type() == *c10::ListType::ofOptionalTensors());
}

bool may_be_anywhere(const c10::FunctionSchema& schema, const c10::Argument& argument) {
  return (schema.name().starts_with("aten::copy") && argument.name() == "src") ||
         (schema.name() == "aten::is_set_to" && argument.name() == "tensor");
}

}  // namespace

ArgumentRoles::ArgumentRoles(const c10::FunctionSchema& schema) {
  const auto generator = c10::OptionalType::create(c10::GeneratorType::get());
  for (const c10::Argument& argument : schema.arguments()) {
    const c10::AliasInfo* const alias = argument.alias_info();
    const bool is_written = alias != nullptr && alias->isWrite();
    roles.push_back({is_written, is_written && schema.name() == "aten::resize_",
                     !is_written && may_be_cpu_scalar(argument), may_be_on_cpu(argument),
                     may_be_anywhere(schema, argument), argument.type()->isSubtypeOf(*generator)});
  }
}

void call_on_host(const c10::OperatorHandle& op, const ArgumentRoles& arguments,
                  torch::jit::Stack& stack) {
  // Autograd and autocast have seen this call already, and must not see the kernel's own.
  const c10::impl::ExcludeDispatchKeyGuard guard(
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
  const std::size_t first = stack.size() - arguments.roles.size();
  HostCall call(op);
  for (std::size_t at = first; at < stack.size(); ++at) {
    call.convert_argument(stack[at], arguments.roles[at - first]);
  }
  for (std::size_t at = first; at < stack.size(); ++at) {
    if (arguments.roles[at - first].is_generator) call.convert_generator(stack[at]);
  }
  try {
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  } catch (...) {
    // The kernel may have resized an output, and so freed its old memory.
    call.update_arguments();
    throw;
  }
  call.update_arguments();
  for (std::size_t at = first; at < stack.size(); ++at) {
    convert_tensors(stack[at], [&](at::Tensor result) { return call.to_npu(std::move(result)); });
  }
}

}  // namespace shoal::pytorch::npu
