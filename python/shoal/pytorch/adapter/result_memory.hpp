// Memory for large results that are made and dropped in every layer of a model.
#pragma once

#include <ATen/core/Tensor.h>

namespace shoal::pytorch {

// Like `at::empty` on the CPU. A large tensor lies on huge pages, and if possible on those of one
// that was freed lately: malloc would map new pages, whose faults take longer than filling them.
at::Tensor empty_on_reused_pages(at::IntArrayRef shape, at::ScalarType scalar);

}  // namespace shoal::pytorch
