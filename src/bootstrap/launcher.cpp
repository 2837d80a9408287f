#include "bootstrap/launcher.hpp"

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <charconv>

#include "base/collective.hpp"
#include "base/fail.hpp"
#include "base/settings.hpp"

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

std::string torchrun_identity() {
  return values_of({"MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"});
}

std::string open_mpi_identity() {
  return values_of({"PMIX_NAMESPACE", "PMIX_SERVER_TMPDIR", "OMPI_MCA_ess_base_jobid"});
}

std::string slurm_identity() { return values_of({"SLURM_JOB_ID", "SLURM_STEP_ID"}); }

// MPICH names no job in the environment, but each has one proxy in a host, at the end of PMI_FD.
std::string mpich_identity() {
  ucred proxy{};
  socklen_t length = sizeof proxy;
  const auto socket = number_in("PMI_FD", 0, INT32_MAX);
  if (socket && getsockopt(*socket, SOL_SOCKET, SO_PEERCRED, &proxy, &length) == 0 &&
      proxy.pid != 0) {
    return fmt::format("proxy={};", proxy.pid);
  }
  const std::string named = values_of({"PMI_PORT", "PMI_JOBID"}) + slurm_identity();
  return named.empty() ? fmt::format("proxy={};", getppid()) : named;
}

struct Launcher {
  std::string_view name;
  const char* rank;
  std::array<const char*, 2> size;
  const char* local_size;
  const char* hosts;
  std::string (*identity)();
};

// The innermost first: torchrun and mpirun are often started inside a Slurm job.
constexpr Launcher launchers[] = {
    {"RANK and WORLD_SIZE", "RANK", {"WORLD_SIZE"}, "LOCAL_WORLD_SIZE", nullptr, torchrun_identity},
    {"Open MPI",
     "OMPI_COMM_WORLD_RANK",
     {"OMPI_COMM_WORLD_SIZE"},
     "OMPI_COMM_WORLD_LOCAL_SIZE",
     nullptr,
     open_mpi_identity},
    {"MPICH", "PMI_RANK", {"PMI_SIZE"}, "MPI_LOCALNRANKS", nullptr, mpich_identity},
    {"Slurm",
     "SLURM_PROCID",
     {"SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"},
     nullptr,
     "SLURM_STEP_NUM_NODES",
     slurm_identity},
    {"RANK_ID", "RANK_ID", {"RANK_SIZE"}, nullptr, nullptr, torchrun_identity},
};

Spread spread_of(const Launcher& launcher, std::optional<int> size) {
  const auto local = number_in(launcher.local_size, 1, most_ranks);
  const auto hosts = number_in(launcher.hosts, 1, INT32_MAX);
  if (local && size) return *local < *size ? Spread::several_hosts : Spread::one_host;
  if (hosts) return *hosts > 1 ? Spread::several_hosts : Spread::one_host;
  // By its spelling: a true name may resolve to loopback in its own host.
  const std::string master = environment("MASTER_ADDR").value_or("");
  const bool loopback = master == "localhost" || master == "::1" || master.starts_with("127.");
  return loopback ? Spread::one_host : Spread::unknown;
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
  for (const Launcher& launcher : launchers) {
    if (!environment(launcher.rank)) continue;
    // A batch script has SLURM_PROCID too, but what it runs without srun is alone.
    if (launcher.identity == slurm_identity && !environment("SLURM_STEP_ID")) continue;
    std::optional<int> size = number_in(launcher.size[0], 1, most_ranks);
    if (!size) size = number_in(launcher.size[1], 1, most_ranks);
    const int rank = *number_in(launcher.rank, 0, size.value_or(most_ranks) - 1);
    if (!size && !environment("RANK_TABLE_FILE")) {
      fail(ErrorCode::invalid_argument, "init: {} is set, but {} is not.", launcher.rank,
           launcher.size[0]);
    }
    const Spread spread = spread_of(launcher, size);
    // What tells MPI jobs apart in one host differs from host to host.
    const bool by_host =
        launcher.identity == open_mpi_identity || launcher.identity == mpich_identity;
    const std::string identity = by_host && spread == Spread::several_hosts
                                     ? values_of({"PMIX_NAMESPACE", "MASTER_PORT", "MASTER_ADDR"})
                                     : launcher.identity();
    return Launch{launcher.name, rank, size, identity, spread};
  }
  if (number_in("WORLD_SIZE", 1, most_ranks) > 1) {
    fail(ErrorCode::invalid_argument, "init: WORLD_SIZE is set, but RANK is not.");
  }
  return std::nullopt;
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

std::string token_from_environment(const std::string& identity) {
  chosen_port();
  return identity + values_of({"SHOAL_TOKEN", "SHOAL_PORT"});
}

}  // namespace shoal::detail
