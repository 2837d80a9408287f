// Checks the buffers of a fused call, and throws errors that name the call and the buffer.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <string_view>

#include "base/bounds.hpp"
#include "base/fail.hpp"
#include "shoal/types.hpp"

namespace shoal::detail {

// A buffer, with the name that errors give it.
struct Argument {
  std::string_view name;
  Input buffer;

  std::uintptr_t begin() const { return reinterpret_cast<std::uintptr_t>(buffer.data); }
  std::uintptr_t end() const { return begin() + buffer.count * size_of(buffer.type); }
  bool overlaps(const Argument& other) const {
    return std::max(begin(), other.begin()) < std::min(end(), other.end());
  }
};

class ArgumentChecker {
 public:
  ArgumentChecker(std::string_view call, DataType type) : call_(call), type_(type) {
    if (static_cast<int>(type) >= data_type_count) {
      refuse("the input has no valid data type ({})", static_cast<int>(type));
    }
  }

  template <class... Args>
  [[noreturn]] void refuse(fmt::format_string<const Args&...> format, const Args&... args) const {
    fail(ErrorCode::invalid_argument, "{}: {}.", call_,
         fmt::vformat(format, fmt::make_format_args(args...)));
  }

  std::string_view call_name() const { return call_; }

  void need_floats() const {
    if (is_float(type_) && type_ != DataType::float64) return;
    refuse("the input is {}, but must be float16, bfloat16 or float32", to_string(type_));
  }

  std::size_t times(std::size_t a, std::size_t b) const {
    std::size_t product = 0;
    if (__builtin_mul_overflow(a, b, &product) || std::max({a, b, product}) > max_elements) {
      refuse("no buffer has {} x {} elements; was a size negative?", a, b);
    }
    return product;
  }

  // With `rows` x `columns` elements.
  Argument required(std::string_view name, Input buffer, std::size_t rows,
                    std::size_t columns) const {
    if (buffer.count != times(rows, columns)) {
      refuse("the {} has {} elements, but needs {} x {}", name, buffer.count, rows, columns);
    }
    if (buffer.type != type_) {
      const bool valid = static_cast<int>(buffer.type) < data_type_count;
      refuse("the input is {}, but the {} is {}", to_string(type_), name,
             valid ? to_string(buffer.type) : "of no valid data type");
    }
    if (buffer.data == nullptr && buffer.count != 0) {
      refuse("the {} is null, but has {} elements", name, buffer.count);
    }
    return {name, buffer};
  }
  Argument optional(std::string_view name, Input buffer, std::size_t rows,
                    std::size_t columns) const {
    return buffer.count == 0 ? Argument{name, {}} : required(name, buffer, rows, columns);
  }

  void apart(const Argument& written, std::initializer_list<Argument> others) const {
    for (const Argument& other : others) {
      if (written.overlaps(other)) refuse("the {} and the {} overlap", written.name, other.name);
    }
  }
  // Whether `other` lies in `written`, which it may only at that offset.
  bool in_place(const Argument& written, const Argument& other, std::size_t offset = 0) const {
    if (!written.overlaps(other)) return false;
    if (other.begin() == written.begin() + offset * size_of(type_)) return true;
    refuse("the {} and the {} overlap. In place, {}", written.name, other.name,
           other.buffer.count == written.buffer.count
               ? "they must be the same buffer"
               : "the part must be this rank's part of the whole");
  }

 private:
  std::string_view call_;
  DataType type_;
};

}  // namespace shoal::detail
