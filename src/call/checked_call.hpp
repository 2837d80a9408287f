// Checks a call's arguments before anything is sent, and works out its sizes and its signature.
#pragma once

#include <cstddef>

#include "call/signature.hpp"
#include "shoal/call.hpp"

namespace shoal::detail {

// What the engine needs to know of a valid call. A buffer that this rank does not use is null.
// For a fused call it describes the plain collective inside, and has no buffers yet.
struct CheckedCall {
  Signature signature;  // It has no tag or algorithm yet.
  const std::byte* in = nullptr;
  std::byte* out = nullptr;
  std::size_t in_bytes = 0;
  std::size_t out_bytes = 0;
  std::size_t bytes = 0;       // The larger buffer of any rank. 0 in the uneven forms.
  std::size_t part_bytes = 0;  // One rank's share, in an even call that has parts.
  bool in_place;
  // As in `CollectiveTraits`. They are here to save each call the look-up.
  bool has_parts;
  bool is_uneven;
  int thread_limit = 1;  // For a fused product.
};

// Throws an error that names the bad argument.
CheckedCall check_call(const Call& call, int rank, int size);

}  // namespace shoal::detail
