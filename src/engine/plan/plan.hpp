#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "base/partials.hpp"
#include "call/signature.hpp"
#include "schedule/schedule.hpp"
#include "select/selector.hpp"

namespace shoal::detail {

// A schedule with all that can be worked out before the buffers are known. Immutable.
struct Plan {
  struct Operand {
    BufferKind buffer;
    int position;  // Among the sources of a write.
  };
  struct Move {
    bool sends;
    bool remote;  // A send to one peer in another host.
    bool reduces;
    bool completes;
    bool is_sendrecv;               // As in `Message`.
    bool final;                     // No later step reads what it writes.
    std::array<bool, 2> zero_copy;  // Out of place, and in place.
    BufferKind buffer;              // What a send reads, or a write writes.
    int source_count;
    // Of a write from one peer: our next send to that peer, if that is an exchange whose payload
    // can be copied during the write. It `relays`, or it sends the next pass's input. Otherwise -1.
    int answer = -1;
    bool relays = false;  // A send that alone reads what the reduction just before it wrote.
    bool sends_partial = false;
    Slices slices;
    std::vector<int> peers;
    std::vector<int> peer_positions;
    std::vector<Operand> locals;
    // Which sources are partial results. Empty unless it is a write that reads or writes one.
    std::vector<std::uint8_t> partial_sources;
  };

  // With a `partial_width` of 0, partial results are treated as the elements that they are.
  Plan(const Schedule& whole, RankInfo info, int algorithm, std::size_t chunk, int partial_width);

  int algorithm;  // Its position in `algorithms_for`.
  int slices;
  int width;          // Of a partial result, as a multiple of an element's size.
  std::size_t chunk;  // Of elements. As partial results, they fit the constructor's `chunk`.
  // A large call takes chunks this many times as long: one for each thread of the rank in this host
  // that has the most. Ranks must cut alike, even if they have different numbers of threads.
  int spread = 1;
  bool uses_scratch = false;
  bool is_plain = true;  // Each move has one slice, and holds elements.
  bool spans_hosts;
  std::vector<Move> moves;
  std::vector<int> last_writes;  // For each slice of the output, the move that finishes it.
  // A second lane, which carries what lies beyond `share` of each slice.
  std::unique_ptr<Plan> second;
  double share = 1;
};

// The plans of one rank of any group with this topology. Any thread may use it.
class Planner {
 public:
  Planner(const Topology& topology, int rank, Preference preference, int spread);

  bool spans_hosts() const { return topology_.spans_hosts(); }
  std::size_t largest_chunk() const {
    return chunk_bytes(Collective::all_reduce, topology_) * spread_;
  }

  // After the first time, three table look-ups.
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

 private:
  static constexpr std::size_t width_count = 4;  // A `partial_width` is 0, 1, 2 or 4.

  // Calls of a kind share their choices. They agree in that width, and in being floats.
  static std::size_t kind_of(Signature signature) {
    static constexpr auto kinds = [] {
      std::array<std::array<std::uint8_t, reduce_count>, data_type_count> all{};
      for (int type = 0; type < data_type_count; ++type) {
        for (int op = 0; op < reduce_count; ++op) {
          const unsigned width = partial_width(DataType(type), Reduce(op));
          all[type][op] = 2 * std::bit_width(width) + (is_float(DataType(type)) ? 1 : 0);
        }
      }
      return all;
    }();
    return kinds[static_cast<int>(signature.type())][static_cast<int>(signature.op())];
  }

  struct Table {
    // By kind, the row of `plans` plus one. 0 until chosen.
    std::array<std::array<std::atomic<std::uint8_t>, size_class_count>, 2 * width_count> choices{};
    std::size_t roots = 1;
    // A row for each width and algorithm, and in it a plan for each root.
    std::vector<std::atomic<const Plan*>> plans;
  };
  const Plan& make_plan(Signature signature, std::size_t bytes);

  Topology topology_;
  int rank_;
  Preference preference_;
  int spread_;
  std::array<Table, collective_count> tables_;
  std::mutex mutex_;
  std::deque<Plan> plans_;
};

}  // namespace shoal::detail
