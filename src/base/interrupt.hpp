// Runs the check that the program gave to `set_interrupt_check`.
#pragma once

namespace shoal::detail {

// Every loop in which a user's thread may wait for long must call this, holding no lock. It may
// throw anything, and that exception must reach the user unchanged.
void check_interrupt();

}  // namespace shoal::detail
