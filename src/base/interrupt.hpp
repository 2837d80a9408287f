// Runs the check that the program gave to `set_interrupt_check`.
#pragma once

namespace shoal::detail {

// Every loop in which a caller's thread may wait for long calls this, holding no lock. It may throw
// anything, which must reach that caller unchanged.
void check_interrupt();

}  // namespace shoal::detail
