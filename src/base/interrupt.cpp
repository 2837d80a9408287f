#include "base/interrupt.hpp"

#include <atomic>

#include "shoal/interrupt.hpp"
#include "shoal/interrupt_override.hpp"

namespace shoal {
namespace {

std::atomic<void (*)()> interrupt_check{nullptr};
std::atomic<bool (*)()> interrupt_override{nullptr};

}  // namespace

void set_interrupt_check(void (*check)()) { interrupt_check = check; }

void set_interrupt_override(bool (*check)()) { interrupt_override = check; }

void detail::check_interrupt() {
  if (const auto check = interrupt_override.load(); check != nullptr && check()) return;
  if (const auto check = interrupt_check.load()) check();
}

}  // namespace shoal
