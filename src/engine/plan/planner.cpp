#include "engine/plan/planner.hpp"

#include <algorithm>
#include <memory>
#include <utility>

#include "algorithms/registry.hpp"
#include "kernels/quantize.hpp"
#include "select/network_chunks.hpp"

namespace shoal::detail {

Planner::Planner(const Topology& topology, int rank, Preference preference, int threads)
    : topology_(topology), rank_(rank), preference_(std::move(preference)), max_threads_(threads) {
  for (int index = 0; index < collective_count; ++index) {
    const auto collective = static_cast<Collective>(index);
    Table& table = tables_.at(index);
    table.roots = has_root(collective) ? topology.ranks : 1;
    const std::size_t rows =
        algorithms_for(collective).size() * (reduces(collective) ? width_count : 1);
    table.plans = decltype(table.plans)(rows * table.roots);
  }
}

const Plan& Planner::make_plan(Signature signature, std::size_t bytes) {
  const Collective collective = signature.collective();
  const bool ordered = needs_order(signature.type(), signature.op());
  const int wanted = partial_width(signature.type(), signature.op());
  Table& table = tables_.at(static_cast<int>(collective));
  auto& choice = table.choices.at(kind_of(signature)).at(size_class(bytes));
  const auto algorithms = algorithms_for(collective);
  // Another root needs another plan, but keeps the choice.
  const std::size_t known = choice;
  const std::size_t best =
      known != 0 ? (known - 1) % algorithms.size()
                 : best_of(candidates_for(collective, topology_, size_class(bytes), ordered,
                                          preference_, wanted, Pricing::allowed));
  const Algorithm& algorithm = algorithms[best];
  const int width = algorithm.has_partials() ? wanted : 0;
  const std::size_t row = std::bit_width(static_cast<unsigned>(width)) * algorithms.size() + best;

  const std::lock_guard lock(mutex_);
  choice = static_cast<std::uint8_t>(row + 1);
  auto& slot = table.plans.at(row * table.roots + signature.root());
  if (slot == nullptr) {
    const Domains domains = topology_.domains();
    const RankInfo info{rank_, topology_.ranks, signature.root(), topology_.hosts, &domains, width};
    const Schedule schedule = algorithm.build(info);
    const std::size_t chunk = chunk_bytes(collective, topology_, schedule.slices);
    Plan& plan = plans_.emplace_back(schedule, info, static_cast<int>(best), chunk, width);
    plan.threads = max_threads_;
    if (algorithm.build_second != nullptr) {
      plan.second =
          std::make_unique<Plan>(algorithm.build_second(info), info, plan.algorithm, chunk, width);
      plan.share = first_lane_share(topology_);
    }
    slot = &plan;
  }
  return *slot;
}

const Plan& Planner::quantized_plan_for(Signature signature, std::size_t bytes) {
  if (!spans_hosts() || preference_.reproducible) return plan_for(signature, bytes);
  const int width = partial_width(signature.type(), signature.op());
  auto& slot = quantized_plans_.at(width);
  if (const Plan* plan = slot.load(std::memory_order_acquire)) return *plan;

  const std::lock_guard lock(mutex_);
  if (slot == nullptr) {
    const Algorithm& algorithm = quantized_all_reduce();
    const auto position = &algorithm - algorithms_for(Collective::all_reduce).data();
    const Domains domains = topology_.domains();
    const RankInfo info{rank_, topology_.ranks, 0, topology_.hosts, &domains, width};
    // It is the codes that should fill a message of the usual size.
    const std::size_t blocks = std::max<std::size_t>(
        fit_to_packets(network_chunk_bytes(topology_)) / encoded_bytes(block_values), 1);
    Plan& plan = plans_.emplace_back(algorithm.build(info), info, static_cast<int>(position),
                                     blocks * block_values * sizeof(float), width);
    quantize_remote_messages(plan, info);
    slot = &plan;
  }
  return *slot;
}

}  // namespace shoal::detail
