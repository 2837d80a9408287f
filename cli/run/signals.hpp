// Which signals `shoal run` forwards to its ranks, and how each rank gets a signal exactly once.
//
// The launcher relays its signals to the supervisor, which is in the ranks' process group. If the
// supervisor also gets a signal directly, it was sent to the group, and the ranks have it already.
#pragma once

#include <sys/signalfd.h>
#include <sys/types.h>

#include <csignal>
#include <map>
#include <vector>

#include "support/thread.hpp"

namespace shoal::cli {

// Asks the supervisor to kill the job with no grace period.
inline int kill_job_signal() { return SIGRTMIN; }

// Whether the signal asks the job to end. The others, such as SIGUSR1, mean what the ranks like.
bool stops_job(int signal);

// The signals that the launcher and the supervisor block, and wait for.
sigset_t handled_signals();
// Lets any request to stop end the calling process.
void unblock_stop_signals(const sigset_t& handled);

// The launcher calls this for each signal that it receives.
void relay(pid_t supervisor, const siginfo_t& info);

// Keeps `pkill shoal` from reaching the supervisor, which would take it for the group's signal.
void rename_supervisor();

// Unlike the library's threads, this one keeps the caller's signal mask. It writes the output, and
// so must take SIGPIPE and SIGTTOU as the command does.
template <class Body>
std::thread start_thread_keeping_mask(const char* name, Body body) {
  sigset_t mask;
  pthread_sigmask(SIG_BLOCK, nullptr, &mask);
  return start_thread(name, [mask, body] {
    pthread_sigmask(SIG_SETMASK, &mask, nullptr);
    body();
  });
}

// Pairs the supervisor's direct and relayed copies of a signal.
class SignalMatcher {
 public:
  struct MatchedSignal {
    int signal;
    bool reached_group;
  };

  // Returns the number of the signal, as the user sent it. Times are in seconds.
  int add(const signalfd_siginfo& info, double now);
  // Removes and returns the signals for which no further copy is expected.
  std::vector<MatchedSignal> take(double now);
  // When `take` will next return a signal. Infinite if none is pending.
  double next_time() const;

 private:
  struct SignalCopies {
    bool direct = false;
    bool relayed = false;
    double until = 0;
  };

  std::map<int, SignalCopies> pending_;
  std::vector<MatchedSignal> matched_;
};

}  // namespace shoal::cli
