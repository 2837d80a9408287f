#include "cuda/lowering.hpp"

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <utility>

#include "algorithms/registry.hpp"

namespace shoal::detail::gpu {
namespace {

// The inputs that a slice has been made from, in order, and whether they were reduced.
using Value = std::pair<std::vector<RankSlice>, bool>;

// Runs all ranks' steps on symbolic values.
class Interpreter {
 public:
  void take(int rank, const Step& step, int slices) {
    for (int i = 0; i < step.slices.count; ++i) {
      const RankSlice slice{rank, step.slices.at(i, slices)};
      Value value{{}, step.completes};
      for (const StepOperand& source : step.sources) {
        const auto [inputs, reduced] = read(slice, source);
        value.first.insert(value.first.end(), inputs.begin(), inputs.end());
        value.second |= reduced;
      }
      for (const StepOperand& to : step.destinations) {
        if (to.is_peer()) {
          messages_[{rank, to.peer}].push_back(value);
        } else {
          memory_[{to.buffer, slice}] = value;
        }
      }
    }
  }

  // Outputs with the same value share a flow, so that it is read and reduced once.
  std::vector<Dataflow> flows() const {
    std::map<Value, std::vector<RankSlice>> outputs;
    for (const auto& [where, value] : memory_) {
      if (where.first == BufferKind::output) outputs[value].push_back(where.second);
    }
    std::vector<Dataflow> flows;
    flows.reserve(outputs.size());
    for (const auto& [value, slices] : outputs)
      flows.push_back({value.first, slices, value.second});
    return flows;
  }

 private:
  Value read(RankSlice slice, StepOperand source) {
    if (source.buffer == BufferKind::input) return {{slice}, false};
    if (!source.is_peer()) return memory_.at({source.buffer, slice});
    std::deque<Value>& queue = messages_.at({source.peer, slice.rank});
    Value value = std::move(queue.at(0));
    queue.pop_front();
    return value;
  }

  std::map<std::pair<BufferKind, RankSlice>, Value> memory_;
  std::map<std::pair<int, int>, std::deque<Value>> messages_;
};

void find_opposites(std::vector<Dataflow>& flows) {
  std::map<std::pair<RankSlice, RankSlice>, int> moves;
  for (int index = 0; index < std::ssize(flows); ++index) {
    Dataflow& flow = flows[index];
    if (flow.sources.size() != 1 || flow.destinations.size() != 1) continue;
    const auto opposite = moves.find({flow.destinations[0], flow.sources[0]});
    if (opposite != moves.end()) {
      flow.opposite = opposite->second;
      flows[opposite->second].opposite = index;
    }
    moves[{flow.sources[0], flow.destinations[0]}] = index;
  }
}

bool are_aligned(std::span<std::byte* const> pointers) {
  return std::ranges::all_of(pointers, [](std::byte* pointer) {
    return reinterpret_cast<std::uintptr_t>(pointer) % pack_bytes == 0;
  });
}

// Turns dataflows into work items, with this call's addresses.
class ArgsBuilder {
 public:
  ArgsBuilder(std::span<const RankOperands> ranks, DataType type, Reduce op)
      : ranks_(ranks), type_(type), op_(op) {}

  // The size of each of the flow's slices. Throws `UnequalParts` if they differ.
  std::size_t checked_bytes(const Dataflow& flow) const {
    const auto compare = [&](RankSlice from, RankSlice to) {
      if (read(from).bytes == written(to).bytes) return;
      throw UnequalParts{from.rank, to.rank, read(from).bytes, written(to).bytes};
    };
    for (const RankSlice from : flow.sources) compare(from, flow.destinations[0]);
    for (const RankSlice to : flow.destinations) compare(flow.sources[0], to);
    return read(flow.sources[0]).bytes;
  }

  bool needs_swap(const Dataflow& a, const Dataflow& b) const {
    return checked_bytes(a) != 0 && checked_bytes(b) != 0 &&
           (destination(a.destinations[0]) == source(b.sources[0]) ||
            destination(b.destinations[0]) == source(a.sources[0]));
  }

  void add(const Dataflow& flow) {
    const std::size_t bytes = checked_bytes(flow);
    if (bytes == 0) return;
    std::array<std::byte*, KernelArgs::max_pointers> pointers;
    auto* end = pointers.begin();
    for (const RankSlice from : flow.sources) *end++ = source(from);
    for (const RankSlice to : flow.destinations) {
      if (flow.reduces || destination(to) != pointers[0]) *end++ = destination(to);
    }
    add(flow.reduces ? WorkItem::Kind::reduce : WorkItem::Kind::copy, bytes, flow.sources.size(),
        {pointers.begin(), end});
  }

  void add_swap(const Dataflow& a, const Dataflow& b) {
    const std::array pointers{source(a.sources[0]), source(b.sources[0]),
                              destination(a.destinations[0]), destination(b.destinations[0])};
    add(WorkItem::Kind::swap, checked_bytes(a), 2, pointers);
  }

  std::vector<KernelArgs> finish() { return std::move(launches_); }

 private:
  Extent read(RankSlice slice) const { return ranks_[slice.rank].extents[slice.index]; }
  Extent written(RankSlice slice) const {
    const std::span<const Extent> extents = ranks_[slice.rank].extents;
    return extents[extents.size() / 2 + slice.index];
  }
  std::byte* source(RankSlice slice) const { return ranks_[slice.rank].in + read(slice).offset; }
  std::byte* destination(RankSlice slice) const {
    return ranks_[slice.rank].out + written(slice).offset;
  }

  void add(WorkItem::Kind kind, std::size_t bytes, std::size_t sources,
           std::span<std::byte* const> pointers) {
    if (pointers.size() == sources) return;
    if (launches_.empty() || launches_.back().item_count == KernelArgs::max_items ||
        launches_.back().pointer_count + pointers.size() > KernelArgs::max_pointers) {
      launches_.push_back({type_, op_, 0, 0, {}, {}});
    }
    KernelArgs& args = launches_.back();
    args.items[args.item_count++] = {bytes,
                                     kind,
                                     static_cast<std::uint8_t>(args.pointer_count),
                                     static_cast<std::uint8_t>(sources),
                                     static_cast<std::uint8_t>(pointers.size() - sources),
                                     are_aligned(pointers)};
    for (std::byte* pointer : pointers) args.pointers[args.pointer_count++] = pointer;
  }

  std::span<const RankOperands> ranks_;
  DataType type_;
  Reduce op_;
  std::vector<KernelArgs> launches_;
};

}  // namespace

std::vector<Dataflow> flatten_schedules(Collective collective, int size, int root) {
  // The first algorithm is mesh: each reduction is one step, and only data with parts is sliced.
  const Algorithm& mesh = algorithms_for(collective).front();
  std::vector<Schedule> schedules;
  schedules.reserve(size);
  for (int rank = 0; rank < size; ++rank) schedules.push_back(mesh.build({rank, size, root}));

  Interpreter interpreter;
  for (int round = 0; round < schedules[0].rounds; ++round) {
    // Sends can go first, since no mesh step sends what its own round has written.
    for (const bool sends : {true, false}) {
      for (int rank = 0; rank < size; ++rank) {
        for (const Step& step : schedules[rank].steps) {
          if (step.round != round || step.sends() != sends) continue;
          interpreter.take(rank, step, schedules[rank].slices);
        }
      }
    }
  }
  std::vector<Dataflow> flows = interpreter.flows();
  find_opposites(flows);
  return flows;
}

std::vector<KernelArgs> make_kernel_args(std::span<const Dataflow> flows,
                                         std::span<const RankOperands> ranks, DataType type,
                                         Reduce op) {
  ArgsBuilder builder(ranks, type, op);
  for (int index = 0; index < std::ssize(flows); ++index) {
    const Dataflow& flow = flows[index];
    if (flow.opposite < 0 || !builder.needs_swap(flow, flows[flow.opposite])) {
      builder.add(flow);
    } else if (index < flow.opposite) {
      builder.add_swap(flow, flows[flow.opposite]);
    }
  }
  return builder.finish();
}

FusedKernelArgs make_fused_args(std::span<const FusedRankArgs> ranks, DataType type,
                                std::size_t in_bytes, std::optional<std::size_t> row_bytes) {
  FusedKernelArgs args{};
  args.type = type;
  args.normalizes = row_bytes.has_value();
  args.rows = row_bytes ? in_bytes / *row_bytes : ranks.size();
  args.row_bytes = row_bytes.value_or(in_bytes);
  args.aligned = args.row_bytes % pack_bytes == 0;
  for (const FusedRankArgs& rank : ranks) {
    args.aligned = args.aligned && are_aligned(rank.buffers);
    args.ranks[args.rank_count++] = rank;
  }
  return args;
}

}  // namespace shoal::detail::gpu
