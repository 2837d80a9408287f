// A call on Python's arrays: it turns the arguments into a `Call`, and holds the arrays meanwhile.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "array.hpp"
#include "shoal/call.hpp"
#include "signatures.hpp"

namespace shoal::python {

class ArrayCall {
 public:
  // Construction, `close` and destruction need the GIL. Nothing else does.
  ArrayCall(const Arguments& arguments, int rank, int size);
  void close() {
    in_.close();
    out_.close();
  }

  const Call& call() const { return call_; }
  // The sender, once a receive has completed.
  int source() const { return source_; }

  // The stagings to fill before the call starts, or nulls. That of an uneven output is among them,
  // since the elements between its parts must keep their values.
  std::array<const Staging*, 2> packed() const {
    return {in_.staging(), parts_ ? out_.staging() : nullptr};
  }
  void pack() const {
    for (const Staging* each : packed()) {
      if (each != nullptr) each->pack();
    }
  }
  Bounds output_bounds() const {
    if (must_unpack()) return unpacked_->bounds();
    const auto first = reinterpret_cast<std::uintptr_t>(call_.out.data);
    return {first, first + call_.out.count * size_of(call_.out.type)};
  }
  bool must_unpack() const { return unpacked_ != nullptr; }
  // Delivers a staged result, once the call has completed.
  void unpack() const {
    if (must_unpack()) unpacked_->unpack();
  }

 private:
  void read_scalars(const Arguments& arguments);
  void open_arrays(const Arguments& arguments, bool is_root);
  void check_complex(const Arguments& arguments, ElementType type, int size) const;
  void read_parts(const Arguments& arguments, ElementType type);

  Call call_;
  int source_ = any_source;
  Array in_;  // In place, it is also the output.
  Array out_;
  const Staging* unpacked_ = nullptr;
  std::unique_ptr<std::array<std::vector<std::size_t>, 4>> parts_;
};

}  // namespace shoal::python
