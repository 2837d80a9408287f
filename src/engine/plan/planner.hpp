// Chooses the algorithm for a call, and caches the plans.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <deque>
#include <mutex>

#include "base/partials.hpp"
#include "call/signature.hpp"
#include "engine/plan/plan.hpp"
#include "select/selector.hpp"

namespace shoal::detail {

// The plans of one rank of any group with this topology. Any thread may use it.
class Planner {
 public:
  Planner(const Topology& topology, int rank, Preference preference, int threads);

  const Topology& topology() const { return topology_; }
  bool spans_hosts() const { return topology_.spans_hosts(); }
  std::size_t largest_chunk() const {
    return chunk_bytes(Collective::all_reduce, topology_) * max_threads_;
  }

  // Once the plan exists, this is three table look-ups.
  const Plan& plan_for(Signature signature, std::size_t bytes) {
    Table& table = tables_[static_cast<int>(signature.collective())];
    const unsigned choice =
        table.choices[kind_of(signature)][size_class(bytes)].load(std::memory_order_relaxed);
    if (choice != 0) {
      const auto& slot = table.plans[(choice - 1) * table.roots + signature.root()];
      if (const Plan* plan = slot.load(std::memory_order_acquire)) return *plan;
    }
    return make_plan(signature, bytes);
  }
  // For an all_reduce that may be quantised. In one host, and in the reproducible mode, it is not.
  const Plan& quantized_plan_for(Signature signature, std::size_t bytes);

 private:
  static constexpr std::size_t width_count = 4;  // A `partial_width` is 0, 1, 2 or 4.

  // Calls of one kind get the same algorithms. They agree in `partial_width`, and in `needs_order`.
  static std::size_t kind_of(Signature signature) {
    static constexpr auto kinds = [] {
      std::array<std::array<std::uint8_t, reduce_count>, data_type_count> all{};
      for (int type = 0; type < data_type_count; ++type) {
        for (int op = 0; op < reduce_count; ++op) {
          const unsigned width = partial_width(DataType(type), Reduce(op));
          all[type][op] =
              2 * std::bit_width(width) + (needs_order(DataType(type), Reduce(op)) ? 1 : 0);
        }
      }
      return all;
    }();
    return kinds[static_cast<int>(signature.type())][static_cast<int>(signature.op())];
  }

  struct Table {
    // By kind and size class: the row of `plans` plus one, or 0 until an algorithm is chosen.
    std::array<std::array<std::atomic<std::uint8_t>, size_class_count>, 2 * width_count> choices{};
    std::size_t roots = 1;
    // A row for each width and algorithm, and in it a plan for each root.
    std::vector<std::atomic<const Plan*>> plans;
  };
  const Plan& make_plan(Signature signature, std::size_t bytes);

  Topology topology_;
  int rank_;
  Preference preference_;
  int max_threads_;
  std::array<Table, collective_count> tables_;
  std::array<std::atomic<const Plan*>, 3> quantized_plans_{};  // By `partial_width`.
  std::mutex mutex_;
  std::deque<Plan> plans_;
};

}  // namespace shoal::detail
