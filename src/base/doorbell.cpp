#include "base/doorbell.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <ctime>

namespace shoal::detail {

void Doorbell::sleep(std::uint32_t ticket, std::chrono::nanoseconds limit) {
  const timespec span{.tv_sec = limit.count() / std::nano::den,
                      .tv_nsec = limit.count() % std::nano::den};
  syscall(SYS_futex, &word_, FUTEX_WAIT, ticket, &span, nullptr, 0);
}

void Doorbell::wake(std::uint32_t word) {
  // If the CAS fails, another waker has invalidated the same tickets, and makes the system call.
  if (word_.compare_exchange_strong(word, word + 1, std::memory_order_release,
                                    std::memory_order_relaxed)) {
    syscall(SYS_futex, &word_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }
}

}  // namespace shoal::detail
