// Where each slice of a call lies in the user's input and output.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <vector>

#include "base/mapping.hpp"
#include "call/extents.hpp"
#include "schedule/schedule.hpp"

namespace shoal::detail {

constexpr std::size_t whole_lines(std::size_t bytes) { return round_up(bytes, 64); }

// How much of `bytes` lies beyond `position`, up to `limit`.
constexpr std::size_t rest_of(std::size_t bytes, std::size_t position, std::size_t limit) {
  return position < bytes ? std::min(bytes - position, limit) : 0;
}

// A slice of the scratch is as long as that of the input.
class SliceMap {
 public:
  SliceMap(int rank, int size) : rank_(rank), size_(size) {}

  [[gnu::always_inline]] void lay_out(const Call& call, const CheckedCall& checked, int slices) {
    bytes_ = checked.bytes;
    longest_ = checked.has_parts || slices == 1 ? checked.part_bytes
                                                : whole_lines((bytes_ + slices - 1) / slices);
    data_ = {const_cast<std::byte*>(checked.in), checked.out};
    stride_ = {checked.in_bytes == bytes_ ? longest_ : 0,
               checked.out_bytes == bytes_ ? longest_ : 0};
    uneven_ = checked.is_uneven;
    if (uneven_) lay_out_uneven(call, checked);
  }

  // For an all_reduce of several slices: makes each start at a multiple of `bytes`.
  void align_to(std::size_t bytes) {
    longest_ = round_up(longest_, bytes);
    stride_ = {longest_, longest_};
  }

  // False for an uneven collective whose parts on this rank happen to be equal.
  bool is_uneven() const { return uneven_; }
  // Set only in an uneven call.
  DataType type() const { return type_; }
  std::size_t longest_slice() const { return longest_; }

  // With `even`, the caller knows that all parts are equal, which saves a test.
  template <bool even = false>
  std::size_t bytes_of(BufferKind buffer, int slice) const {
    if (!even && uneven_) return extent(buffer, slice).bytes;
    return rest_of(bytes_, slice * longest_, longest_);
  }
  // Only for a slice that is not empty.
  template <bool even = false>
  std::byte* start_of(BufferKind buffer, int slice) const {
    return data_[static_cast<std::size_t>(buffer)] +
           (!even && uneven_ ? extent(buffer, slice).offset : offset_of(buffer, slice));
  }
  // Only in an even call.
  std::size_t offset_of(BufferKind buffer, int slice) const {
    return slice * stride_[static_cast<std::size_t>(buffer)];
  }

 private:
  const Extent& extent(BufferKind buffer, int slice) const {
    return extents_[(buffer == BufferKind::output ? size_ : 0) + slice];
  }
  static bool has_equal_parts(const Call& call) {
    if (call.collective != Collective::all_to_all_v) return false;
    const std::size_t first = call.in_parts.counts[0];
    const auto are_equal = [&](const Parts& parts) {
      return parts.offsets.empty() &&
             std::ranges::count(parts.counts, first) == std::ssize(parts.counts);
    };
    return first != 0 && are_equal(call.in_parts) && are_equal(call.out_parts);
  }
  [[gnu::noinline]] void lay_out_uneven(const Call& call, const CheckedCall& checked) {
    // PyTorch's all_to_all_single comes in the uneven form, but mostly with equal parts.
    if (has_equal_parts(call)) {
      longest_ = call.in_parts.counts[0] * size_of(call.in.type);
      bytes_ = longest_ * size_;
      stride_ = {longest_, longest_};
      uneven_ = false;
      return;
    }
    extents_.resize(2 * static_cast<std::size_t>(size_));
    type_ = call.in.type;
    find_extents(call, checked, rank_, extents_);
    for (const Extent& each : extents_) longest_ = std::max(longest_, each.bytes);
  }

  int rank_;
  int size_;
  std::array<std::byte*, 2> data_{};
  std::array<std::size_t, 2> stride_{};  // Between slices. 0 in a buffer that holds only one.
  std::size_t bytes_ = 0;                // Of all slices.
  std::size_t longest_ = 0;
  bool uneven_ = false;
  DataType type_ = DataType::uint8;
  std::vector<Extent> extents_;
};

}  // namespace shoal::detail
