#include "shoal/explain.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "select/picture.hpp"
#include "select/selector.hpp"

namespace shoal {
namespace detail {
namespace {

void check(const ExplainRequest& request) {
  if (is_transfer(request.collective)) {
    fail(ErrorCode::invalid_argument,
         "{} is one message between two ranks, so there is no choice of algorithm to explain.",
         to_string(request.collective));
  }
  if (static_cast<int>(request.collective) >= collective_count ||
      static_cast<int>(request.type) >= data_type_count) {
    fail(ErrorCode::invalid_argument, "the collective or the data type is not a valid value.");
  }
  if (request.ranks < 1 || request.ranks > most_ranks) {
    fail(ErrorCode::invalid_argument, "the number of ranks must be from 1 to {}, not {}.",
         most_ranks, request.ranks);
  }
  for (const auto& [what, rank] : {std::pair("root", request.root), {"rank", request.rank}}) {
    if (rank >= 0 && rank < request.ranks) continue;
    fail(ErrorCode::invalid_argument, "{} {} does not exist: the ranks are 0 to {}.", what, rank,
         request.ranks - 1);
  }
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
          .bytes_reduced = slice * cost.load.reduced};
}

std::vector<Explanation::End> describe(const std::vector<End>& ends) {
  using Public = Explanation::Place;
  constexpr Public places[] = {Public::input, Public::output, Public::scratch, Public::peer};
  std::vector<Explanation::End> described;
  described.reserve(ends.size());
  for (const End& end : ends) described.push_back({places[static_cast<int>(end.place)], end.peer});
  return described;
}

std::vector<Explanation::Step> describe(const Schedule& schedule) {
  std::vector<Explanation::Step> steps;
  steps.reserve(schedule.steps.size());
  for (const Step& step : schedule.steps) {
    steps.push_back({step.round + 1, step.slices.first, step.slices.count, step.slices.stride,
                     describe(step.sources), describe(step.destinations), step.completes});
  }
  return steps;
}

const char* why_ignored(Family forced, const std::vector<Candidate>& candidates) {
  const bool exists = std::any_of(candidates.begin(), candidates.end(), [&](const auto& each) {
    return each.algorithm->family == forced;
  });
  return exists ? "SHOAL_REPRODUCIBLE=1 needs floats reduced in rank order"
                : "it has no schedule for this call";
}

}  // namespace
}  // namespace detail

Explanation explain(const ExplainRequest& request) {
  using namespace detail;
  check(request);
  const Settings settings = Settings::from_environment().with({.algorithm = request.algorithm});
  const int size = size_class(request.collective == Collective::barrier ? 0 : request.bytes);
  const std::vector<Candidate> candidates =
      Selector(request.collective, Topology::one_host(request.ranks))
          .candidates(size, is_float(request.type), {settings.algorithm, settings.reproducible});

  Explanation explanation;
  explanation.priced_bytes = class_bytes(size);
  for (const Candidate& each : candidates) {
    explanation.candidates.push_back(describe(each, explanation.priced_bytes));
  }
  explanation.choice = best_of(candidates);
  explanation.reproducible = settings.reproducible;
  const Algorithm& algorithm = *candidates[explanation.choice].algorithm;
  if (const auto forced = settings.algorithm) {
    explanation.forced = to_string(*forced);
    if (algorithm.family != *forced) explanation.forcing_ignored = why_ignored(*forced, candidates);
  }

  const Seat seat{request.rank, request.ranks, request.root};
  add_picture(explanation, algorithm, seat);
  explanation.steps = describe(algorithm.build(seat));
  return explanation;
}

}  // namespace shoal
