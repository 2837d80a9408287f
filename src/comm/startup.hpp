// Takes a rank from its bootstrap to its first communicator. Every form of `init` ends here.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "bootstrap/bootstrap.hpp"
#include "comm/comm_impl.hpp"

namespace shoal::detail {

// The constructor checks the settings, so that a bad one throws before anything is sent.
class Startup {
 public:
  // `method` names the form of `init`, for the log. `inherited` gives what the options leave unset.
  Startup(const Options& options, std::string method,
          const Settings& inherited = Settings::from_environment());

  const Settings& settings() const { return settings_; }
  // Makes every rank in this process, with no bootstrap.
  std::vector<Communicator> make_all_ranks(int size) const;
  // `bootstrap` says who this rank is and how to find the server. This fills in its other fields.
  Communicator join(Bootstrap bootstrap) const;

 private:
  bool forces_network() const { return settings_.transport > Transport::shm; }
  // `job` is equal on all ranks, and tells their trace files from those of other jobs.
  Communicator finish(const std::shared_ptr<ProgressThread>& progress_thread,
                      std::uint64_t job) const;

  Clock::time_point start_time_ = Clock::now();
  Settings settings_;
  std::string name_;
  std::string method_;
};

}  // namespace shoal::detail
