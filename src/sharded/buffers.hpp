// Local tensors as memory: checks of what a caller passes, and copies of boxes.
#pragma once

#include <cstddef>
#include <span>

#include "shoal/infer.hpp"

namespace shoal::layouts {

using Box = Redistribution::Box;

void expect_buffer(std::string_view what, Input buffer, std::size_t count, DataType type);
void expect_float(std::string_view op, DataType type);

std::size_t volume(const Box& box);
// Between a box of a tensor of `shape` and its elements end to end. Each returns the end of those.
std::byte* pack(Input tensor, const Extents& shape, const Box& box, std::byte* to);
const std::byte* unpack(const std::byte* from, const Extents& shape, const Box& box, Output tensor);
// Where the box starts, if its elements lie end to end in the tensor.
std::optional<std::size_t> dense_offset(const Extents& shape, const Box& box);

// With the value that leaves others as they are under `op`.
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
