// The key under which a torch call on DistTensors is cached.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>
#include <pybind11/pybind11.h>

#include <cstdint>
#include <span>

namespace shoal::pytorch::call_cache {

// Takes over what a function of Python's C interface returned.
inline pybind11::object checked(PyObject* result) {
  if (result == nullptr) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::object>(result);
}

// The Python objects that a key refers to. `configure` sets those that have no value here.
struct Names {
  pybind11::object dist_tensor;
  pybind11::object policy;  // A context variable.
  pybind11::object local = checked(PyUnicode_InternFromString("_local"));
  pybind11::object spec = checked(PyUnicode_InternFromString("_spec"));
  pybind11::object tags = checked(PyUnicode_InternFromString("_tags"));
  pybind11::object view_source = checked(PyUnicode_InternFromString("_view_source"));
  pybind11::object reduces_products = checked(PyUnicode_InternFromString("_reduces_products"));
};
Names& names();

// Everything about a call that a handler's choices depend on. It needs the GIL, and the arguments
// must outlive it.
class CallKey {
 public:
  struct Operand {
    pybind11::handle tensor;
    pybind11::object local;
    pybind11::object tags;
  };

  CallKey(pybind11::handle function, pybind11::handle args, pybind11::handle kwargs);

  // False if the call has an argument, or runs in a mode, that a key cannot describe.
  bool usable() const { return usable_; }
  std::uint64_t hash() const { return hash_; }
  std::span<const std::int64_t> words() const { return {words_.data(), words_.size()}; }
  // The objects whose addresses are among the words.
  const auto& identities() const { return identities_; }
  // The DistTensors among the arguments, in order.
  const auto& operands() const { return operands_; }
  // The plain tensors and the DistTensors' local ones, in order.
  const auto& tensors() const { return tensors_; }

 private:
  template <class... Words>
  bool add_words(Words... words);
  bool add_identity(pybind11::handle value);
  bool add_modes();
  bool add_keywords(pybind11::handle kwargs);
  bool add(PyObject* value);
  bool add_dist_tensor(PyObject* value);
  bool add_tensor(const at::Tensor& value);

  c10::SmallVector<std::int64_t, 96> words_;
  c10::SmallVector<pybind11::handle, 12> identities_;
  c10::SmallVector<Operand, 4> operands_;
  c10::SmallVector<const at::Tensor*, 4> tensors_;
  std::uint64_t hash_ = 0;
  bool usable_;
};

}  // namespace shoal::pytorch::call_cache
