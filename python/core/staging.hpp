// A contiguous copy of an array that Shoal cannot use where it lies. Nothing here needs the GIL.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

namespace shoal::python {

struct Axis {
  std::ptrdiff_t length;
  std::ptrdiff_t stride;  // In bytes.
};

// The addresses from an array's lowest byte to just past its highest.
struct Bounds {
  bool overlaps(Bounds other) const { return low < other.high && other.low < high; }

  std::uintptr_t low = 0;
  std::uintptr_t high = 0;
};

// The copy has the elements in C order and in native byte order.
class Staging {
 public:
  // The array has at least one element. Unless `swap_width` is 0, each run of that many bytes is
  // reversed on the way in and out.
  Staging(std::byte* array, const std::vector<Axis>& axes, std::size_t element_size,
          std::size_t swap_width);

  std::byte* data() const { return copy_.get(); }
  // Whether two of the array's elements may share memory, as they do in a broadcast view.
  bool may_repeat() const;
  // Those of the array, not of the copy.
  Bounds bounds() const;

  void pack() const;
  // Leaves the copy undefined.
  void unpack() const;

 private:
  template <bool packs>
  std::byte* copy_from(std::size_t axis, std::byte* array, std::byte* copy) const;
  void swap_bytes() const;

  std::byte* array_;
  std::vector<Axis> axes_;  // At least one. Axes that continue each other are merged.
  std::size_t element_size_;
  std::size_t swap_width_;
  std::size_t bytes_;
  std::unique_ptr<std::byte[]> copy_;
};

}  // namespace shoal::python
