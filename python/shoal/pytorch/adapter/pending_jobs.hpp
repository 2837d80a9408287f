// The asynchronous requests that a group has started, for barriers and for its shutdown.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "job.hpp"

namespace shoal::pytorch {

// Any thread may use it.
class PendingJobs {
 public:
  void add(const std::shared_ptr<Job>& job) {
    const std::lock_guard lock(mutex_);
    if (jobs_.size() == jobs_.capacity()) {
      std::erase_if(jobs_, [](const auto& each) { return each.expired(); });
      jobs_.reserve(2 * jobs_.size());
    }
    jobs_.push_back(job);
  }

  Jobs unsettled() {
    Jobs found;
    const std::lock_guard lock(mutex_);
    std::erase_if(jobs_, [&](const auto& each) {
      auto job = each.lock();
      if (!job || job->is_settled()) return true;
      found.push_back(std::move(job));
      return false;
    });
    return found;
  }

 private:
  std::mutex mutex_;
  std::vector<std::weak_ptr<Job>> jobs_;
};

}  // namespace shoal::pytorch
