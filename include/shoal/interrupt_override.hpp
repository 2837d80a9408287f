// Lets a second binding in one process handle the signals of its own calls. See interrupt.hpp.
#pragma once

#include "shoal/export.hpp"

namespace shoal {

/// `check` runs before the check of `set_interrupt_check`, under the same rules, and in its place
/// if it returns true. The process has one, which the Python package sets for `shoal.init()`.
SHOAL_API void set_interrupt_override(bool (*check)());

}  // namespace shoal
