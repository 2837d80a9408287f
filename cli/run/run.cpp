// `shoal run`: the launcher, which forks the supervisor, relays signals to it and waits for it.
#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <csignal>

#include "commands.hpp"
#include "errors.hpp"
#include "run/environment.hpp"
#include "run/failures.hpp"
#include "run/placement.hpp"
#include "run/signals.hpp"
#include "run/supervisor.hpp"
#include "text.hpp"

namespace shoal::cli {
namespace {

// Otherwise a closed standard stream's number would go to one of the launcher's own descriptors.
void open_standard_streams() {
  for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; ++stream) {
    if (fcntl(stream, F_GETFD) < 0) checked(open("/dev/null", O_RDWR), "open /dev/null");
  }
}

int wait_for(pid_t supervisor, const sigset_t& handled) {
  int interrupt = 0;
  int status = 0;
  while (waitpid(supervisor, &status, WNOHANG) == 0) {
    siginfo_t info{};
    if (sigwaitinfo(&handled, &info) < 0) continue;
    relay(supervisor, info);
    if (interrupt == 0 && stops_job(info.si_signo)) interrupt = info.si_signo;
  }
  if (WIFEXITED(status)) return WEXITSTATUS(status);
  if (interrupt != 0) return 128 + interrupt;
  fmt::print(stderr, "shoal: the supervisor was killed by {}, and the ranks with it.\n",
             signal_name(WTERMSIG(status)));
  return 128 + WTERMSIG(status);
}

}  // namespace

int run(const RunOptions& options) {
  if (const double grace = options.grace_seconds.value_or(0); !(grace >= 0) || std::isinf(grace)) {
    refuse("--grace: {} is not a time to wait. Give seconds, as 0 or 2.5.", grace);
  }
  LaunchConfig launch{options, {}, handled_signals(), {}};
  if (options.pin) launch.cpus = place_ranks(options.ranks);
  if (options.dry_run) {
    for (int rank = 0; rank < options.ranks; ++rank) {
      const bool pinned = options.pin && !launch.cpus[rank].empty();
      fmt::print("rank {}: {}\n", rank,
                 pinned ? "CPUs " + format_ranges(launch.cpus[rank]) : "not pinned");
    }
    return 0;
  }
  if (options.command.empty()) refuse("name a program to run, as in `shoal run -n 2 ./program`.");
  if (options.npu) export_npu_path();

  open_standard_streams();
  std::signal(SIGCHLD, SIG_DFL);  // If it were ignored, exit statuses would be thrown away.
  sigprocmask(SIG_BLOCK, &launch.handled, &launch.original_mask);
  const pid_t launcher = getpid();
  const pid_t supervisor = checked(fork(), "start the supervisor");
  if (supervisor != 0) return wait_for(supervisor, launch.handled);

  die_with(launcher, kill_job_signal());
  try {
    rename_supervisor();
    _exit(supervise(launch));
  } catch (const std::exception& error) {
    _exit(report(error));
  }
}

}  // namespace shoal::cli
