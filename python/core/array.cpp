#include "array.hpp"

#include <bit>
#include <cstring>
#include <optional>
#include <utility>

#include "foreign.hpp"

namespace shoal::python {
namespace {

using Access = Array::Access;

constexpr std::string_view type_advice =
    ", which Shoal does not have. To move plain data of another type, pass a view of it as uint8";

// `letter` is as in the struct module, with native sizes, or one of NumPy's two for complex types.
std::optional<ElementType> type_of_letter(char letter) {
  static_assert(sizeof(long) == 8 && sizeof(std::size_t) == 8);
  switch (letter) {
    case '?': return {{DataType::boolean}};
    case 'b': return {{DataType::int8}};
    case 'B':
    case 'c': return {{DataType::uint8}};
    case 'h': return {{DataType::int16}};
    case 'H': return {{DataType::uint16}};
    case 'i': return {{DataType::int32}};
    case 'I': return {{DataType::uint32}};
    case 'l':
    case 'n':
    case 'q': return {{DataType::int64}};
    case 'L':
    case 'N':
    case 'Q': return {{DataType::uint64}};
    case 'e': return {{DataType::float16}};
    case 'f': return {{DataType::float32}};
    case 'd': return {{DataType::float64}};
    case 'F': return {{DataType::float32, true}};
    case 'D': return {{DataType::float64, true}};
    default: return std::nullopt;
  }
}

// `format` has no mark of byte order.
std::optional<ElementType> type_of_format(std::string_view format, std::size_t size) {
  if (format == "Zf") format = "F";
  if (format == "Zd") format = "D";
  // After a mark of byte order, a long has its standard size.
  if (size == 4 && format == "l") format = "i";
  if (size == 4 && format == "L") format = "I";
  const auto type = format.size() == 1 ? type_of_letter(format[0]) : std::nullopt;
  return type && type->size() == size ? type : std::nullopt;
}

std::optional<ElementType> type_of_tensor(const dlpack::Tensor& tensor) {
  const auto by_width = [&](std::initializer_list<DataType> types, bool is_complex = false) {
    for (const DataType real : types) {
      const ElementType type{real, is_complex};
      if (tensor.lanes == 1 && 8 * type.size() == tensor.bits) return std::optional(type);
    }
    return std::optional<ElementType>();
  };
  using enum DataType;
  switch (tensor.code) {
    case dlpack::signed_integer: return by_width({int8, int16, int32, int64});
    case dlpack::unsigned_integer: return by_width({uint8, uint16, uint32, uint64});
    case dlpack::floating: return by_width({float16, float32, float64});
    case dlpack::bfloat: return by_width({bfloat16});
    case dlpack::complex: return by_width({float16, float32, float64}, true);
    case dlpack::boolean: return by_width({boolean});
  }
  return std::nullopt;
}

// NumPy's array class once an instance has been seen, if its version has the structs that we know.
PyTypeObject* ndarray_class = nullptr;

void look_for_ndarray_class(PyTypeObject* type) {
  if (std::strcmp(type->tp_name, "numpy.ndarray") != 0) return;
  PyObject* numpy = PyDict_GetItemString(PyImport_GetModuleDict(), "numpy");
  if (numpy == nullptr || !PyModule_Check(numpy)) return;
  PyObject* names = PyModule_GetDict(numpy);
  if (PyDict_GetItemString(names, "ndarray") != reinterpret_cast<PyObject*>(type)) return;
  PyObject* version = PyDict_GetItemString(names, "__version__");
  if (version == nullptr || !PyUnicode_Check(version)) return;
  const std::string_view text = Argument{"numpy", "__version__"}.to_text(version);
  if (text.starts_with("1.") || text.starts_with("2.")) ndarray_class = type;
}

// Clears the exception with which an object has declined to give its memory, and returns its text.
// Any other exception, such as KeyboardInterrupt, passes through.
std::string take_refusal() {
  bool is_refusal = false;
  for (PyObject* kind :
       {PyExc_BufferError, PyExc_ValueError, PyExc_TypeError, PyExc_RuntimeError}) {
    is_refusal |= PyErr_ExceptionMatches(kind) != 0;
  }
  if (!is_refusal) throw PythonError();
  PyObject* parts[3];
  PyErr_Fetch(&parts[0], &parts[1], &parts[2]);
  PyErr_NormalizeException(&parts[0], &parts[1], &parts[2]);
  const Ref type(parts[0]), value(parts[1]), traceback(parts[2]);
  std::string text(Argument{}.to_text(checked(PyObject_Str(value.get())).get()));
  if (text.ends_with('.')) text.pop_back();
  return text;
}

// Null, with an exception set, on failure.
PyObject* export_capsule(PyObject* object) {
  static PyObject* const method = checked(PyUnicode_InternFromString("__dlpack__")).release();
  static PyObject* const version = checked(Py_BuildValue("(ii)", 1, 0)).release();
  static PyObject* const keywords =
      checked(Py_BuildValue("(N)", PyUnicode_InternFromString("max_version"))).release();
  PyObject* capsule = nullptr;
  park_if_ended([&] {
    PyObject* arguments[] = {object, version};
    capsule = PyObject_VectorcallMethod(method, arguments, 1, keywords);
    if (capsule != nullptr || PyErr_ExceptionMatches(PyExc_TypeError) == 0) return;
    // Exporters from before DLPack 1.0 do not know the keyword.
    PyErr_Clear();
    capsule = PyObject_CallMethodNoArgs(object, method);
  });
  return capsule;
}

Ref call_method(PyObject* object, PyObject* name) {
  PyObject* result = nullptr;
  park_if_ended([&] { result = PyObject_CallMethodNoArgs(object, name); });
  return checked(result);
}

// For a tensor that has elements. PyTorch's export drops the flag that negates a view, and gives a
// fake or wrapper tensor, which has no memory, its offset as its address.
void check_memory(PyObject* object, const dlpack::Tensor& tensor, const Argument& argument) {
  static PyObject* const is_neg = checked(PyUnicode_InternFromString("is_neg")).release();
  static PyObject* const offset = checked(PyUnicode_InternFromString("storage_offset")).release();
  auto storage = reinterpret_cast<std::uintptr_t>(tensor.data);
  if (PyObject_HasAttr(reinterpret_cast<PyObject*>(Py_TYPE(object)), is_neg) != 0) {
    if (call_method(object, is_neg).get() == Py_True) {
      argument.refuse(ErrorCode::unsupported, {"is a negated view. Pass its resolve_neg()"});
    }
    storage -= argument.to_index(call_method(object, offset).get()) * (tensor.bits / 8);
  }
  if (tensor.data == nullptr || storage == 0) {
    argument.refuse(ErrorCode::invalid_argument, {"has elements, but no memory"});
  }
}

const dlpack::Tensor& tensor_in(PyObject* capsule, std::uint64_t& flags, const Argument& argument) {
  if (PyCapsule_IsValid(capsule, "dltensor") != 0) {
    return *static_cast<dlpack::Tensor*>(PyCapsule_GetPointer(capsule, "dltensor"));
  }
  if (PyCapsule_IsValid(capsule, "dltensor_versioned") == 0) {
    argument.refuse(ErrorCode::invalid_argument, {"returned no DLPack capsule from __dlpack__"});
  }
  const auto* versioned =
      static_cast<dlpack::VersionedTensor*>(PyCapsule_GetPointer(capsule, "dltensor_versioned"));
  if (versioned->major != 1) {
    argument.refuse(ErrorCode::unsupported, {"uses DLPack ", std::to_string(versioned->major),
                                             ", but Shoal knows only version 1"});
  }
  flags = versioned->flags;
  return versioned->tensor;
}

// `strides` are in units of `unit` bytes. Null means C order.
template <class Integer>
std::vector<Axis> axes_of(int dimensions, const Integer* shape, const Integer* strides,
                          std::ptrdiff_t unit, std::ptrdiff_t element_size) {
  std::vector<Axis> axes(dimensions);
  std::ptrdiff_t dense = element_size;
  for (int i = dimensions; i-- > 0; dense *= shape[i]) {
    axes[i] = {shape[i], strides != nullptr ? strides[i] * unit : dense};
  }
  return axes;
}

bool is_dense(const dlpack::Tensor& tensor) {
  std::int64_t dense = 1;
  for (int i = tensor.dimensions; tensor.strides != nullptr && i-- > 0; dense *= tensor.shape[i]) {
    if (tensor.shape[i] != 1 && tensor.strides[i] != dense) return false;
  }
  return true;
}

// Returns whether the object's memory allows the access. If not, a copy of it must do.
bool check_access(bool is_read_only, Access access, const Argument& argument) {
  if (is_read_only && access == Access::write) {
    argument.refuse(ErrorCode::invalid_argument, {"is read-only, but the call writes to it"});
  }
  return !is_read_only || access == Access::read;
}

}  // namespace

std::string ElementType::name() const {
  return is_complex ? "complex" + std::to_string(8 * size()) : std::string(to_string(real));
}

void Array::open(PyObject* object, Access access, const Argument& argument) {
  if (ndarray_class == nullptr) look_for_ndarray_class(Py_TYPE(object));
  if (Py_TYPE(object) == ndarray_class && open_plain_ndarray(object, access)) return;
  if (PyObject_CheckBuffer(object) == 0 || !open_buffer(object, access, argument)) {
    open_dlpack(object, access, argument);
  }
}

// NumPy formats a description for each request of a buffer, which costs as much as a small call. A
// reference pins an array as well as a buffer does, since `resize` counts only references.
bool Array::open_plain_ndarray(PyObject* object, Access access) {
  using Flag = numpy::Array::Flag;
  const auto& array = *reinterpret_cast<const numpy::Array*>(object);
  const numpy::Descriptor& descriptor = *array.descriptor;
  const unsigned needed = Flag::c_contiguous | (access == Access::read ? 0U : Flag::writable);
  if ((array.flags & (needed | Flag::warns_on_write)) != needed) return false;
  if (descriptor.byte_order != '=' && descriptor.byte_order != '|') return false;
  if (descriptor.number < 0 || descriptor.number > numpy::last_built_in_type) return false;
  const auto type = type_of_letter(descriptor.letter);
  if (!type) return false;
  owner_ = Py_NewRef(object);
  data_ = array.data;
  type_ = *type;
  count_ = 1;
  for (int i = 0; i < array.dimensions; ++i) count_ *= array.shape[i];
  return true;
}

// False if DLPack should be tried instead, which has types and devices that buffers lack.
bool Array::open_buffer(PyObject* object, Access access, const Argument& argument) {
  if (PyObject_GetBuffer(object, &buffer_, PyBUF_RECORDS_RO) != 0) {
    const std::string refusal = take_refusal();
    if (PyObject_HasAttrString(object, "__dlpack__") != 0) return false;
    argument.refuse(ErrorCode::invalid_argument, {"does not give its memory: ", refusal});
  }
  has_buffer_ = true;
  owner_ = Py_NewRef(object);

  std::string_view format = buffer_.format != nullptr ? buffer_.format : "B";
  const bool is_big = format.starts_with('>') || format.starts_with('!');
  const bool is_swapped =
      std::endian::native == std::endian::big ? format.starts_with('<') : is_big;
  if (format.find_first_of("@=<>!^") == 0) format.remove_prefix(1);
  if (format == "O") {
    argument.refuse(ErrorCode::unsupported,
                    {"holds Python objects, which mean nothing in another process"});
  }
  const auto type = type_of_format(format, buffer_.itemsize);
  if (!type) {
    argument.refuse(ErrorCode::unsupported, {"has elements of ", std::to_string(buffer_.itemsize),
                                             " bytes in the format \"", format, "\"", type_advice});
  }
  data_ = buffer_.buf;
  type_ = *type;
  count_ = buffer_.len / buffer_.itemsize;
  const bool is_usable = check_access(buffer_.readonly != 0, access, argument);
  if (is_usable && !is_swapped && PyBuffer_IsContiguous(&buffer_, 'C') != 0) return true;
  stage(axes_of(buffer_.ndim, buffer_.shape, buffer_.strides, 1, buffer_.itemsize), is_swapped,
        access, argument);
  return true;
}

// The capsule is never marked as used, so its own destructor frees the tensor.
void Array::open_dlpack(PyObject* object, Access access, const Argument& argument) {
  owner_ = export_capsule(object);
  if (owner_ == nullptr && PyErr_ExceptionMatches(PyExc_AttributeError) != 0) {
    PyErr_Clear();
    argument.refuse_type(object, "an array with the buffer protocol or DLPack");
  }
  if (owner_ == nullptr) {
    argument.refuse(ErrorCode::invalid_argument, {"does not give its memory: ", take_refusal()});
  }
  std::uint64_t flags = 0;
  const dlpack::Tensor& tensor = tensor_in(owner_, flags, argument);
  if (tensor.device != dlpack::cpu && tensor.device != dlpack::cuda_host &&
      tensor.device != dlpack::rocm_host) {
    argument.refuse(ErrorCode::unsupported,
                    {"is in the memory of a device (DLPack's type ", std::to_string(tensor.device),
                     "). Copy it to the CPU, or use the PyTorch backend"});
  }
  const auto type = type_of_tensor(tensor);
  if (!type) {
    argument.refuse(ErrorCode::unsupported,
                    {"has elements of ", std::to_string(tensor.bits * tensor.lanes),
                     " bits with DLPack's type code ", std::to_string(tensor.code), type_advice});
  }
  type_ = *type;
  count_ = 1;
  for (int i = 0; i < tensor.dimensions; ++i) count_ *= tensor.shape[i];
  if (count_ != 0) check_memory(object, tensor, argument);
  data_ = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  // What is written to an exporter's copy never reaches the object.
  using Flag = dlpack::VersionedTensor::Flag;
  const bool is_read_only = (flags & (Flag::read_only | Flag::is_copied)) != 0;
  if (check_access(is_read_only, access, argument) && is_dense(tensor)) return;
  stage(axes_of(tensor.dimensions, tensor.shape, tensor.strides, type_.size(), type_.size()), false,
        access, argument);
}

void Array::stage(const std::vector<Axis>& axes, bool is_swapped, Access access,
                  const Argument& argument) {
  if (count_ == 0) return;
  staging_ = std::make_unique<Staging>(static_cast<std::byte*>(data_), axes, type_.size(),
                                       is_swapped ? size_of(type_.real) : 0);
  data_ = staging_->data();
  if (access == Access::write && staging_->may_repeat()) {
    argument.refuse(ErrorCode::invalid_argument,
                    {"is written by the call, but its strides let elements share memory"});
  }
}

// Freeing an object may run Python code, and so another thread that closes this array too.
void Array::release() {
  PyObject* owner = std::exchange(owner_, nullptr);
  staging_.reset();
  park_if_ended([&] {
    if (has_buffer_) PyBuffer_Release(&buffer_);
    Py_DECREF(owner);
  });
}

}  // namespace shoal::python
