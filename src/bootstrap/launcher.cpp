#include "bootstrap/launcher.hpp"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <fstream>
#include <sstream>
#include <vector>

#include "base/bounds.hpp"
#include "base/fail.hpp"
#include "base/process.hpp"

namespace shoal::detail {
namespace {

std::optional<int> number_in(const char* variable, int min, int max) {
  const auto text = variable != nullptr ? environment(variable) : std::nullopt;
  if (!text) return std::nullopt;
  int value = 0;
  const auto [end, error] = std::from_chars(text->data(), text->data() + text->size(), value);
  if (error != std::errc{} || end != text->data() + text->size() || value < min || value > max) {
    fail(ErrorCode::invalid_argument,
         "\"{}\" is not a valid {}. Give a whole number from {} to {}.", *text, variable, min, max);
  }
  return value;
}

std::string values_of(std::initializer_list<const char*> variables) {
  std::string text;
  for (const char* variable : variables) {
    if (const auto value = environment(variable)) text += fmt::format("{}={};", variable, *value);
  }
  return text;
}

// TORCHELASTIC_RESTART_COUNT is left out. It differs between hosts, since each agent counts only
// the restarts that its own ranks cause.
std::string port_identity(HostCount /*host_count*/) {
  return values_of({"MASTER_PORT", "TORCHELASTIC_RUN_ID"});
}

std::string slurm_identity(HostCount /*host_count*/) {
  return values_of({"SLURM_JOB_ID", "SLURM_STEP_ID"});
}

// PMIX_SERVER_TMPDIR also distinguishes jobs, but differs from host to host.
std::string open_mpi_identity(HostCount host_count) {
  if (host_count != HostCount::one) return values_of({"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"});
  return values_of({"PMIX_NAMESPACE", "PMIX_SERVER_TMPDIR", "OMPI_MCA_ess_base_jobid"});
}

// MPICH puts no job id in the environment, but each job has one proxy process per host, which is at
// the other end of the socket PMI_FD.
std::string mpich_identity(HostCount host_count) {
  if (host_count == HostCount::several) return "MPICH;" + values_of({"PMI_JOBID", "MASTER_PORT"});
  if (environment("PMI_JOBID")) return values_of({"PMI_JOBID"});
  ucred proxy{};
  socklen_t length = sizeof proxy;
  const auto socket = number_in("PMI_FD", 0, INT32_MAX);
  if (socket && getsockopt(*socket, SOL_SOCKET, SO_PEERCRED, &proxy, &length) == 0 &&
      proxy.pid != 0) {
    return fmt::format("proxy={};", proxy.pid);
  }
  const std::string named = values_of({"PMI_PORT"}) + slurm_identity(host_count);
  return named.empty() ? fmt::format("proxy={};", getppid()) : named;
}

// A batch script also has SLURM_PROCID, but a program that it runs without srun is a job of one.
bool is_slurm_step() { return environment("SLURM_STEP_ID").has_value(); }

// `srun --mpi=pmi2` repeats its own rank in MPICH's variables.
bool is_not_slurms_pmi() {
  const auto size = environment("PMI_SIZE");
  return environment("MPI_LOCALNRANKS") || !is_slurm_step() ||
         environment("PMI_RANK") != environment("SLURM_PROCID") ||
         (size != environment("SLURM_STEP_NUM_TASKS") && size != environment("SLURM_NTASKS"));
}

bool is_pmi_port() { return environment("PMI_PORT") && !environment("PMI_RANK"); }

// The names of one launcher's environment variables, and how to interpret them.
struct Launcher {
  std::string_view name;
  const char* rank;
  std::array<const char*, 2> size;
  const char* local_size = nullptr;
  const char* hosts = nullptr;
  std::string (*identity)(HostCount);
  // Whether the variables are commonly set by hand, by a script or in a container's image.
  bool is_generic = false;
  // For generic variables: others whose presence shows that a real launcher set them.
  std::array<const char*, 3> markers{};
  // A further condition, besides the rank's variable being set.
  bool (*applies)() = nullptr;
  std::string_view if_size_is_missing{};
};

// In their usual order of nesting, innermost first.
constexpr Launcher launchers[] = {
    {.name = "RANK and WORLD_SIZE",
     .rank = "RANK",
     .size = {"WORLD_SIZE"},
     .local_size = "LOCAL_WORLD_SIZE",
     .identity = port_identity,
     .is_generic = true,
     .markers = {"SHOAL_RUN_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"}},
    {.name = "Open MPI",
     .rank = "OMPI_COMM_WORLD_RANK",
     .size = {"OMPI_COMM_WORLD_SIZE"},
     .local_size = "OMPI_COMM_WORLD_LOCAL_SIZE",
     .identity = open_mpi_identity},
    {.name = "MPICH",
     .rank = "PMI_RANK",
     .size = {"PMI_SIZE"},
     .local_size = "MPI_LOCALNRANKS",
     .identity = mpich_identity,
     .applies = is_not_slurms_pmi},
    {.name = "MPICH with -pmi-port",
     .rank = "PMI_ID",
     .size = {"PMI_SIZE"},
     .local_size = "MPI_LOCALNRANKS",
     .identity = mpich_identity,
     .applies = is_pmi_port,
     .if_size_is_missing = " MPICH's mpiexec gives no size with -pmi-port (PMI_PORT): leave that "
                           "option out, or add `-genv PMI_SIZE N`."},
    {.name = "Slurm",
     .rank = "SLURM_PROCID",
     .size = {"SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"},
     .hosts = "SLURM_STEP_NUM_NODES",
     .identity = slurm_identity,
     .applies = is_slurm_step},
    {.name = "Ascend's RANK_ID",
     .rank = "RANK_ID",
     .size = {"RANK_SIZE"},
     .identity = port_identity,
     .is_generic = true},
};

// The values of one launcher's variables.
struct LauncherValues {
  bool is_alone() const { return size == 1; }
  bool is_marked() const {
    return std::ranges::any_of(
        launcher->markers, [](const char* name) { return name != nullptr && environment(name); });
  }
  std::vector<const char*> variables() const {
    std::vector<const char*> names{launcher->rank, launcher->size[0], launcher->size[1]};
    names.insert(names.end(), launcher->markers.begin(), launcher->markers.end());
    return names;
  }
  std::string text() const {
    return fmt::format("{} ({}={}, {})", launcher->name, launcher->rank, rank,
                       size ? fmt::format("{}={}", size_variable, *size) : "no size");
  }

  const Launcher* launcher;
  int rank;
  std::optional<int> size;
  const char* size_variable;
};

LauncherValues read_candidate(const Launcher& launcher) {
  const char* variable = launcher.size[environment(launcher.size[0]) ? 0 : 1];
  const std::optional<int> size = number_in(variable, 1, max_ranks);
  return {&launcher, *number_in(launcher.rank, 0, size.value_or(max_ranks) - 1), size, variable};
}

std::vector<LauncherValues> find_candidates() {
  std::vector<LauncherValues> found;
  for (const Launcher& launcher : launchers) {
    if (!environment(launcher.rank) || (launcher.applies != nullptr && !launcher.applies()))
      continue;
    // Once a job of several ranks is found, ignore other variables that describe no valid job.
    const bool may_skip = !found.empty() && found.front().size > 1;
    try {
      const LauncherValues candidate = read_candidate(launcher);
      if (candidate.size || !launcher.is_generic || !may_skip) found.push_back(candidate);
    } catch (const Error&) {
      if (!may_skip) throw;
    }
  }
  return found;
}

// Empty if it cannot be read.
std::string read_proc_file(const std::string& process, const char* name) {
  std::ostringstream text;
  text << std::ifstream("/proc/" + process + "/" + name).rdbuf();
  return text.str();
}

std::string parent_of(const std::string& process) {
  const std::string stat = read_proc_file(process, "stat");
  // The command name, in parentheses, may hold any character.
  std::istringstream rest(stat.substr(stat.rfind(')') + 1));
  std::string state;
  std::string parent = "0";
  rest >> state >> parent;
  return parent;
}

// The initial environments of this process, its parent and so on, as far as /proc shows them.
std::vector<std::string> read_ancestors() {
  constexpr std::size_t max_ancestors = 64;
  std::vector<std::string> environments;
  for (std::string process = "self"; process != "0" && environments.size() < max_ancestors;
       process = parent_of(process)) {
    environments.push_back('\0' + read_proc_file(process, "environ"));
  }
  return environments;
}

// How many consecutive processes, from this one up, started with these variables at their current
// values. Of two nested launchers, the inner has the lower depth. Equal depths prove nothing.
std::ptrdiff_t inheritance_depth(const std::vector<const char*>& variables,
                                 const std::vector<std::string>& ancestors) {
  const auto differs = [&](const std::string& entries) {
    return std::ranges::any_of(variables, [&](const char* name) {
      const auto value = name != nullptr ? environment(name) : std::nullopt;
      return value && entries.find('\0' + std::string(name) + '=' + *value + '\0') == entries.npos;
    });
  };
  return std::ranges::find_if(ancestors, differs) - ancestors.begin();
}

[[noreturn]] void fail_ambiguous(const LauncherValues& a, const LauncherValues& b) {
  fail(ErrorCode::invalid_argument,
       "init: two launchers give this process different jobs: {}, and {}. Unset {} or {}, "
       "whichever is not meant.",
       a.text(), b.text(), a.launcher->rank, b.launcher->rank);
}

// Picks the launcher that is meant, usually the inner one. `a` comes before `b` in `launchers`. A
// job of one rank wins over a larger one only if it is clearly intended.
LauncherValues choose(const LauncherValues& a, const LauncherValues& b,
                      const std::vector<std::string>& ancestors) {
  const auto order =
      inheritance_depth(a.variables(), ancestors) - inheritance_depth(b.variables(), ancestors);
  const LauncherValues* inner = order < 0 ? &a : order > 0 ? &b : nullptr;
  if (a.is_alone() != b.is_alone()) {
    const LauncherValues& alone = a.is_alone() ? a : b;
    const LauncherValues& larger = a.is_alone() ? b : a;
    if (inner == &larger) return larger;
    if (inner == &alone && alone.is_marked()) return alone;
    // `srun -n1` or `mpirun -n 1` only places one rank of a job that a script has numbered.
    if (larger.launcher->is_generic) return larger;
    if (inner == &alone && !alone.launcher->is_generic) return alone;
    if (&larger == &a) return larger;
    fail_ambiguous(a, b);
  }
  if (inner != nullptr) return *inner;
  if (b.launcher->is_generic && b.size && a.size != b.size) fail_ambiguous(a, b);
  return a;
}

std::optional<HostCount> host_count_of(const LauncherValues& candidate) {
  const auto local = number_in(candidate.launcher->local_size, 1, max_ranks);
  const auto hosts = number_in(candidate.launcher->hosts, 1, INT32_MAX);
  if (local && candidate.size)
    return *local < *candidate.size ? HostCount::several : HostCount::one;
  if (hosts) return *hosts > 1 ? HostCount::several : HostCount::one;
  return std::nullopt;
}

// A script that exports RANK from MPI's or Slurm's rank describes the same job, about which that
// manager knows more. They are matched by size alone, so that all ranks compute the same identity.
LaunchInfo launch_of(const LauncherValues& chosen, const std::vector<LauncherValues>& all) {
  const auto of_kind = [&](bool generic) -> const LauncherValues* {
    if (chosen.launcher->is_generic == generic) return &chosen;
    const auto found = std::ranges::find_if(all, [&](const LauncherValues& each) {
      return each.launcher->is_generic == generic && each.size && each.size == chosen.size;
    });
    return found != all.end() ? &*found : nullptr;
  };
  const LauncherValues* manager = of_kind(false);
  const LauncherValues* generic = of_kind(true);
  std::optional<HostCount> host_count = host_count_of(chosen);
  if (!host_count && manager != nullptr) host_count = host_count_of(*manager);
  // Judge by the spelling, since a real host name may resolve to loopback on that host itself.
  const HostCount guess = is_spelt_as_loopback(environment("MASTER_ADDR").value_or(""))
                              ? HostCount::one
                              : HostCount::unknown;
  const HostCount hosts = host_count.value_or(guess);
  std::string identity;
  if (manager != nullptr)
    identity = manager->launcher->identity(host_count_of(*manager).value_or(guess));
  if (generic != nullptr) identity += generic->launcher->identity(hosts);
  const bool needs_address = generic != nullptr || hosts != HostCount::one;
  return {chosen.launcher->name, chosen.rank, chosen.size, identity, hosts, needs_address};
}

// The first host of a Slurm node list such as "node[03-05,9],other".
std::string first_node(const std::string& list) {
  const std::size_t end = list.find_first_of("[,");
  if (end == list.npos || list[end] == ',') return list.substr(0, end);
  const std::size_t close = list.find(']', end);
  const std::string number = list.substr(end + 1, list.find_first_of("-,]", end) - end - 1);
  return list.substr(0, end) + number +
         (close == list.npos ? "" : first_node(list.substr(close + 1)));
}

}  // namespace

std::optional<LaunchInfo> find_launch() {
  const std::vector<LauncherValues> candidates = find_candidates();
  if (candidates.empty()) {
    if (number_in("WORLD_SIZE", 1, max_ranks) > 1) {
      fail(ErrorCode::invalid_argument, "init: WORLD_SIZE is set, but RANK is not.");
    }
    return std::nullopt;
  }
  LauncherValues chosen = candidates.front();
  if (candidates.size() > 1) {
    const std::vector<std::string> ancestors = read_ancestors();
    for (std::size_t i = 1; i < candidates.size(); ++i)
      chosen = choose(chosen, candidates[i], ancestors);
  }
  if (!chosen.size && !environment("RANK_TABLE_FILE")) {
    std::string others;
    for (const LauncherValues& each : candidates) {
      if (each.launcher != chosen.launcher) others += fmt::format(" Also set: {}.", each.text());
    }
    fail(ErrorCode::invalid_argument, "init: {} is set, but {} is not.{}{}", chosen.launcher->rank,
         chosen.launcher->size[0], chosen.launcher->if_size_is_missing, others);
  }
  return launch_of(chosen, candidates);
}

std::string master_host() {
  if (auto named = environment("MASTER_ADDR")) return *named;
  return first_node(environment("SLURM_STEP_NODELIST").value_or(""));
}

std::optional<std::uint16_t> configured_port() { return number_in("SHOAL_PORT", 1, 65535); }

std::uint16_t master_port(std::optional<std::uint16_t> preferred) {
  if (const auto port = configured_port() ? configured_port() : preferred) return *port;
  return number_in("MASTER_PORT", 1, 65535).value_or(29500) % 65535 + 1;
}

bool is_spelt_as_loopback(std::string_view host) {
  return host == "localhost" || host == "::1" || host == "[::1]" || host.starts_with("127.");
}

Credentials credentials_from_environment(const std::string& identity, std::string address) {
  configured_port();  // Throws if SHOAL_PORT is invalid.
  return {.token = environment("SHOAL_TOKEN").value_or(""),
          .identity = identity + values_of({"SHOAL_PORT"}),
          .address = std::move(address)};
}

}  // namespace shoal::detail
