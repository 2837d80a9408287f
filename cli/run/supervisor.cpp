#include "run/supervisor.hpp"

#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>

#include "errors.hpp"
#include "run/environment.hpp"
#include "run/failures.hpp"
#include "run/output_prefixer.hpp"
#include "run/processes.hpp"
#include "run/signals.hpp"
#include "support/clock.hpp"
#include "text.hpp"

// The headers of kernels before 5.3 lack it. The number is the same on x86-64 and AArch64.
#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434
#endif

namespace shoal::cli {
namespace {

// After a failure, the other ranks get this long to print their errors. One may be the cause.
constexpr double error_output_seconds = 0.5;
// Unless --grace says otherwise. A rank may answer a signal by saving its work, which takes longer.
constexpr double failure_grace_seconds = 3;
constexpr double signal_grace_seconds = 30;
// Only a child's exit wakes the supervisor, so it polls for the exits of other descendants.
constexpr double descendant_poll_seconds = 0.1;
// SIGKILL is repeated, to reach processes forked meanwhile. The limit is for unkillable ones.
constexpr double kill_interval_seconds = 0.05;
constexpr double kill_limit_seconds = 30;
constexpr unsigned last_output_seconds = 2;

double now() { return Seconds(Clock::now().time_since_epoch()).count(); }

class Supervisor {
 public:
  explicit Supervisor(const LaunchConfig& launch);

  // Returns once the ranks have ended, and after a failure or a signal their descendants too.
  void run();
  // Passes on the last output, says what went wrong and returns the exit status.
  int finish();

 private:
  struct RankProcess {
    int number;
    Descriptor pidfd;
    bool early = false;  // See `Failure::early`.
  };

  void start(int rank);
  [[noreturn]] void exec_rank(int rank, const Descriptor& output, const Descriptor& errors,
                              const Descriptor& exec_error, pid_t supervisor);
  void watch(const Descriptor& source, pid_t pid);

  template <class Condition>
  void wait_until(Condition done, double seconds = INFINITY);
  void read_signals();
  void forward(SignalMatcher::MatchedSignal matched);
  void reap(pid_t pid);
  void reap_unwatched();
  void record_failure(const RankProcess& rank, pid_t pid, int wait_status);

  double grace(double usual) const { return options_.grace_seconds.value_or(usual); }
  void wait_for_checkpoints();
  void stop_job();
  void signal_job(int signal, bool skip_own_group = false) const;

  const LaunchConfig& launch_;
  const RunOptions& options_;
  Descriptor events_;
  Descriptor signals_;
  rlimit original_file_limit_{};
  std::optional<OutputPrefixer> prefixer_;
  SecondaryFailures secondary_failures_;

  std::map<pid_t, RankProcess> running_;
  bool childless_ = false;
  std::vector<Failure> failures_;
  SignalMatcher matcher_;
  int interrupt_ = 0;            // The first signal that asked the job to end.
  int stop_signal_ = 0;          // The last such signal that the ranks have been given.
  double checkpoint_until_ = 0;  // After a signal such as SIGUSR1, ranks may checkpoint until then.
  double kill_at_ = INFINITY;
  bool kill_now_ = false;  // No grace period is left.
  bool stopping_ = false;
  std::size_t stopped_ranks_ = 0;
};

Supervisor::Supervisor(const LaunchConfig& launch)
    : launch_(launch),
      options_(launch.options),
      events_(checked(epoll_create1(EPOLL_CLOEXEC), "wait for ranks")),
      signals_(
          checked(signalfd(-1, &launch.handled, SFD_CLOEXEC | SFD_NONBLOCK), "wait for signals")) {
  watch(signals_, 0);
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  // A rank costs up to three descriptors.
  getrlimit(RLIMIT_NOFILE, &original_file_limit_);
  const rlimit raised{original_file_limit_.rlim_max, original_file_limit_.rlim_max};
  setrlimit(RLIMIT_NOFILE, &raised);
  if (options_.label) prefixer_.emplace(options_.ranks);
}

void Supervisor::run() {
  const Descriptor port_reservation = export_job(options_.ranks);
  try {
    for (int rank = 0; rank < options_.ranks && interrupt_ == 0; ++rank) {
      start(rank);
      read_signals();
    }
    if (prefixer_) prefixer_->start();
  } catch (const std::exception&) {
    stop_job();
    throw;
  }
  const auto over = [&] { return running_.empty() || interrupt_ != 0; };
  wait_until([&] { return over() || (!failures_.empty() && !options_.keep_going); });
  // If only secondary failures are known, the rank that caused them may still be exiting.
  wait_until([&] { return over() || !first_of(failures_).secondary; },
             grace(failure_grace_seconds));
  // A rank that exits after its checkpoint must not cut the other ranks' checkpoints short.
  wait_until(over, std::max(error_output_seconds, checkpoint_until_ - now()));
  if (interrupt_ != 0) wait_for_checkpoints();
  if (interrupt_ != 0 || !failures_.empty()) stop_job();
}

int Supervisor::finish() {
  // A stalled reader can block what follows, which must not make the launcher unstoppable.
  if (interrupt_ != 0) {
    sigset_t timer;
    sigemptyset(&timer);
    sigaddset(&timer, SIGALRM);
    pthread_sigmask(SIG_UNBLOCK, &timer, nullptr);
    alarm(last_output_seconds);
  } else {
    unblock_stop_signals(launch_.handled);
  }
  prefixer_.reset();

  std::string text = failures_.empty() ? "" : describe(failures_);
  if (interrupt_ == kill_job_signal()) {
    text += "shoal: the launcher was killed, and its ranks with it.\n";
  } else if (interrupt_ != 0) {
    text += fmt::format("shoal: stopped the job on {}.\n", signal_name(interrupt_));
  } else if (stopped_ranks_ > 0) {
    text += fmt::format("shoal: stopped {}.\n", counted(stopped_ranks_, "other rank"));
  }
  std::fputs(text.c_str(), stderr);
  if (!failures_.empty()) return first_of(failures_).exit_status();
  return interrupt_ != 0 ? 128 + interrupt_ : 0;
}

void Supervisor::start(int rank) {
  export_rank(rank);
  const Descriptor output = prefixer_ ? prefixer_->add(rank, STDOUT_FILENO) : Descriptor();
  const Descriptor errors = prefixer_ ? prefixer_->add(rank, STDERR_FILENO) : Descriptor();
  Pipe exec_error = Pipe::make();
  const pid_t supervisor = getpid();
  const pid_t pid = checked(fork(), "start a rank");
  if (pid == 0) exec_rank(rank, output, errors, exec_error.writer, supervisor);

  RankProcess& entry =
      running_[pid] = {rank, Descriptor(static_cast<int>(syscall(SYS_pidfd_open, pid, 0)))};
  if (entry.pidfd) watch(entry.pidfd, pid);

  exec_error.writer = {};
  int error = 0;
  if (read(exec_error.reader.get(), &error, sizeof error) <= 0) return;
  const std::string& program = options_.command.front();
  if (error == ENOENT && program.find('/') == std::string::npos) {
    refuse("cannot run \"{0}\": it is not in PATH. For a file in this folder, write ./{0}",
           program);
  }
  refuse("cannot run \"{}\": {}.", program, std::strerror(error));
}

void Supervisor::exec_rank(int rank, const Descriptor& output, const Descriptor& errors,
                           const Descriptor& exec_error, pid_t supervisor) {
  die_with(supervisor, SIGKILL);
  if (rank != 0) dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  if (output) dup2(output.get(), STDOUT_FILENO);
  if (errors) dup2(errors.get(), STDERR_FILENO);
  if (!launch_.cpus.empty()) pin_to(launch_.cpus[rank]);
  setrlimit(RLIMIT_NOFILE, &original_file_limit_);
  sigprocmask(SIG_SETMASK, &launch_.original_mask, nullptr);

  std::vector<std::string> words = options_.command;
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  execvp(arguments.front(), arguments.data());
  const int error = errno;
  _exit(write(exec_error.get(), &error, sizeof error) > 0 ? exit_bad_input : exit_failed);
}

void Supervisor::watch(const Descriptor& source, pid_t pid) {
  epoll_event event{.events = EPOLLIN, .data = {.u32 = static_cast<std::uint32_t>(pid)}};
  checked(epoll_ctl(events_.get(), EPOLL_CTL_ADD, source.get(), &event), "watch a rank");
}

template <class Condition>
void Supervisor::wait_until(Condition done, double seconds) {
  const double deadline = now() + seconds;
  while (!done()) {
    const double left = deadline - now();
    if (left <= 0) return;
    // epoll lists ranks in the order in which they ended, which neither wait nor SIGCHLD does.
    epoll_event event{};
    const double pause = std::clamp(std::min(left, matcher_.next_time() - now()), 0.0, 3600.0);
    const int timeout = static_cast<int>(std::ceil(pause * 1000));
    const bool ready = epoll_wait(events_.get(), &event, 1, timeout) == 1;
    // Signals come first: a rank that Ctrl-C reached directly has not failed.
    read_signals();
    if (ready && event.data.u32 != 0) reap(static_cast<pid_t>(event.data.u32));
    reap_unwatched();
  }
}

void Supervisor::read_signals() {
  for (signalfd_siginfo info{}; read(signals_.get(), &info, sizeof info) > 0;) {
    auto signal = static_cast<int>(info.ssi_signo);
    if (signal == SIGCHLD || signal == SIGPIPE) continue;
    if (signal == kill_job_signal()) {
      kill_now_ = true;
    } else if (signal = matcher_.add(info, now()); !stops_job(signal)) {
      checkpoint_until_ = now() + grace(signal_grace_seconds);
      continue;
    }
    if (interrupt_ == 0) interrupt_ = signal;
  }
  for (const SignalMatcher::MatchedSignal matched : matcher_.take(now())) forward(matched);
}

void Supervisor::forward(SignalMatcher::MatchedSignal matched) {
  if (!stops_job(matched.signal)) {
    // Only the ranks get it, since it would kill most of their children.
    for (const auto& [pid, rank] : running_) {
      if (!matched.reached_group || getpgid(pid) != getpgrp()) kill(pid, matched.signal);
    }
    return;
  }
  if (matched.signal == SIGINT && (stop_signal_ != 0 || stopping_)) {
    kill_now_ = true;
    return;
  }
  // A script's background jobs begin with SIGINT and SIGQUIT ignored, and most leave it so.
  const auto ignores_it = [&](const auto& entry) { return ignores(entry.first, matched.signal); };
  if (ignores(getpid(), matched.signal) && std::ranges::all_of(running_, ignores_it))
    matched = {SIGTERM, false};
  stop_signal_ = matched.signal;
  signal_job(matched.signal, matched.reached_group);
  signal_job(SIGCONT);  // A stopped process would never see the signal.
  const double usual = matched.signal == SIGINT ? INFINITY : signal_grace_seconds;
  kill_at_ = std::min(kill_at_, now() + grace(usual));
}

void Supervisor::reap(pid_t pid) {
  int status = 0;
  if (waitpid(pid, &status, WNOHANG) != pid) return;
  const auto entry = running_.extract(pid);
  if (entry && status != 0) record_failure(entry.mapped(), pid, status);
}

// Reaps adopted orphans, and also ranks on a kernel without pidfds.
void Supervisor::reap_unwatched() {
  for (;;) {
    siginfo_t info{};
    childless_ = waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) != 0;
    if (childless_ || info.si_pid == 0) return;
    const auto rank = running_.find(info.si_pid);
    if (rank != running_.end() && rank->second.pidfd) return;
    reap(info.si_pid);
  }
}

void Supervisor::record_failure(const RankProcess& rank, pid_t pid, int wait_status) {
  if ((stopping_ || interrupt_ != 0) && !rank.early) return;
  const bool first = failures_.empty();
  if (first) {
    for (auto& [other_pid, other] : running_) other.early = is_ending(other_pid);
  }
  failures_.push_back({rank.number, pid, wait_status, first || rank.early,
                       secondary_failures_.includes(rank.number)});
  if (options_.keep_going && !running_.empty()) {
    const std::string note = fmt::format("shoal: rank {} (pid {}) {}; the others go on.\n",
                                         rank.number, pid, failures_.back().how());
    std::fputs(note.c_str(), stderr);
  }
}

// Waits for all descendants: a wrapper script may exit at once, while its program checkpoints.
void Supervisor::wait_for_checkpoints() {
  wait_until([&] { return stop_signal_ != 0 || kill_now_; });
  const auto are_ending = [&] {
    if (!running_.empty()) return true;
    kill_at_ = std::min(kill_at_, now() + grace(signal_grace_seconds));
    const std::vector<pid_t> rest = descendants();
    return !childless_ &&
           std::ranges::any_of(rest, [&](pid_t pid) { return !ignores(pid, stop_signal_); });
  };
  while (!kill_now_ && are_ending()) {
    wait_until([&] { return kill_now_ || childless_; },
               std::min(descendant_poll_seconds, kill_at_ - now()));
    kill_now_ = kill_now_ || now() >= kill_at_;
  }
}

void Supervisor::stop_job() {
  stopping_ = true;
  stopped_ranks_ = running_.size();
  reap_unwatched();
  if (!kill_now_) {
    if (stop_signal_ != SIGTERM) signal_job(SIGTERM);
    signal_job(SIGCONT);
    wait_until([&] { return childless_ || kill_now_; }, grace(failure_grace_seconds));
  }
  for (const double limit = now() + kill_limit_seconds; !childless_ && now() < limit;) {
    signal_job(SIGKILL);
    wait_until([&] { return childless_; }, kill_interval_seconds);
  }
}

void Supervisor::signal_job(int signal, bool skip_own_group) const {
  // The descendants are listed before any signal changes the tree. Parents are signalled before
  // their children, so that a script does not go on to its next command.
  const std::vector<pid_t> all = descendants();
  const auto send = [&](pid_t pid) {
    if (!skip_own_group || getpgid(pid) != getpgrp()) kill(pid, signal);
  };
  for (const auto& [pid, rank] : running_) send(pid);
  for (const pid_t pid : all) {
    if (!running_.contains(pid)) send(pid);
  }
}

}  // namespace

int supervise(const LaunchConfig& launch) {
  Supervisor supervisor(launch);
  supervisor.run();
  return supervisor.finish();
}

void die_with(pid_t parent, int signal) {
  prctl(PR_SET_PDEATHSIG, signal);
  if (getppid() != parent) kill(getpid(), signal);
}

}  // namespace shoal::cli
