#include "bootstrap/launcher.hpp"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <vector>

#include "base/bounds.hpp"
#include "base/fail.hpp"
#include "base/process.hpp"
#include "bootstrap/ancestors.hpp"

namespace shoal::detail {
namespace {

std::optional<int> number_in(const char* variable, int least, int most) {
  const auto text = variable != nullptr ? environment(variable) : std::nullopt;
  if (!text) return std::nullopt;
  int value = 0;
  const auto [end, error] = std::from_chars(text->data(), text->data() + text->size(), value);
  if (error != std::errc{} || end != text->data() + text->size() || value < least || value > most) {
    fail(ErrorCode::invalid_argument,
         "\"{}\" is not a valid {}. Give a whole number from {} to {}.", *text, variable, least,
         most);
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

// Not TORCHELASTIC_RESTART_COUNT: an agent counts only the restarts that its own ranks cause.
std::string port_identity(Spread /*spread*/) {
  return values_of({"MASTER_PORT", "TORCHELASTIC_RUN_ID"});
}

std::string slurm_identity(Spread /*spread*/) {
  return values_of({"SLURM_JOB_ID", "SLURM_STEP_ID"});
}

// The rest of what tells MPI jobs apart differs from host to host.
std::string open_mpi_identity(Spread spread) {
  if (spread != Spread::one_host) return values_of({"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"});
  return values_of({"PMIX_NAMESPACE", "PMIX_SERVER_TMPDIR", "OMPI_MCA_ess_base_jobid"});
}

// MPICH names no job in the environment, but each has one proxy in a host, at the end of PMI_FD.
std::string mpich_identity(Spread spread) {
  if (spread == Spread::several_hosts) return "MPICH;" + values_of({"PMI_JOBID", "MASTER_PORT"});
  if (environment("PMI_JOBID")) return values_of({"PMI_JOBID"});
  ucred proxy{};
  socklen_t length = sizeof proxy;
  const auto socket = number_in("PMI_FD", 0, INT32_MAX);
  if (socket && getsockopt(*socket, SOL_SOCKET, SO_PEERCRED, &proxy, &length) == 0 &&
      proxy.pid != 0) {
    return fmt::format("proxy={};", proxy.pid);
  }
  const std::string named = values_of({"PMI_PORT"}) + slurm_identity(spread);
  return named.empty() ? fmt::format("proxy={};", getppid()) : named;
}

// A batch script has SLURM_PROCID too, but what it runs without srun is alone.
bool is_slurm_step() { return environment("SLURM_STEP_ID").has_value(); }

// `srun --mpi=pmi2` repeats its own rank in MPICH's variables.
bool is_not_slurms_pmi() {
  const auto size = environment("PMI_SIZE");
  return environment("MPI_LOCALNRANKS") || !is_slurm_step() ||
         environment("PMI_RANK") != environment("SLURM_PROCID") ||
         (size != environment("SLURM_STEP_NUM_TASKS") && size != environment("SLURM_NTASKS"));
}

bool is_pmi_port() { return environment("PMI_PORT") && !environment("PMI_RANK"); }

struct Launcher {
  std::string_view name;
  const char* rank;
  std::array<const char*, 2> size;
  const char* local_size = nullptr;
  const char* hosts = nullptr;
  std::string (*identity)(Spread);
  // Whether the variables are commonly set by hand, by a script or in a container's image.
  bool is_generic = false;
  // Set only by a program that starts processes, if it is one that sets generic variables.
  std::array<const char*, 3> markers{};
  // Any condition besides the rank's variable.
  bool (*applies)() = nullptr;
  std::string_view if_size_is_missing{};
};

// In the order in which they are usually nested, the innermost first.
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

// What one launcher's variables say.
struct Candidate {
  bool is_alone() const { return size == 1; }
  bool is_marked() const {
    return std::any_of(launcher->markers.begin(), launcher->markers.end(),
                       [](const char* name) { return name != nullptr && environment(name); });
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

Candidate read_candidate(const Launcher& launcher) {
  const char* variable = launcher.size[environment(launcher.size[0]) ? 0 : 1];
  const std::optional<int> size = number_in(variable, 1, max_ranks);
  return {&launcher, *number_in(launcher.rank, 0, size.value_or(max_ranks) - 1), size, variable};
}

std::vector<Candidate> find_candidates() {
  std::vector<Candidate> found;
  for (const Launcher& launcher : launchers) {
    if (!environment(launcher.rank) || (launcher.applies != nullptr && !launcher.applies()))
      continue;
    // Beside a job of several ranks, variables that describe no job are somebody else's.
    const bool may_skip = !found.empty() && found.front().size > 1;
    try {
      const Candidate candidate = read_candidate(launcher);
      if (candidate.size || !launcher.is_generic || !may_skip) found.push_back(candidate);
    } catch (const Error&) {
      if (!may_skip) throw;
    }
  }
  return found;
}

[[noreturn]] void refuse_both(const Candidate& a, const Candidate& b) {
  fail(ErrorCode::invalid_argument,
       "init: two launchers give this process different jobs: {}, and {}. Unset {} or {}, "
       "whichever is not meant.",
       a.text(), b.text(), a.launcher->rank, b.launcher->rank);
}

// `a` comes before `b` in the table. A job of one never hides a larger one by accident.
Candidate choose(const Candidate& a, const Candidate& b, const Ancestors& ancestors) {
  const int order = ancestors.sharing(a.variables()) - ancestors.sharing(b.variables());
  const Candidate* inner = order < 0 ? &a : order > 0 ? &b : nullptr;
  if (a.is_alone() != b.is_alone()) {
    const Candidate& alone = a.is_alone() ? a : b;
    const Candidate& larger = a.is_alone() ? b : a;
    if (inner == &larger) return larger;
    if (inner == &alone && alone.is_marked()) return alone;
    // `srun -n1` or `mpirun -n 1` only places one rank of a job that a script has numbered.
    if (larger.launcher->is_generic) return larger;
    if (inner == &alone && !alone.launcher->is_generic) return alone;
    if (&larger == &a) return larger;
    refuse_both(a, b);
  }
  if (inner != nullptr) return *inner;
  if (b.launcher->is_generic && b.size && a.size != b.size) refuse_both(a, b);
  return a;
}

std::optional<Spread> spread_of(const Candidate& candidate) {
  const auto local = number_in(candidate.launcher->local_size, 1, max_ranks);
  const auto hosts = number_in(candidate.launcher->hosts, 1, INT32_MAX);
  if (local && candidate.size)
    return *local < *candidate.size ? Spread::several_hosts : Spread::one_host;
  if (hosts) return *hosts > 1 ? Spread::several_hosts : Spread::one_host;
  return std::nullopt;
}

// A script that exports RANK from MPI's or Slurm's rank describes their job, and they know more
// about it. Only the sizes are compared, so that all ranks come to the same identity.
Launch launch_of(const Candidate& chosen, const std::vector<Candidate>& all) {
  const auto of_kind = [&](bool generic) -> const Candidate* {
    if (chosen.launcher->is_generic == generic) return &chosen;
    const auto found = std::find_if(all.begin(), all.end(), [&](const Candidate& each) {
      return each.launcher->is_generic == generic && each.size && each.size == chosen.size;
    });
    return found != all.end() ? &*found : nullptr;
  };
  const Candidate* manager = of_kind(false);
  const Candidate* generic = of_kind(true);
  std::optional<Spread> spread = spread_of(chosen);
  if (!spread && manager != nullptr) spread = spread_of(*manager);
  // By its spelling: a true name may resolve to loopback in its own host.
  const Spread guess = is_spelt_as_loopback(environment("MASTER_ADDR").value_or(""))
                           ? Spread::one_host
                           : Spread::unknown;
  Launch launch{chosen.launcher->name, chosen.rank, chosen.size, "", spread.value_or(guess), false};
  if (manager != nullptr)
    launch.identity = manager->launcher->identity(spread_of(*manager).value_or(guess));
  if (generic != nullptr) launch.identity += generic->launcher->identity(launch.spread);
  launch.needs_address = generic != nullptr || launch.spread != Spread::one_host;
  return launch;
}

// Of a list like "node[03-05,9],other".
std::string first_node(const std::string& list) {
  const std::size_t end = list.find_first_of("[,");
  if (end == list.npos || list[end] == ',') return list.substr(0, end);
  const std::size_t close = list.find(']', end);
  const std::string number = list.substr(end + 1, list.find_first_of("-,]", end) - end - 1);
  return list.substr(0, end) + number +
         (close == list.npos ? "" : first_node(list.substr(close + 1)));
}

}  // namespace

std::optional<Launch> find_launch() {
  const std::vector<Candidate> candidates = find_candidates();
  if (candidates.empty()) {
    if (number_in("WORLD_SIZE", 1, max_ranks) > 1) {
      fail(ErrorCode::invalid_argument, "init: WORLD_SIZE is set, but RANK is not.");
    }
    return std::nullopt;
  }
  Candidate chosen = candidates.front();
  if (candidates.size() > 1) {
    const Ancestors ancestors;
    for (std::size_t i = 1; i < candidates.size(); ++i)
      chosen = choose(chosen, candidates[i], ancestors);
  }
  if (!chosen.size && !environment("RANK_TABLE_FILE")) {
    std::string others;
    for (const Candidate& each : candidates) {
      if (each.launcher != chosen.launcher) others += fmt::format(" Also set: {}.", each.text());
    }
    fail(ErrorCode::invalid_argument, "init: {} is set, but {} is not.{}{}", chosen.launcher->rank,
         chosen.launcher->size[0], chosen.launcher->if_size_is_missing, others);
  }
  return launch_of(chosen, candidates);
}

std::string meeting_host() {
  if (auto named = environment("MASTER_ADDR")) return *named;
  return first_node(environment("SLURM_STEP_NODELIST").value_or(""));
}

std::optional<std::uint16_t> chosen_port() { return number_in("SHOAL_PORT", 1, 65535); }

std::uint16_t meeting_port(std::optional<std::uint16_t> preferred) {
  if (const auto port = chosen_port() ? chosen_port() : preferred) return *port;
  return number_in("MASTER_PORT", 1, 65535).value_or(29500) % 65535 + 1;
}

bool is_spelt_as_loopback(std::string_view host) {
  return host == "localhost" || host == "::1" || host == "[::1]" || host.starts_with("127.");
}

Credentials credentials_from_environment(const std::string& identity, std::string address) {
  chosen_port();
  return {.token = environment("SHOAL_TOKEN").value_or(""),
          .identity = identity + values_of({"SHOAL_PORT"}),
          .address = std::move(address)};
}

}  // namespace shoal::detail
