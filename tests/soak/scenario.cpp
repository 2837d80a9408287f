#include "soak/scenario.hpp"

#include <algorithm>

#include "hosts/cluster.hpp"

namespace shoal::test {
namespace {

void draw_links(Scenario& scenario, Random rng, Capabilities capabilities) {
  const bool namespaces = scenario.processes > 1 && rng.one_in(3);
  scenario.transport = rng.pick({"auto", "auto", "auto", "auto", "tcp", "ucx"});
  if ((scenario.transport == "ucx" && !capabilities.ucx) ||
      (namespaces && !capabilities.namespaces)) {
    scenario.transport = "tcp";
  }
  if (!namespaces || !capabilities.namespaces) return;

  const int hosts = std::min(scenario.processes, 2 + rng.below(3));
  for (int process = 0; process < scenario.processes; ++process) {
    scenario.hosts.push_back(process < hosts ? process : rng.below(hosts));
  }
  scenario.networks = 1 + rng.below(2);
  if (scenario.long_lived() || !rng.one_in(3)) return;
  // Without netem, a slow link's queue delays packets, and loses those that do not fit.
  scenario.impairment = capabilities.netem
                            ? text("netem delay ", 100 + rng.below(900), "us 100us loss 0.3%")
                            : text("tbf rate 200mbit burst 8k limit ", 16 << rng.below(4), "k");
}

void draw_mishaps(Scenario& scenario, Random rng) {
  const int kills =
      scenario.long_lived() ? 0 : std::min(rng.pick({0, 0, 1, 1, 2, 3}), scenario.processes - 1);
  const int first_victim = rng.below(scenario.processes);
  const auto any_episode = [&] { return 1 + rng.below(scenario.episodes - 1); };
  const auto any_delay = [&] { return 1us * rng.below(100 << rng.below(8)); };
  int episode = any_episode();
  for (int kill = 0; kill < kills; ++kill) {
    // Otherwise the fault comes while the ranks recover from the one before.
    if (rng.one_in(2)) episode = any_episode();
    const auto delay = any_delay() + (rng.one_in(3) ? 1ms * rng.below(80) : 0ms);
    scenario.faults.push_back({episode, delay, (first_victim + kill) % scenario.processes, 0ms});
  }
  for (int stops = rng.pick({0, 0, 1, 2}); stops > 0; --stops) {
    scenario.faults.push_back(
        {any_episode(), any_delay(), rng.below(scenario.processes), 1ms * (1 + rng.below(150))});
  }
  if (!scenario.long_lived() && scenario.processes > 1 && rng.one_in(3)) {
    scenario.faults.push_back(
        {any_episode(), any_delay(), rng.below(scenario.processes), 100ms, true});
  }
  scenario.signals = rng.one_in(4);
  std::stable_sort(
      scenario.faults.begin(), scenario.faults.end(),
      [](const InjectedFault& a, const InjectedFault& b) { return a.episode < b.episode; });
}

}  // namespace

std::string draw_algorithm(Random& rng) {
  if (rng.one_in(2)) return "";
  return rng.pick(
      {"mesh", "mesh star", "ring", "rhd", "nhr", "hierarchical", "concurrent_mesh_nhr"});
}

Scenario Scenario::draw(std::uint64_t seed, int round, Capabilities capabilities) {
  Random rng(mix(seed, round));
  Scenario scenario{};
  scenario.seed = rng.next();
  scenario.processes = rng.pick({1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8});
  scenario.ranks_per_process = scenario.processes == 1                    ? 2 + rng.below(7)
                               : scenario.processes <= 4 && rng.one_in(4) ? 2
                                                                          : 1;
  scenario.algorithm = rng.one_in(2) ? draw_algorithm(rng) : "";
  scenario.reproducible = rng.one_in(4);
  scenario.threads = rng.pick({1, 1, 2, 4});
  scenario.episodes = 4 + rng.below(8);
  if (round % 12 == 3) {
    scenario.laps = round % 240 == 123 ? 360 : 18;
    scenario.episodes = 3;
  }
  draw_links(scenario, Random(rng.next()), capabilities);
  draw_mishaps(scenario, Random(rng.next()));
  return scenario;
}

int Scenario::survivors() const {
  int alive = ranks();
  for (const InjectedFault& fault : faults) alive -= fault.kills() ? ranks_per_process : 0;
  return alive;
}

bool Scenario::can_fail() const {
  return std::any_of(faults.begin(), faults.end(),
                     [](const InjectedFault& fault) { return fault.kills() || fault.interrupts; });
}

std::string Scenario::description() const {
  std::string words = text(processes, " x ", ranks_per_process, " ranks, ", transport);
  if (!hosts.empty()) words += ", hosts ";
  for (const int host : hosts) words += text(host);
  if (networks > 1) words += text(" on ", networks, " networks");
  if (!impairment.empty()) words += ", " + impairment;
  if (!algorithm.empty()) words += ", " + algorithm;
  if (reproducible) words += ", reproducible";
  if (threads > 1) words += text(", up to ", threads, " threads");
  if (long_lived()) words += text(", ", laps, " laps");
  for (const InjectedFault& fault : faults) {
    words += text(fault.kills() ? ", kill " : ", stop ", fault.process);
    if (fault.interrupts) words += " and interrupt the next";
  }
  if (signals) words += ", signals";
  return words;
}

}  // namespace shoal::test
