// Measures and checks the lists of tensors, and the split sizes, that PyTorch's collectives take.
#pragma once

#include <c10/util/accumulate.h>

#include <algorithm>
#include <numeric>

#include "backend.hpp"

namespace shoal::pytorch {

inline std::int64_t elements_in(at::TensorList tensors) {
  std::int64_t elements = 0;
  for (const at::Tensor& tensor : tensors) elements += tensor.numel();
  return elements;
}

inline std::ptrdiff_t offset_of(const Counts& counts, int rank) {
  return std::accumulate(counts.begin(), counts.begin() + rank, std::size_t{0});
}

inline bool is_even(at::TensorList tensors) {
  return std::ranges::all_of(
      tensors, [&](const at::Tensor& each) { return each.numel() == tensors[0].numel(); });
}

// Returns an empty list if the rank passed none, as all but the root of a gather do.
inline at::TensorList list_in(const TensorLists& lists) {
  return lists.size() == 1 ? at::TensorList(lists.front()) : at::TensorList();
}

inline void check_same_type(const char* call, at::TensorList one, at::TensorList other) {
  if (type_of(one) == type_of(other) || elements_in(one) == 0 || elements_in(other) == 0) return;
  refuse(call, "the tensors must have one type, but are ", name_of(type_of(one)), " and ",
         name_of(type_of(other)));
}

// Whether the split sizes cut dimension 0 into a part for each rank. No sizes mean an even split.
inline bool splits_fit(const at::Tensor& tensor, const Sizes& rows, std::int64_t ranks) {
  const std::int64_t all_rows = tensor.size(0);
  if (rows.empty()) return all_rows % ranks == 0;
  const auto fits = [&](std::int64_t each) { return each >= 0 && each <= all_rows; };
  return std::ssize(rows) == ranks && std::ranges::all_of(rows, fits) &&
         c10::sum_integers(rows) == all_rows;
}

// Turns split sizes into element counts.
inline Counts counts_of_splits(const char* call, const at::Tensor& tensor, Sizes rows, int ranks) {
  if (tensor.dim() == 0) refuse(call, "a tensor with no dimensions cannot be split");
  if (rows.empty()) rows.assign(ranks, tensor.size(0) / ranks);
  if (!splits_fit(tensor, rows, ranks)) {
    refuse(call, "the split sizes ", at::IntArrayRef(rows), " do not divide ", tensor.size(0),
           " rows among ", ranks, " ranks");
  }
  return counts_of_rows(tensor, rows);
}

}  // namespace shoal::pytorch
