// The binary interfaces of DLPack and NumPy, declared here so that neither is needed to build.
#pragma once

#include <Python.h>

#include <cstdint>

namespace shoal::python::dlpack {

// The kinds of device whose memory is the host's.
enum Device : std::int32_t { cpu = 1, cuda_host = 3, rocm_host = 11 };

enum TypeCode : std::uint8_t {
  signed_integer = 0,
  unsigned_integer = 1,
  floating = 2,
  bfloat = 4,
  complex = 5,
  boolean = 6,
};

struct Tensor {
  void* data;
  Device device;
  std::int32_t device_id;
  std::int32_t dimensions;
  TypeCode code;
  std::uint8_t bits;
  std::uint16_t lanes;
  const std::int64_t* shape;
  const std::int64_t* strides;  // In elements. Null means C order.
  std::uint64_t byte_offset;
};

// What a capsule named "dltensor_versioned" holds. One named "dltensor" begins with a `Tensor`.
struct VersionedTensor {
  enum Flag : std::uint64_t { read_only = 1, is_copied = 2 };

  std::uint32_t major;
  std::uint32_t minor;
  void* manager;
  void (*deleter)(VersionedTensor*);
  std::uint64_t flags;
  Tensor tensor;
};

}  // namespace shoal::python::dlpack

// The leading fields of each struct, which are the same in NumPy 1 and 2.
namespace shoal::python::numpy {

struct Descriptor {
  PyObject base;
  PyTypeObject* scalar_type;
  char kind;
  char letter;      // For a built-in type, as in the struct module, with F and D for complex.
  char byte_order;  // '=' if native, and '|' for single bytes.
  char flags;
  int number;
};

// Types with higher numbers are not built in, and may reuse a letter.
inline constexpr int last_built_in_type = 23;

struct Array {
  enum Flag : unsigned { c_contiguous = 1, writable = 0x400, warns_on_write = 1U << 31 };

  PyObject base;
  void* data;
  int dimensions;
  const Py_ssize_t* shape;
  const Py_ssize_t* strides;
  PyObject* owner;
  const Descriptor* descriptor;
  unsigned flags;
};

}  // namespace shoal::python::numpy
