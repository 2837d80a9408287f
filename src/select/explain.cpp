#include "shoal/explain.hpp"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/bounds.hpp"
#include "base/fail.hpp"
#include "base/float_mode.hpp"
#include "base/partials.hpp"
#include "select/levels.hpp"
#include "select/picture.hpp"
#include "select/selector.hpp"

namespace shoal {
namespace detail {
namespace {

void check(const ExplainRequest& request) {
  if (is_point_to_point(request.collective)) {
    fail(ErrorCode::invalid_argument,
         "{} is one message between two ranks, so there is no choice of algorithm to explain.",
         to_string(request.collective));
  }
  if (static_cast<int>(request.collective) >= collective_count ||
      static_cast<int>(request.type) >= data_type_count) {
    fail(ErrorCode::invalid_argument, "the collective or the data type is not a valid value.");
  }
  if (reduces(request.collective) && static_cast<int>(request.op) >= reduce_count) {
    fail(ErrorCode::invalid_argument, "{} is not a valid operator.", static_cast<int>(request.op));
  }
  if (reduces(request.collective) && !can_reduce(request.type, request.op)) {
    fail(ErrorCode::invalid_argument, "{} is not defined for {}.", to_string(request.op),
         to_string(request.type));
  }
  if (request.ranks < 1 || request.ranks > max_ranks) {
    fail(ErrorCode::invalid_argument, "the number of ranks must be from 1 to {}, not {}.",
         max_ranks, request.ranks);
  }
  for (const auto& [what, rank] : {std::pair("root", request.root), {"rank", request.rank}}) {
    if (rank >= 0 && rank < request.ranks) continue;
    fail(ErrorCode::invalid_argument, "{} {} does not exist: the ranks are 0 to {}.", what, rank,
         request.ranks - 1);
  }
  if (!request.hosts.empty() && std::ssize(request.hosts) != request.ranks) {
    fail(ErrorCode::invalid_argument, "there are {} ranks, but hosts are given for {}.",
         request.ranks, request.hosts.size());
  }
  if (request.placement > ExplainRequest::Placement::round_robin) {
    fail(ErrorCode::invalid_argument, "the placement is not a valid value.");
  }
  for (const int host : request.hosts) {
    if (host < 0) fail(ErrorCode::invalid_argument, "{} is not a host: they count from 0.", host);
  }
}

// Also notes the hosts and the networks in the explanation.
Topology lay_out(const ExplainRequest& request, const Settings& settings,
                 const std::optional<Machine>& machine, Explanation& explanation) {
  std::map<int, int> host_sizes;
  int most = request.hosts.empty() ? request.ranks : 0;
  for (const int host : request.hosts) most = std::max(most, ++host_sizes[host]);
  const double sharing = machine ? std::max(1.0, 1.0 * most / machine->cores()) : 1;
  Topology topology = Topology::one_host(request.ranks, sharing, settings.costs);
  std::map<int, int> numbers;
  for (const int host : request.hosts) numbers.emplace(host, static_cast<int>(numbers.size()));
  if (numbers.size() < 2) return topology;

  explanation.hosts = static_cast<int>(numbers.size());
  for (const int host : request.hosts) topology.hosts.push_back(numbers[host]);
  for (const Rate& rate : settings.rates) {
    topology.networks.push_back(Network::tcp(rate.bytes_per_second));
    explanation.networks.push_back({rate.interface, rate.bytes_per_second});
  }
  if (settings.rates.empty()) {
    topology.networks.push_back(Network::tcp());
    explanation.networks.push_back({"", std::round(1 / topology.networks[0].byte)});
  }
  return topology;
}

Explanation::Candidate describe(const Candidate& candidate, std::size_t bytes) {
  const Cost& cost = candidate.cost;
  const double slice = static_cast<double>(bytes) / candidate.slices;
  return {.algorithm = candidate.algorithm->name(),
          .excluded = std::string(candidate.excluded),
          .slices = candidate.slices,
          .rounds = candidate.rounds,
          .passes = cost.passes,
          .waiting = cost.waiting,
          .moving = cost.moving,
          .computing = cost.computing,
          .messages = static_cast<double>(cost.passes) * cost.load.messages,
          .bytes_sent = slice * cost.load.sent,
          .bytes_received = slice * cost.load.received,
          .bytes_reduced = slice * cost.load.reduced,
          .link_bytes = cost.link_bytes};
}

std::vector<Explanation::End> describe(const std::vector<StepOperand>& operands) {
  using Public = Explanation::Place;
  constexpr Public places[] = {Public::input, Public::output, Public::scratch, Public::peer};
  std::vector<Explanation::End> described;
  described.reserve(operands.size());
  for (const StepOperand& operand : operands)
    described.push_back({places[static_cast<int>(operand.buffer)], operand.peer, operand.slice});
  return described;
}

std::vector<Explanation::Step> describe(const Schedule& schedule) {
  std::vector<Explanation::Step> steps;
  steps.reserve(schedule.steps.size());
  for (const Step& step : schedule.steps) {
    steps.push_back({step.round + 1, step.slices.first, step.slices.count, step.slices.stride,
                     step.slices.listed, describe(step.sources), describe(step.destinations),
                     step.completes});
  }
  return steps;
}

void add_lanes(Explanation& explanation, const Algorithm& algorithm, const Topology& topology,
               RankInfo info, std::size_t bytes) {
  const auto add = [&](BuildSchedule build, std::string name, double share) {
    const Schedule schedule = build(info);
    if (explanation.levels_are_counted) {
      const std::size_t chunk = chunk_bytes(algorithm.collective, topology, schedule.slices);
      count_messages(explanation.levels, build, info, share * static_cast<double>(bytes),
                     static_cast<double>(chunk) / std::max(info.partial_width, 1));
    }
    explanation.lanes.push_back(
        {std::move(name), share, schedule.rounds, describe(schedule),
         picture_of(build, info, explanation.pictured_ranks, schedule.rounds), schedule.gathers});
  };
  if (algorithm.build_second == nullptr) return add(algorithm.build, algorithm.name(), 1);
  add(algorithm.build, std::string(to_string(algorithm.lane_families[0])),
      first_lane_share(topology));
  add(algorithm.build_second, std::string(to_string(algorithm.lane_families[1])),
      1 - first_lane_share(topology));
}

std::string why_ignored(Family forced, bool reproducible,
                        const std::vector<Candidate>& candidates) {
  std::string reason;
  for (const Candidate& each : candidates) {
    if (each.algorithm->family != forced) continue;
    if (each.applies && reproducible) {
      return "SHOAL_REPRODUCIBLE=1 needs floats reduced in rank order";
    }
    if (each.applies) return "that variant has no schedule for this call";
    if (reason.empty()) reason = "it " + std::string(each.excluded);
    if (each.algorithm->needs_one_host()) reason = "it needs several hosts, or a host with levels";
  }
  return reason.empty() ? "it has no schedule for this call" : reason;
}

}  // namespace
}  // namespace detail

bool has_algorithm(Collective collective, std::string_view family) {
  return std::ranges::any_of(detail::algorithms_for(collective),
                             [&](const auto& each) { return to_string(each.family) == family; });
}

Explanation explain(const ExplainRequest& given) {
  using namespace detail;
  ExplainRequest request = given;
  std::optional<Machine> machine;
  if (!request.machine.empty()) machine = machine_named(request.machine);
  if (machine && request.ranks == 0) request.ranks = machine->cores();
  check(request);
  const DefaultFloatMode mode;
  const Settings settings = Settings::from_environment().with({.algorithm = request.algorithm});
  const std::size_t bytes = request.collective == Collective::barrier ? 0 : request.bytes;
  const int width = reduces(request.collective) ? partial_width(request.type, request.op) : 0;
  Explanation explanation;
  Topology topology = lay_out(request, settings, machine, explanation);
  if (machine) place_ranks(topology, *machine, request.placement);
  const std::vector<Candidate> candidates =
      candidates_for(request.collective, topology, size_class(bytes),
                     needs_order(request.type, request.op), settings.preference, width);

  explanation.priced_bytes = class_bytes(size_class(bytes));
  const Algorithm& algorithm = *candidates[best_of(candidates)].algorithm;
  for (const Candidate& each : candidates) {
    if (each.algorithm == &algorithm) explanation.choice = explanation.candidates.size();
    if (each.applies) explanation.candidates.push_back(describe(each, explanation.priced_bytes));
  }
  explanation.reproducible = settings.preference.reproducible;
  if (const auto forced = settings.preference.forced) {
    explanation.forced = settings.preference.forced_name();
    if (algorithm.family != *forced)
      explanation.forcing_ignored = why_ignored(*forced, explanation.reproducible, candidates);
  }

  const Domains domains = topology.domains();
  const RankInfo info{request.rank,   request.ranks, request.root,
                      topology.hosts, &domains,      algorithm.has_partials() ? width : 0};
  explanation.ranks = request.ranks;
  explanation.levels = levels_of(domains);
  explanation.levels_are_counted = machine && request.ranks <= Explanation::max_counted_ranks;
  explanation.pictured_ranks = ranks_to_picture(request.collective, info);
  add_lanes(explanation, algorithm, topology, info, bytes);
  return explanation;
}

}  // namespace shoal
