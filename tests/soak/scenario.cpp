#include "soak/scenario.hpp"

#include <algorithm>

#include "hosts/cluster.hpp"

namespace shoal::test {
namespace {

void draw_links(Scenario& scenario, Dice dice, Means means) {
  const bool namespaces = scenario.processes > 1 && dice.one_in(3);
  scenario.transport = dice.pick({"auto", "auto", "auto", "auto", "tcp", "ucx"});
  if ((scenario.transport == "ucx" && !means.ucx) || (namespaces && !means.namespaces)) {
    scenario.transport = "tcp";
  }
  if (!namespaces || !means.namespaces) return;

  const int hosts = std::min(scenario.processes, 2 + dice.below(3));
  for (int process = 0; process < scenario.processes; ++process) {
    scenario.hosts.push_back(process < hosts ? process : dice.below(hosts));
  }
  scenario.networks = 1 + dice.below(2);
  if (scenario.long_lived() || !dice.one_in(3)) return;
  // Without netem, a slow link's queue delays packets, and loses those that do not fit.
  scenario.impairment = means.netem
                            ? text("netem delay ", 100 + dice.below(900), "us 100us loss 0.3%")
                            : text("tbf rate 200mbit burst 8k limit ", 16 << dice.below(4), "k");
}

void draw_mishaps(Scenario& scenario, Dice dice) {
  const int kills =
      scenario.long_lived() ? 0 : std::min(dice.pick({0, 0, 1, 1, 2, 3}), scenario.processes - 1);
  const int first_victim = dice.below(scenario.processes);
  const auto any_episode = [&] { return 1 + dice.below(scenario.episodes - 1); };
  const auto any_delay = [&] { return 1us * dice.below(100 << dice.below(8)); };
  int episode = any_episode();
  for (int kill = 0; kill < kills; ++kill) {
    // Otherwise it strikes while the ranks recover from the one before.
    if (dice.one_in(2)) episode = any_episode();
    const auto delay = any_delay() + (dice.one_in(3) ? 1ms * dice.below(80) : 0ms);
    scenario.mishaps.push_back({episode, delay, (first_victim + kill) % scenario.processes, 0ms});
  }
  for (int stops = dice.pick({0, 0, 1, 2}); stops > 0; --stops) {
    scenario.mishaps.push_back(
        {any_episode(), any_delay(), dice.below(scenario.processes), 1ms * (1 + dice.below(150))});
  }
  if (!scenario.long_lived() && scenario.processes > 1 && dice.one_in(3)) {
    scenario.mishaps.push_back(
        {any_episode(), any_delay(), dice.below(scenario.processes), 100ms, true});
  }
  scenario.signals = dice.one_in(4);
  std::stable_sort(scenario.mishaps.begin(), scenario.mishaps.end(),
                   [](const Mishap& a, const Mishap& b) { return a.episode < b.episode; });
}

}  // namespace

std::string draw_algorithm(Dice& dice) {
  if (dice.one_in(2)) return "";
  return dice.pick(
      {"mesh", "mesh star", "ring", "rhd", "nhr", "hierarchical", "concurrent_mesh_nhr"});
}

Scenario Scenario::draw(std::uint64_t seed, int round, Means means) {
  Dice dice(mix(seed, round));
  Scenario scenario{};
  scenario.seed = dice.next();
  scenario.processes = dice.pick({1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8});
  scenario.ranks_per_process = scenario.processes == 1                     ? 2 + dice.below(7)
                               : scenario.processes <= 4 && dice.one_in(4) ? 2
                                                                           : 1;
  scenario.algorithm = dice.one_in(2) ? draw_algorithm(dice) : "";
  scenario.reproducible = dice.one_in(4);
  scenario.threads = dice.pick({1, 1, 2, 4});
  scenario.episodes = 4 + dice.below(8);
  if (round % 12 == 3) {
    scenario.laps = round % 240 == 123 ? 360 : 18;
    scenario.episodes = 3;
  }
  draw_links(scenario, Dice(dice.next()), means);
  draw_mishaps(scenario, Dice(dice.next()));
  return scenario;
}

int Scenario::survivors() const {
  int alive = ranks();
  for (const Mishap& mishap : mishaps) alive -= mishap.kills() ? ranks_per_process : 0;
  return alive;
}

bool Scenario::can_fail() const {
  return std::any_of(mishaps.begin(), mishaps.end(),
                     [](const Mishap& mishap) { return mishap.kills() || mishap.interrupts; });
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
  for (const Mishap& mishap : mishaps) {
    words += text(mishap.kills() ? ", kill " : ", stop ", mishap.process);
    if (mishap.interrupts) words += " and interrupt the next";
  }
  if (signals) words += ", signals";
  return words;
}

}  // namespace shoal::test
