// Raises a communicator's timeout for as long as some call or wait has a longer one of its own.
#pragma once

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <chrono>
#include <mutex>
#include <set>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "accelerator.hpp"

namespace shoal::pytorch {

// Any thread may use it.
class LongWaits {
 public:
  explicit LongWaits(c10::intrusive_ptr<c10d::Backend::Options> group) : group_(std::move(group)) {}

  std::chrono::milliseconds usual_timeout() const { return group_->timeout; }

  // Lets waits on `comms` last for `limit`, until the returned guard goes.
  [[nodiscard]] auto allow(const Communicators& comms, std::chrono::milliseconds limit) {
    const bool is_long = limit > usual_timeout();
    if (is_long) {
      const std::lock_guard lock(mutex_);
      comms.set_timeout(std::max(limit, longest()));
      limits_.insert(limit);
    }
    return c10::make_scope_exit([this, &comms, limit, is_long] {
      if (!is_long) return;
      const std::lock_guard lock(mutex_);
      limits_.erase(limits_.find(limit));
      // A program may have written a bad timeout into the options. The next call refuses it.
      if (longest().count() > 0) comms.set_timeout(longest());
    });
  }

 private:
  std::chrono::milliseconds longest() const {
    return limits_.empty() ? usual_timeout() : std::max(usual_timeout(), *limits_.rbegin());
  }

  const c10::intrusive_ptr<c10d::Backend::Options> group_;
  std::mutex mutex_;
  std::multiset<std::chrono::milliseconds> limits_;
};

}  // namespace shoal::pytorch
