// Which signals a launch passes on to its ranks, and how each rank gets a signal exactly once.
//
// The launcher relays its signals to the supervisor, which is in the ranks' process group. So if
// the supervisor gets the same signal directly too, it was sent to the group, and the ranks have
// it.
#pragma once

#include <sys/signalfd.h>
#include <sys/types.h>

#include <csignal>
#include <map>
#include <vector>

namespace shoal::cli {

// Asks the supervisor to kill the job with no grace period.
inline int kill_job_signal() { return SIGRTMIN; }

// Whether the signal asks the job to end. The others, such as SIGUSR1, mean what the ranks like.
bool stops_job(int signal);

// Those that the launcher and the supervisor block, and wait for.
sigset_t handled_signals();
// Lets any request to stop end the calling process.
void unblock_stop_signals(const sigset_t& handled);

// For the launcher, with a signal that it has got.
void relay(pid_t supervisor, const siginfo_t& info);

// Keeps `pkill shoal` from reaching the supervisor, which would take it for the group's signal.
void rename_supervisor();

class SignalMatcher {
 public:
  struct Request {
    int signal;
    bool reached_group;
  };

  // Returns the number of the signal, as the user sent it. Times are in seconds.
  int add(const signalfd_siginfo& info, double now);
  // Those of which it is known by now whom they have reached.
  std::vector<Request> take(double now);
  // When `take` will next have something. Infinite if never.
  double next_time() const;

 private:
  struct Arrivals {
    bool direct = false;
    bool relayed = false;
    double until = 0;
  };

  std::map<int, Arrivals> open_;
  std::vector<Request> closed_;
};

}  // namespace shoal::cli
