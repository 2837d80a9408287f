// Repeats torch calls on DistTensors that need no communication, without running their handlers in
// Python. shoal/_tensor/call_cache.py decides which calls may be repeated, and how.
#pragma once

#include <pybind11/pybind11.h>

namespace shoal::pytorch {

void bind_call_cache(pybind11::module_& module);

}  // namespace shoal::pytorch
