// Local tensors in host memory: checks of a caller's buffers, and copies of boxes (sub-arrays).
#pragma once

#include <cstddef>
#include <span>

#include "shoal/infer.hpp"

namespace shoal::layouts {

using Box = Redistribution::Box;

void expect_buffer(std::string_view what, Input buffer, std::size_t count, DataType type);
void expect_float(std::string_view op, DataType type);

std::size_t volume(const Box& box);
// These copy a box of a tensor to or from a contiguous buffer, and return the buffer's new end.
std::byte* pack(Input tensor, const Extents& shape, const Box& box, std::byte* to);
const std::byte* unpack(const std::byte* from, const Extents& shape, const Box& box, Output tensor);
// The box's offset in elements, if it is contiguous in the tensor.
std::optional<std::size_t> dense_offset(const Extents& shape, const Box& box);

// Fills the tensor with the identity element of `op`.
void fill_identity(Output tensor, Reduce op);

// A plan's first input on one rank, as `outer` x `length` x `inner`, with rows along the middle.
struct Rows {
  // Refuses a plan that does not merge by `summary` along adjacent dimensions of a float tensor.
  Rows(std::string_view op, const OperatorPlan& plan, Summary summary, int rank);

  std::size_t count() const { return outer * inner; }
  void expect_input(Input in) const { expect_buffer("the input", in, count() * length, type); }
  void expect_summaries(std::span<const std::byte> bytes, std::size_t summaries) const;

  const OperatorPlan::Merge* merge;
  DataType type;
  std::size_t outer = 1;
  std::size_t length = 1;
  std::size_t inner = 1;
  std::vector<int> group;
};

}  // namespace shoal::layouts
