#include "run/supervisor.hpp"

#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <map>
#include <optional>

#include "run/bystanders.hpp"
#include "run/environment.hpp"
#include "run/failures.hpp"
#include "run/labeller.hpp"
#include "run/processes.hpp"
#include "run/signals.hpp"

namespace shoal::cli {
namespace {

// After a failure the other ranks get this long to print their own errors, one of which may be the
// cause.
constexpr double settle_seconds = 0.5;
// Unless --grace says otherwise. A rank may answer a signal by saving its work, which takes longer.
constexpr double failure_grace_seconds = 3;
constexpr double signal_grace_seconds = 30;
// Only a child's end wakes the supervisor, so it looks for that of other descendants.
constexpr double descendant_poll_seconds = 0.1;
// SIGKILL is repeated for processes that were being forked, but not for ever: some cannot be
// killed.
constexpr double kill_interval_seconds = 0.05;
constexpr double kill_limit_seconds = 30;
constexpr unsigned last_output_seconds = 2;

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

class Supervisor {
 public:
  explicit Supervisor(const Launch& launch);

  // Returns once the ranks have ended, and after a failure or a signal their descendants too.
  void run();
  // Passes on the last output, says what went wrong and returns the exit status.
  int finish();

 private:
  struct Rank {
    int number;
    Descriptor pidfd;
    bool early = false;
  };

  void start(int rank);
  [[noreturn]] void become(int rank, const Descriptor& output, const Descriptor& errors,
                           const Descriptor& exec_error, pid_t supervisor);
  void watch(const Descriptor& source, pid_t pid);

  template <class Condition>
  bool wait_until(Condition done, double seconds = INFINITY);
  void read_signals();
  void pass_on(SignalMatcher::Request request);
  void reap(pid_t pid);
  void reap_unwatched();
  void record_failure(const Rank& rank, pid_t pid, int wait_status);

  double grace(double usual) const { return options_.grace_seconds.value_or(usual); }
  void let_ranks_save();
  void stop_job();
  void signal_job(int signal, bool skip_own_group = false) const;

  const Launch& launch_;
  const RunOptions& options_;
  Descriptor events_;
  Descriptor signals_;
  rlimit original_file_limit_{};
  std::optional<Labeller> labeller_;
  Bystanders bystanders_;

  std::map<pid_t, Rank> running_;
  bool childless_ = false;
  std::vector<Failure> failures_;
  SignalMatcher matcher_;
  int interrupt_ = 0;    // The first signal that asked the job to end.
  int stop_signal_ = 0;  // The last such signal that the ranks have been given.
  double saving_until_ = 0;
  double kill_at_ = INFINITY;
  bool hurry_ = false;
  bool stopping_ = false;
  std::size_t stopped_ranks_ = 0;
};

Supervisor::Supervisor(const Launch& launch)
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
  if (options_.label) labeller_.emplace(options_.ranks);
}

void Supervisor::run() {
  const Descriptor port_claim = export_job(options_.ranks);
  try {
    for (int rank = 0; rank < options_.ranks && interrupt_ == 0; ++rank) {
      start(rank);
      read_signals();
    }
    if (labeller_) labeller_->start();
  } catch (const std::exception&) {
    stop_job();
    throw;
  }
  const auto over = [&] { return running_.empty() || interrupt_ != 0; };
  wait_until([&] { return over() || (!failures_.empty() && !options_.keep_going); });
  // The peer that they lost may still be on its way out.
  wait_until([&] { return over() || !first_of(failures_).bystander; },
             grace(failure_grace_seconds));
  // A rank that exits once it has saved must not cut the others' saving short.
  wait_until(over, std::max(settle_seconds, saving_until_ - now()));
  if (interrupt_ != 0) let_ranks_save();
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
  labeller_.reset();

  std::string text = failures_.empty() ? "" : describe(failures_);
  if (interrupt_ == kill_job_signal()) {
    text += "shoal: the launcher was killed, and its ranks with it.\n";
  } else if (interrupt_ != 0) {
    text += fmt::format("shoal: stopped the job on {}.\n", signal_name(interrupt_));
  } else if (stopped_ranks_ > 0) {
    text += fmt::format("shoal: stopped {} other rank{}.\n", stopped_ranks_,
                        stopped_ranks_ == 1 ? "" : "s");
  }
  std::fputs(text.c_str(), stderr);
  if (!failures_.empty()) return first_of(failures_).exit_status();
  return interrupt_ != 0 ? 128 + interrupt_ : 0;
}

void Supervisor::start(int rank) {
  export_rank(rank);
  const Descriptor output = labeller_ ? labeller_->add(rank, STDOUT_FILENO) : Descriptor();
  const Descriptor errors = labeller_ ? labeller_->add(rank, STDERR_FILENO) : Descriptor();
  Pipe exec_error = Pipe::make();
  const pid_t supervisor = getpid();
  const pid_t pid = checked(fork(), "start a rank");
  if (pid == 0) become(rank, output, errors, exec_error.writer, supervisor);

  Rank& entry =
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

void Supervisor::become(int rank, const Descriptor& output, const Descriptor& errors,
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
  std::transform(words.begin(), words.end(), arguments.begin(),
                 [](std::string& word) { return word.data(); });
  execvp(arguments.front(), arguments.data());
  const int error = errno;
  _exit(write(exec_error.get(), &error, sizeof error) > 0 ? exit_bad_input : exit_failed);
}

void Supervisor::watch(const Descriptor& source, pid_t pid) {
  epoll_event event{.events = EPOLLIN, .data = {.u32 = static_cast<std::uint32_t>(pid)}};
  checked(epoll_ctl(events_.get(), EPOLL_CTL_ADD, source.get(), &event), "watch a rank");
}

template <class Condition>
bool Supervisor::wait_until(Condition done, double seconds) {
  const double deadline = now() + seconds;
  while (!done()) {
    const double left = deadline - now();
    if (left <= 0) return false;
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
  return true;
}

void Supervisor::read_signals() {
  for (signalfd_siginfo info{}; read(signals_.get(), &info, sizeof info) > 0;) {
    auto signal = static_cast<int>(info.ssi_signo);
    if (signal == SIGCHLD || signal == SIGPIPE) continue;
    if (signal == kill_job_signal()) {
      hurry_ = true;
    } else if (signal = matcher_.add(info, now()); !stops_job(signal)) {
      saving_until_ = now() + grace(signal_grace_seconds);
      continue;
    }
    if (interrupt_ == 0) interrupt_ = signal;
  }
  for (const SignalMatcher::Request request : matcher_.take(now())) pass_on(request);
}

void Supervisor::pass_on(SignalMatcher::Request request) {
  if (!stops_job(request.signal)) {
    // Not to their children, most of which such a signal would kill.
    for (const auto& [pid, rank] : running_) {
      if (!request.reached_group || getpgid(pid) != getpgrp()) kill(pid, request.signal);
    }
    return;
  }
  if (request.signal == SIGINT && (stop_signal_ != 0 || stopping_)) {
    hurry_ = true;
    return;
  }
  // A script's background jobs begin with SIGINT and SIGQUIT ignored, and most leave it so.
  const auto is_deaf = [&](const auto& entry) { return ignores(entry.first, request.signal); };
  if (ignores(getpid(), request.signal) && std::all_of(running_.begin(), running_.end(), is_deaf))
    request = {SIGTERM, false};
  stop_signal_ = request.signal;
  signal_job(request.signal, request.reached_group);
  signal_job(SIGCONT);  // A stopped process would never see the signal.
  const double usual = request.signal == SIGINT ? INFINITY : signal_grace_seconds;
  kill_at_ = std::min(kill_at_, now() + grace(usual));
}

void Supervisor::reap(pid_t pid) {
  int status = 0;
  if (waitpid(pid, &status, WNOHANG) != pid) return;
  const auto entry = running_.extract(pid);
  if (entry && status != 0) record_failure(entry.mapped(), pid, status);
}

// Adopted orphans, and ranks too on a kernel without pidfds.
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

void Supervisor::record_failure(const Rank& rank, pid_t pid, int wait_status) {
  if ((stopping_ || interrupt_ != 0) && !rank.early) return;
  const bool first = failures_.empty();
  if (first) {
    for (auto& [other_pid, other] : running_) other.early = is_ending(other_pid);
  }
  failures_.push_back(
      {rank.number, pid, wait_status, first || rank.early, bystanders_.includes(rank.number)});
  if (options_.keep_going && !running_.empty()) {
    const std::string note = fmt::format("shoal: rank {} (pid {}) {}; the others go on.\n",
                                         rank.number, pid, failures_.back().how());
    std::fputs(note.c_str(), stderr);
  }
}

// A rank that is a script may be gone at once, while the program that it ran is saving.
void Supervisor::let_ranks_save() {
  wait_until([&] { return stop_signal_ != 0 || hurry_; });
  const auto are_ending = [&] {
    if (!running_.empty()) return true;
    kill_at_ = std::min(kill_at_, now() + grace(signal_grace_seconds));
    const std::vector<pid_t> rest = descendants();
    return !childless_ && std::any_of(rest.begin(), rest.end(),
                                      [&](pid_t pid) { return !ignores(pid, stop_signal_); });
  };
  while (!hurry_ && are_ending()) {
    wait_until([&] { return hurry_ || childless_; },
               std::min(descendant_poll_seconds, kill_at_ - now()));
    hurry_ = hurry_ || now() >= kill_at_;
  }
}

void Supervisor::stop_job() {
  stopping_ = true;
  stopped_ranks_ = running_.size();
  reap_unwatched();
  if (!hurry_) {
    if (stop_signal_ != SIGTERM) signal_job(SIGTERM);
    signal_job(SIGCONT);
    wait_until([&] { return childless_ || hurry_; }, grace(failure_grace_seconds));
  }
  for (const double limit = now() + kill_limit_seconds; !childless_ && now() < limit;) {
    signal_job(SIGKILL);
    wait_until([&] { return childless_; }, kill_interval_seconds);
  }
}

void Supervisor::signal_job(int signal, bool skip_own_group) const {
  // Listed first, while the tree holds still. Parents are signalled before their children, so that
  // a script does not go on to its next command.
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

int supervise(const Launch& launch) {
  Supervisor supervisor(launch);
  supervisor.run();
  return supervisor.finish();
}

void die_with(pid_t parent, int signal) {
  prctl(PR_SET_PDEATHSIG, signal);
  if (getppid() != parent) kill(getpid(), signal);
}

}  // namespace shoal::cli
