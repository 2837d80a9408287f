#include "sharded/buffers.hpp"

#include <cstring>
#include <limits>

#include "layout/text.hpp"

namespace shoal::layouts {
namespace {

// Calls `visit(offset, count)` for each contiguous range of the box.
template <class Visit>
void for_contiguous_ranges(const Extents& shape, const Box& box, const Visit& visit) {
  if (volume(box) == 0) return;
  int outer = count_of(box);
  std::size_t length = 1;
  for (bool whole = true; outer > 0 && whole; whole = box[outer].length() == shape[outer]) {
    length *= box[--outer].length();
  }
  Extents index;
  for (const Interval& interval : box) index.push_back(interval.start);
  for (int carry = 0; carry >= 0;) {
    std::size_t offset = 0;
    for (int dimension = 0; dimension < count_of(box); ++dimension) {
      offset = offset * shape[dimension] + index[dimension];
    }
    visit(offset, length);
    for (carry = outer - 1; carry >= 0 && ++index[carry] == box[carry].stop; --carry) {
      index[carry] = box[carry].start;
    }
  }
}

template <class T>
void fill_with(Output tensor, T value) {
  std::fill_n(static_cast<T*>(tensor.data), tensor.count, value);
}

template <class T>
void fill_integers(Output tensor, Reduce op) {
  using Limits = std::numeric_limits<T>;
  fill_with<T>(tensor, op == Reduce::prod  ? T{1}
                       : op == Reduce::min ? Limits::max()
                                           : Limits::min());
}

}  // namespace

void expect_buffer(std::string_view what, Input buffer, std::size_t count, DataType type) {
  if (buffer.count != count || buffer.type != type) {
    refuse("{} is {} x {}, but this rank's part is {} x {}.", what, buffer.count,
           to_string(buffer.type), count, to_string(type));
  }
  if (buffer.data == nullptr && count > 0) refuse("{} is a null pointer.", what);
}

void expect_float(std::string_view op, DataType type) {
  if (!is_float(type)) {
    refuse("{}: it takes float16, bfloat16, float32 or float64, not {}.", op, to_string(type));
  }
}

std::size_t volume(const Box& box) {
  std::size_t count = 1;
  for (const Interval& interval : box) count *= interval.length();
  return count;
}

std::byte* pack(Input tensor, const Extents& shape, const Box& box, std::byte* to) {
  const std::size_t width = size_of(tensor.type);
  for_contiguous_ranges(shape, box, [&](std::size_t offset, std::size_t count) {
    std::memcpy(to, static_cast<const std::byte*>(tensor.data) + offset * width, count * width);
    to += count * width;
  });
  return to;
}

const std::byte* unpack(const std::byte* from, const Extents& shape, const Box& box,
                        Output tensor) {
  const std::size_t width = size_of(tensor.type);
  for_contiguous_ranges(shape, box, [&](std::size_t offset, std::size_t count) {
    std::memcpy(static_cast<std::byte*>(tensor.data) + offset * width, from, count * width);
    from += count * width;
  });
  return from;
}

std::optional<std::size_t> dense_offset(const Extents& shape, const Box& box) {
  if (volume(box) == 0) return 0;
  std::size_t first = 0;
  std::size_t last = 0;
  for (int dimension = 0; dimension < count_of(box); ++dimension) {
    first = first * shape[dimension] + box[dimension].start;
    last = last * shape[dimension] + box[dimension].stop - 1;
  }
  return last - first + 1 == volume(box) ? std::optional(first) : std::nullopt;
}

void fill_identity(Output tensor, Reduce op) {
  if (op == Reduce::sum) {
    std::fill_n(static_cast<std::byte*>(tensor.data), tensor.count * size_of(tensor.type),
                std::byte{});
    return;
  }
  constexpr float infinity = std::numeric_limits<float>::infinity();
  const float real = op == Reduce::prod ? 1 : op == Reduce::min ? infinity : -infinity;
  switch (tensor.type) {
    case DataType::int8: return fill_integers<std::int8_t>(tensor, op);
    case DataType::int16: return fill_integers<std::int16_t>(tensor, op);
    case DataType::int32: return fill_integers<std::int32_t>(tensor, op);
    case DataType::int64: return fill_integers<std::int64_t>(tensor, op);
    case DataType::uint8: return fill_integers<std::uint8_t>(tensor, op);
    case DataType::uint16: return fill_integers<std::uint16_t>(tensor, op);
    case DataType::uint32: return fill_integers<std::uint32_t>(tensor, op);
    case DataType::uint64: return fill_integers<std::uint64_t>(tensor, op);
    case DataType::boolean: return fill_integers<bool>(tensor, op);
    case DataType::float16: return fill_with(tensor, Float16(real));
    case DataType::bfloat16: return fill_with(tensor, BFloat16(real));
    case DataType::float32: return fill_with(tensor, real);
    case DataType::float64: return fill_with<double>(tensor, real);
  }
}

Rows::Rows(std::string_view op, const OperatorPlan& plan, Summary summary, int rank)
    : merge(plan.merges.data()) {
  const auto adjacent = [](const std::vector<int>& dimensions) {
    return dimensions.empty() || dimensions.back() - dimensions.front() + 1 == count_of(dimensions);
  };
  if (plan.merges.size() != 1 || merge->summary != summary || !adjacent(merge->dimensions)) {
    refuse("{}: it cannot run a plan of {}.", op, plan.op);
  }
  const TensorSpec& input = plan.inputs[0].to;
  type = input.type;
  expect_float(op, type);
  const Extents shape = input.local_shape(rank);
  for (int dimension = 0; dimension < count_of(shape); ++dimension) {
    const bool before = merge->dimensions.empty() || dimension < merge->dimensions.front();
    (has(merge->dimensions, dimension) ? length : before ? outer : inner) *= shape[dimension];
  }
  group = input.layout.mesh().group(rank, merge->axes);
}

void Rows::expect_summaries(std::span<const std::byte> bytes, std::size_t summaries) const {
  const std::size_t needed = summaries * count() * merge->bytes_per_row;
  if (bytes.size() != needed) {
    refuse("the summaries take {} bytes, but their buffer has {}.", needed, bytes.size());
  }
}

}  // namespace shoal::layouts
