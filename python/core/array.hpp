// The memory of a Python object, taken through the buffer protocol or DLPack.
#pragma once

#include <memory>
#include <string>

#include "runtime.hpp"
#include "shoal/types.hpp"
#include "staging.hpp"

namespace shoal::python {

// Shoal has no complex types, so a complex number travels as two reals.
struct ElementType {
  std::size_t reals() const { return is_complex ? 2 : 1; }
  std::size_t size() const { return size_of(real) * reals(); }
  std::string name() const;
  bool operator==(const ElementType&) const = default;

  DataType real = DataType::uint8;
  bool is_complex = false;
};

// Keeps the object's memory in place from `open` until `close`, which both need the GIL.
class Array {
 public:
  enum class Access {
    read,
    write,
    // Only the object's values matter, but Shoal may store the same values over them.
    rewrite,
  };

  Array() {}  // NOLINT(modernize-use-equals-default): `buffer_` is costly to clear
  Array(const Array&) = delete;
  Array& operator=(const Array&) = delete;
  ~Array() { close(); }

  void open(PyObject* object, Access access, const Argument& argument);
  void close() {
    if (owner_ != nullptr) release();
  }

  // What Shoal should use: the object's own memory, or else the staging's.
  Output view() const { return {data_, count_ * type_.reals(), type_.real}; }
  const Staging* staging() const { return staging_.get(); }
  ElementType type() const { return type_; }
  std::size_t count() const { return count_; }

 private:
  bool open_plain_ndarray(PyObject* object, Access access);
  bool open_buffer(PyObject* object, Access access, const Argument& argument);
  void open_dlpack(PyObject* object, Access access, const Argument& argument);
  void stage(const std::vector<Axis>& axes, bool is_swapped, Access access,
             const Argument& argument);
  void release();

  void* data_ = nullptr;
  std::size_t count_ = 0;
  ElementType type_;
  bool has_buffer_ = false;
  PyObject* owner_ = nullptr;  // A reference to the object, or to its DLPack capsule.
  std::unique_ptr<Staging> staging_;
  Py_buffer buffer_;
};

}  // namespace shoal::python
