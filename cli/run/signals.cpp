#include "run/signals.hpp"

#include <sys/prctl.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <fstream>
#include <iterator>
#include <string>
#include <utility>

namespace shoal::cli {
namespace {

constexpr int stop_signals[] = {SIGINT, SIGTERM, SIGQUIT, SIGHUP};
constexpr int other_signals[] = {SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU};

// The launcher relays by real-time signals, which are queued and carry the original's number.
int stop_relay() { return SIGRTMIN + 1; }
int other_relay() { return SIGRTMIN + 2; }

// Tools such as `timeout` signal their child and then its group, which is one request.
constexpr double merge_seconds = 0.05;
// On a busy machine, the launcher may take this long to relay its copy.
constexpr double relay_seconds = 1;

// A terminal signals its whole foreground group.
bool is_from_terminal(int signal, int code) {
  return code == SI_KERNEL && (signal == SIGINT || signal == SIGQUIT);
}

}  // namespace

bool stops_job(int signal) { return std::ranges::count(stop_signals, signal) != 0; }

sigset_t handled_signals() {
  sigset_t set;
  sigemptyset(&set);
  for (const int signal : stop_signals) sigaddset(&set, signal);
  for (const int signal : other_signals) sigaddset(&set, signal);
  for (const int signal : {SIGCHLD, SIGPIPE, kill_job_signal(), stop_relay(), other_relay()}) {
    sigaddset(&set, signal);
  }
  struct sigaction on_hangup {};
  sigaction(SIGHUP, nullptr, &on_hangup);
  if (on_hangup.sa_handler == SIG_IGN) sigdelset(&set, SIGHUP);  // As it is under nohup.
  return set;
}

void unblock_stop_signals(const sigset_t& handled) {
  sigset_t set = handled;
  for (const int signal : other_signals) sigdelset(&set, signal);
  for (const int signal : {SIGPIPE, other_relay()}) sigdelset(&set, signal);
  pthread_sigmask(SIG_UNBLOCK, &set, nullptr);
}

void relay(pid_t supervisor, const siginfo_t& info) {
  const int signal = info.si_signo;
  if (is_from_terminal(signal, info.si_code)) return;
  const int relay_signal = stops_job(signal) ? stop_relay() : other_relay();
  const bool is_relayed = stops_job(signal) || std::ranges::count(other_signals, signal) != 0;
  if (is_relayed && sigqueue(supervisor, relay_signal, {.sival_int = signal}) == 0) return;
  if (is_relayed || signal == kill_job_signal()) kill(supervisor, signal);
}

void rename_supervisor() {
  const std::string name = "rank-supervisor";
  prctl(PR_SET_NAME, name.c_str());
  // `pkill -f` reads the arguments, which nothing here needs any more.
  std::ifstream file("/proc/self/cmdline");
  const std::string arguments(std::istreambuf_iterator<char>(file), {});
  if (arguments.empty() || std::strcmp(arguments.c_str(), program_invocation_name) != 0) return;
  std::memset(program_invocation_name, 0, arguments.size());
  name.copy(program_invocation_name, arguments.size() - 1);
}

int SignalMatcher::add(const signalfd_siginfo& info, double now) {
  const auto number = static_cast<int>(info.ssi_signo);
  const bool relayed = number == stop_relay() || number == other_relay();
  const int signal = relayed ? info.ssi_int : number;
  if (is_from_terminal(number, info.ssi_code)) {
    matched_.push_back({signal, true});
    return signal;
  }
  SignalCopies& copies = pending_[signal];
  if (!relayed && copies.direct) {
    matched_.push_back({signal, copies.relayed});
    copies = {};
  }
  if (!copies.relayed) copies.until = now + (relayed ? merge_seconds : relay_seconds);
  (relayed ? copies.relayed : copies.direct) = true;
  return signal;
}

std::vector<SignalMatcher::MatchedSignal> SignalMatcher::take(double now) {
  const auto is_due = [&](const auto& entry) { return entry.second.until <= now; };
  for (const auto& entry : pending_) {
    if (is_due(entry))
      matched_.push_back({entry.first, entry.second.direct && entry.second.relayed});
  }
  std::erase_if(pending_, is_due);
  return std::exchange(matched_, {});
}

double SignalMatcher::next_time() const {
  double next = INFINITY;
  for (const auto& [signal, copies] : pending_) next = std::min(next, copies.until);
  return next;
}

}  // namespace shoal::cli
