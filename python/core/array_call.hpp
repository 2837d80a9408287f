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

  // Fills the stagings, before the call starts.
  void pack() const {
    if (in_.staging() != nullptr) in_.staging()->pack();
    // The elements between uneven parts must keep their values.
    if (parts_ && out_.staging() != nullptr) out_.staging()->pack();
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
