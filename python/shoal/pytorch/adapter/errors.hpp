// Throws Shoal's errors, and turns them into torch.distributed.DistBackendError for Python.
#pragma once

#include <c10/util/Exception.h>

#include "shoal/error.hpp"

namespace shoal::pytorch {

template <class... Words>
[[noreturn, gnu::cold]] void fail(ErrorCode code, const Words&... words) {
  throw Error(code, c10::str(words...));
}

// Rejects a bad argument, before anything is sent.
template <class... Words>
[[noreturn, gnu::cold]] void refuse(const char* call, const Words&... words) {
  fail(ErrorCode::invalid_argument, call, ": ", words..., ".");
}

// Runs `body`, and turns Shoal's errors into PyTorch's.
template <class Body>
auto with_torch_errors(const Body& body) {
  try {
    return body();
  } catch (const Error& error) {
    const bool late = error.code() == ErrorCode::timeout;
    C10_THROW_ERROR(DistBackendError,
                    c10::str(late ? "Shoal timeout in " : "Shoal: ", error.what()));
  }
}

}  // namespace shoal::pytorch
