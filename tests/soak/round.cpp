#include "soak/round.hpp"

#include <gtest/gtest-spi.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "hosts/cluster.hpp"
#include "shoal/interrupt.hpp"
#include "soak/episode.hpp"
#include "soak/leaks.hpp"

namespace shoal::test {
namespace {

using Clock = std::chrono::steady_clock;

// Longer than the tests' SHOAL_TIMEOUT, whose error says who waits for whom.
constexpr auto hang_limit = 45s;

// In memory that the ranks share with their supervisor.
struct Round {
  const Scenario* scenario;
  Clock::time_point deadline;
  std::atomic<std::uint64_t> calls_checked;
  std::atomic<int> furthest_episode;
  std::array<std::atomic<bool>, 8> killed;  // By process.
  std::atomic<bool> interrupted;
  std::atomic<bool> failed;
};

constexpr int interrupt_signal = SIGUSR1;
// Ignored by default, so it is harmless before its handler is set too.
constexpr int harmless_signal = SIGWINCH;

struct Interrupted {};
std::atomic<bool> has_signal = false;
thread_local bool is_in_episode = false;

// Without SA_RESTART, so that the library's system calls fail with EINTR.
void handle_signals() {
  struct sigaction action {};
  action.sa_handler = [](int signal) {
    if (signal == interrupt_signal) has_signal = true;
  };
  sigaction(interrupt_signal, &action, nullptr);
  sigaction(harmless_signal, &action, nullptr);
  set_interrupt_check([] {
    if (is_in_episode && has_signal.exchange(false)) throw Interrupted();
  });
}

class Life {
 public:
  Life(Communicator world, Round& round)
      : group_(std::move(world)), round_(round), scenario_(*round.scenario) {}

  // Pools grow irregularly, so growth is a leak only if it outlasts four doublings.
  void run_laps() {
    const int max_laps = 16 * scenario_.laps;
    ResourceLog resource_log(max_laps);
    if (over_network() || !scenario_.hosts.empty()) fill_memory_of_groups();
    for (int lap = 1, last = scenario_.laps; lap <= last; ++lap) {
      while (episode_ < lap * scenario_.episodes) run_next_episode();
      group_.barrier();
      if (group_.rank() % scenario_.ranks_per_process == 0) resource_log.record();
      const bool late = on_any_rank(Clock::now() > round_.deadline);
      if (late && last == scenario_.laps) return;
      if (lap < last || !on_any_rank(!resource_log.steady_growth().empty())) continue;
      if (last < max_laps) last *= 2;
      if (lap == max_laps) {
        EXPECT_EQ(resource_log.steady_growth(), "") << "A leak, over " << lap << " laps.";
      }
    }
  }

  // Goes on until every victim has died, and the survivors have worked together.
  void run_through_kills() {
    int end = scenario_.episodes;
    for (bool broken = false;; broken = true) {
      try {
        if (broken) {
          recover();
          end = std::max(end, episode_ + 2);
        }
        // UCX may abort the process if a peer dies while it connects.
        if (episode_ == 0) over_ucx() ? connect_all() : group_.barrier();
        while (episode_ < end || group_.size() > scenario_.survivors()) run_next_episode();
        // A peer that is interrupted in its last call will want to shrink.
        return group_.barrier();
      } catch (const Interrupted&) {
        if (round_.failed) return;
      } catch (const Error& error) {
        if (round_.failed) return;
        if (!follows_from_a_mishap(error)) throw;
      }
    }
  }

 private:
  bool on_any_rank(bool condition) const {
    std::array flag{condition ? 1 : 0};
    group_.all_reduce(flag, flag, Reduce::max);
    return flag[0] != 0;
  }

  // For the sake of late peers in other hosts, a rank remembers how its last 1024 groups ended.
  void fill_memory_of_groups() const {
    for (int groups = 0; groups < 1024; ++groups) {
      run_case(group_.subgroup(group_.world_ranks()), {Collective::all_to_all, 1});
    }
  }

  void connect_all() const {
    run_case(group_, {.collective = Collective::all_to_all});
    group_.barrier();
  }

  void run_next_episode() {
    if (episode_ > round_.furthest_episode) round_.furthest_episode = episode_;
    is_in_episode = true;
    const std::shared_ptr<void> ends(nullptr, [](void*) { is_in_episode = false; });
    run_episode(group_, scenario_, episode_, subgroups_, round_.calls_checked);
    ++episode_;
  }

  bool was_killed(int rank) const { return round_.killed.at(rank / scenario_.ranks_per_process); }

  // A peer that has seen it aborts or destroys its groups.
  bool follows_from_a_mishap(const Error& error) const {
    const std::vector<int>& members = group_.world_ranks();
    const bool killed =
        std::any_of(members.begin(), members.end(), [&](int rank) { return was_killed(rank); });
    if (error.code() == ErrorCode::peer_died) return killed;
    return (killed || round_.interrupted) &&
           (error.code() == ErrorCode::peer_left || error.code() == ErrorCode::aborted);
  }

  void recover() {
    group_ = group_.shrink();
    subgroups_.clear();
    const std::vector<int>& members = group_.world_ranks();
    for (int rank = 0; rank < scenario_.ranks(); ++rank) {
      if (!was_killed(rank) && !std::binary_search(members.begin(), members.end(), rank)) {
        throw std::runtime_error("shrink left out " + rank_name(rank) + ", which was not killed");
      }
    }
    std::array next{episode_ + 1};
    group_.all_reduce(next, next, Reduce::max);
    episode_ = next[0];
  }

  Communicator group_;
  std::vector<Communicator> subgroups_;  // Of an episode that failed.
  Round& round_;
  const Scenario& scenario_;
  int episode_ = 0;
};

void set_variables(const Scenario& scenario, int process) {
  const char* interface = scenario.hosts.empty() ? "lo" : "eth0";
  setenv("SHOAL_TRANSPORT", scenario.transport.c_str(), 1);
  setenv("SHOAL_SOCKET_IFNAME", scenario.networks > 1 ? "eth0,eth1" : interface, 1);
  setenv("UCX_NET_DEVICES", interface, 1);
  setenv("UCX_TLS", "tcp", 1);
  if (!scenario.algorithm.empty()) setenv("SHOAL_ALGORITHM", scenario.algorithm.c_str(), 1);
  if (scenario.reproducible) set_variable("SHOAL_REPRODUCIBLE", 1);
  set_variable("SHOAL_THREADS", 1 + Random(mix(scenario.seed, process)).below(scenario.threads));
}

void run_process(const Job::Self& self, Round& round) {
  const Scenario& scenario = *round.scenario;
  set_variables(scenario, self.rank);
  handle_signals();
  const auto live = [&](Communicator world) {
    Life life(std::move(world), round);
    try {
      scenario.long_lived() ? life.run_laps() : life.run_through_kills();
    } catch (...) {
      round.failed = true;
      throw;
    }
  };
  if (scenario.processes == 1) return on_threads(scenario.ranks(), live);
  const RootInfo root = self.root_info();
  in_parallel(scenario.ranks_per_process, [&](int thread) {
    live(init(root, self.rank * scenario.ranks_per_process + thread, scenario.ranks()));
  });
}

bool has_ended(pid_t pid) {
  siginfo_t info{};
  return waitid(P_PID, pid, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid != 0;
}

void supervise(Job job, Round& round) {
  const std::vector<pid_t> pids = job.pids();
  // Or until all have ended. False if they hang.
  const auto reaches = [&](int episode) {
    std::uint64_t seen = round.calls_checked;
    for (Clock::time_point moved = Clock::now(); Clock::now() - moved < hang_limit;) {
      if (round.furthest_episode >= episode || std::all_of(pids.begin(), pids.end(), has_ended)) {
        return true;
      }
      sleep_for(1ms);
      for (const pid_t pid : pids) {
        if (round.scenario->signals && !has_ended(pid)) kill(pid, harmless_signal);
      }
      if (std::exchange(seen, round.calls_checked) != seen) moved = Clock::now();
    }
    return false;
  };
  for (const InjectedFault& fault : round.scenario->faults) {
    ASSERT_TRUE(reaches(fault.episode)) << "The job hangs.";
    sleep_for(fault.delay);
    if (fault.kills()) {
      round.killed.at(fault.process) = true;
      job.kill(fault.process);
    } else {
      job.stop(fault.process);
      const pid_t next = pids[(fault.process + 1) % pids.size()];
      if (fault.interrupts && !has_ended(next)) {
        round.interrupted = true;
        kill(next, interrupt_signal);
      }
      sleep_for(fault.stop);
      job.resume(fault.process);
    }
  }
  ASSERT_TRUE(reaches(INT_MAX)) << "The job hangs.";
  job.finish();
  for (int process = 0; process < std::ssize(pids); ++process) {
    EXPECT_EQ(job.log(process), "") << "Process " << process << " gave a warning.";
  }
}

}  // namespace

Capabilities find_capabilities() {
  const auto capabilities = make_shared_across_fork<Capabilities>();
  // What goes wrong here only tells what the machine lacks.
  testing::TestPartResultArray ignored;
  const testing::ScopedFakeTestPartResultReporter reporter(
      testing::ScopedFakeTestPartResultReporter::INTERCEPT_ALL_THREADS, &ignored);
  isolated([&] {
    Scenario over_ucx{};
    over_ucx.transport = "ucx";
    over_ucx.threads = 1;
    set_variables(over_ucx, 0);
    init_all(2);
    capabilities->ucx = true;
  });
  Cluster::with({.hosts = 1}, [&](const Cluster& /*cluster*/) {
    capabilities->namespaces = true;
    configure("tc", text("qdisc add dev ", Cluster::port(0), " root netem delay 1ms"));
    capabilities->netem = true;
  });
  return *capabilities;
}

std::uint64_t run_round(const Scenario& scenario, Clock::time_point deadline) {
  const auto round = make_shared_across_fork<Round>();
  round->scenario = &scenario;
  round->deadline = deadline;
  const auto process = [&](const Job::Self& self) { run_process(self, *round); };
  if (scenario.hosts.empty()) {
    supervise(Job(scenario.processes, process), *round);
    return round->calls_checked;
  }
  const int hosts = 1 + *std::max_element(scenario.hosts.begin(), scenario.hosts.end());
  Cluster::with({.hosts = hosts, .networks = scenario.networks}, [&](const Cluster& cluster) {
    if (!scenario.impairment.empty()) {
      configure("tc", text("qdisc add dev ", Cluster::port(0), " root ", scenario.impairment));
    }
    // `launch` prepares a host for UCX only if this is set.
    setenv("SHOAL_TRANSPORT", scenario.transport.c_str(), 1);
    supervise(cluster.launch(scenario.hosts, process), *round);
  });
  return round->calls_checked;
}

}  // namespace shoal::test
