#include "base/interrupt.hpp"

#include <atomic>

#include "shoal/interrupt.hpp"

namespace shoal {
namespace {

std::atomic<void (*)()> interrupt_check{nullptr};

}  // namespace

void set_interrupt_check(void (*check)()) { interrupt_check = check; }

void detail::check_interrupt() {
  if (const auto check = interrupt_check.load()) check();
}

}  // namespace shoal
