#pragma once

#include <memory>
#include <string>
#include <vector>

#include "bootstrap/meeting.hpp"
#include "comm/comm_impl.hpp"

namespace shoal::detail {

// One start of a job. Making it checks the settings, before anything is sent.
class Start {
 public:
  // `inherited` gives what the options leave unset.
  Start(const Options& options, std::string way,
        const Settings& inherited = Settings::from_environment());

  const Settings& settings() const { return settings_; }
  std::vector<Communicator> all_at_once(int size) const;
  // The caller says who this rank is and where the others are found, and this fills in the rest.
  Communicator join(Meeting meeting) const;

 private:
  bool forces_network() const { return settings_.transport > Transport::shm; }
  Communicator world_of(const std::shared_ptr<ProgressThread>& progress_thread) const;

  Clock::time_point began_ = Clock::now();
  Settings settings_;
  std::string name_;
  std::string way_;
};

}  // namespace shoal::detail
