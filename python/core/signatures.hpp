// The Python signature of each collective, send and receive. See python/shoal/_core.pyi.
#pragma once

#include <array>
#include <string_view>

#include "runtime.hpp"
#include "shoal/traits.hpp"

namespace shoal::python {

// The field of a `Call` that a parameter fills.
enum class Role {
  in,
  out,
  op,
  quantization,
  peer,
  tag,
  in_counts,
  in_offsets,
  out_counts,
  out_offsets
};
inline constexpr std::size_t role_count = static_cast<std::size_t>(Role::out_offsets) + 1;

struct Signature {
  struct Parameter {
    std::string_view name{};  // Of a literal, so it ends in a null.
    Role role{};
  };

  Collective collective;
  const char* doc;  // Its first line gives `inspect` the signature.
  int required;
  std::array<Parameter, 6> parameters;
};

// In the order of `Collective`.
extern const std::array<Signature, collective_count> signatures;

// A call's arguments by their roles, as borrowed references. Those that were left out are null.
class Arguments {
 public:
  // Takes what METH_FASTCALL | METH_KEYWORDS passes, and raises TypeError as Python would.
  Arguments(Collective collective, PyObject* const* values, Py_ssize_t count, PyObject* keywords);

  Collective collective() const { return signature_.collective; }
  PyObject* operator[](Role role) const { return values_[static_cast<std::size_t>(role)]; }
  Argument argument(Role role) const;

 private:
  PyObject*& at(Role role) { return values_[static_cast<std::size_t>(role)]; }
  void take_keyword(PyObject* keyword, PyObject* value);

  const Signature& signature_;
  std::array<PyObject*, role_count> values_{};
};

}  // namespace shoal::python
