#include "transport/net/net_progress_thread.hpp"

#include <poll.h>
#include <sys/eventfd.h>

#include <array>
#include <chrono>
#include <cstdint>

#include "base/fail.hpp"
#include "base/limits.hpp"
#include "base/log.hpp"
#include "support/thread.hpp"

namespace shoal::detail {
namespace {

constexpr std::chrono::milliseconds standby_period(5);
constexpr int longest_sleep_ms = 250;

}  // namespace

NetProgressThread::NetProgressThread(std::function<int()> progress)
    : progress_(std::move(progress)), stop_event_(eventfd(0, EFD_CLOEXEC)) {
  if (!stop_event_) fail_system("create an event");
  thread_ = start_thread(
      "shoal-network", [this] { run(); }, describe_address_limits);
}

NetProgressThread::~NetProgressThread() {
  const NoCancellation no_cancellation;
  stopping_ = true;
  doorbell_.fence_and_ring();
  eventfd_write(stop_event_.get(), 1);
  thread_.join();
}

void NetProgressThread::run() {
  for (bool warned = false; !stopping_;) {
    if (polled_.load(std::memory_order_relaxed)) {
      const std::uint32_t ticket = doorbell_.arm();
      if (polled_.exchange(false) && !stopping_) doorbell_.sleep(ticket, standby_period);
      continue;
    }
    try {
      std::array<pollfd, 2> events{{{progress_(), POLLIN, 0}, {stop_event_.get(), POLLIN, 0}}};
      if (events[0].fd >= 0) poll(events.data(), events.size(), longest_sleep_ms);
    } catch (const std::exception& error) {
      // A call that needs the network meets the same error, and throws it.
      if (!std::exchange(warned, true)) warn(error.what());
      std::this_thread::sleep_for(standby_period);
    }
  }
}

}  // namespace shoal::detail
