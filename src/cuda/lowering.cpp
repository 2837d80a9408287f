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
using Value = std::pair<std::vector<Piece>, bool>;

// Runs all ranks' steps on values.
class Interpreter {
 public:
  void take(int rank, const Step& step, int slices) {
    for (int i = 0; i < step.slices.count; ++i) {
      const Piece piece{rank, step.slices.at(i, slices)};
      Value value{{}, step.completes};
      for (const StepOperand& source : step.sources) {
        const auto [inputs, reduced] = read(piece, source);
        value.first.insert(value.first.end(), inputs.begin(), inputs.end());
        value.second |= reduced;
      }
      for (const StepOperand& to : step.destinations) {
        if (to.is_peer()) {
          messages_[{rank, to.peer}].push_back(value);
        } else {
          memory_[{to.buffer, piece}] = value;
        }
      }
    }
  }

  // Outputs with the same value share a flow, so that it is read and reduced once.
  std::vector<Flow> flows() const {
    std::map<Value, std::vector<Piece>> outputs;
    for (const auto& [where, value] : memory_) {
      if (where.first == BufferKind::output) outputs[value].push_back(where.second);
    }
    std::vector<Flow> flows;
    flows.reserve(outputs.size());
    for (const auto& [value, pieces] : outputs)
      flows.push_back({value.first, pieces, value.second});
    return flows;
  }

 private:
  Value read(Piece piece, StepOperand source) {
    if (source.buffer == BufferKind::input) return {{piece}, false};
    if (!source.is_peer()) return memory_.at({source.buffer, piece});
    std::deque<Value>& queue = messages_.at({source.peer, piece.rank});
    Value value = std::move(queue.at(0));
    queue.pop_front();
    return value;
  }

  std::map<std::pair<BufferKind, Piece>, Value> memory_;
  std::map<std::pair<int, int>, std::deque<Value>> messages_;
};

void find_mirrors(std::vector<Flow>& flows) {
  std::map<std::pair<Piece, Piece>, int> moves;
  for (int index = 0; index < std::ssize(flows); ++index) {
    Flow& flow = flows[index];
    if (flow.sources.size() != 1 || flow.destinations.size() != 1) continue;
    const auto mirror = moves.find({flow.destinations[0], flow.sources[0]});
    if (mirror != moves.end()) {
      flow.mirror = mirror->second;
      flows[mirror->second].mirror = index;
    }
    moves[{flow.sources[0], flow.destinations[0]}] = index;
  }
}

bool are_aligned(std::span<std::byte* const> pointers) {
  return std::all_of(pointers.begin(), pointers.end(), [](std::byte* pointer) {
    return reinterpret_cast<std::uintptr_t>(pointer) % pack_bytes == 0;
  });
}

class Binder {
 public:
  Binder(std::span<const Side> sides, DataType type, Reduce op)
      : sides_(sides), type_(type), op_(op) {}

  // The bytes of each of its pieces.
  std::size_t measure(const Flow& flow) const {
    const auto compare = [&](Piece from, Piece to) {
      if (read(from).bytes == written(to).bytes) return;
      throw UnequalParts{from.rank, to.rank, read(from).bytes, written(to).bytes};
    };
    for (const Piece from : flow.sources) compare(from, flow.destinations[0]);
    for (const Piece to : flow.destinations) compare(flow.sources[0], to);
    return read(flow.sources[0]).bytes;
  }

  bool clashes(const Flow& a, const Flow& b) const {
    return measure(a) != 0 && measure(b) != 0 &&
           (destination(a.destinations[0]) == source(b.sources[0]) ||
            destination(b.destinations[0]) == source(a.sources[0]));
  }

  void add(const Flow& flow) {
    const std::size_t bytes = measure(flow);
    if (bytes == 0) return;
    std::array<std::byte*, Table::max_pointers> pointers;
    auto* end = pointers.begin();
    for (const Piece from : flow.sources) *end++ = source(from);
    for (const Piece to : flow.destinations) {
      if (flow.reduces || destination(to) != pointers[0]) *end++ = destination(to);
    }
    add(flow.reduces ? Job::Kind::reduce : Job::Kind::copy, bytes, flow.sources.size(),
        {pointers.begin(), end});
  }

  void add_exchange(const Flow& a, const Flow& b) {
    const std::array pointers{source(a.sources[0]), source(b.sources[0]),
                              destination(a.destinations[0]), destination(b.destinations[0])};
    add(Job::Kind::exchange, measure(a), 2, pointers);
  }

  std::vector<Table> finish() { return std::move(tables_); }

 private:
  Extent read(Piece piece) const { return sides_[piece.rank].extents[piece.slice]; }
  Extent written(Piece piece) const {
    const std::span<const Extent> extents = sides_[piece.rank].extents;
    return extents[extents.size() / 2 + piece.slice];
  }
  std::byte* source(Piece piece) const { return sides_[piece.rank].in + read(piece).offset; }
  std::byte* destination(Piece piece) const {
    return sides_[piece.rank].out + written(piece).offset;
  }

  void add(Job::Kind kind, std::size_t bytes, std::size_t sources,
           std::span<std::byte* const> pointers) {
    if (pointers.size() == sources) return;
    if (tables_.empty() || tables_.back().job_count == Table::max_jobs ||
        tables_.back().pointer_count + pointers.size() > Table::max_pointers) {
      tables_.push_back({type_, op_, 0, 0, {}, {}});
    }
    Table& table = tables_.back();
    table.jobs[table.job_count++] = {bytes,
                                     kind,
                                     static_cast<std::uint8_t>(table.pointer_count),
                                     static_cast<std::uint8_t>(sources),
                                     static_cast<std::uint8_t>(pointers.size() - sources),
                                     are_aligned(pointers)};
    for (std::byte* pointer : pointers) table.pointers[table.pointer_count++] = pointer;
  }

  std::span<const Side> sides_;
  DataType type_;
  Reduce op_;
  std::vector<Table> tables_;
};

}  // namespace

std::vector<Flow> fuse(Collective collective, int size, int root) {
  // The first is mesh, whose reductions are one step each, and it cuts only data that has parts.
  const Algorithm& mesh = algorithms_for(collective).front();
  std::vector<Schedule> schedules;
  schedules.reserve(size);
  for (int rank = 0; rank < size; ++rank) schedules.push_back(mesh.build({rank, size, root}));

  Interpreter interpreter;
  for (int round = 0; round < schedules[0].rounds; ++round) {
    // No mesh step sends what its own round has written.
    for (const bool sends : {true, false}) {
      for (int rank = 0; rank < size; ++rank) {
        for (const Step& step : schedules[rank].steps) {
          if (step.round != round || step.sends() != sends) continue;
          interpreter.take(rank, step, schedules[rank].slices);
        }
      }
    }
  }
  std::vector<Flow> flows = interpreter.flows();
  find_mirrors(flows);
  return flows;
}

std::vector<Table> make_tables(std::span<const Flow> flows, std::span<const Side> sides,
                               DataType type, Reduce op) {
  Binder binder(sides, type, op);
  for (int index = 0; index < std::ssize(flows); ++index) {
    const Flow& flow = flows[index];
    if (flow.mirror < 0 || !binder.clashes(flow, flows[flow.mirror])) {
      binder.add(flow);
    } else if (index < flow.mirror) {
      binder.add_exchange(flow, flows[flow.mirror]);
    }
  }
  return binder.finish();
}

FusedTable make_fused_table(std::span<const FusedTable::Rank> ranks, DataType type,
                            std::size_t in_bytes, std::optional<std::size_t> row_bytes) {
  FusedTable table{};
  table.type = type;
  table.normalizes = row_bytes.has_value();
  table.rows = row_bytes ? in_bytes / *row_bytes : ranks.size();
  table.row_bytes = row_bytes.value_or(in_bytes);
  table.aligned = table.row_bytes % pack_bytes == 0;
  for (const FusedTable::Rank& rank : ranks) {
    table.aligned = table.aligned && are_aligned(rank.buffers);
    table.ranks[table.rank_count++] = rank;
  }
  return table;
}

}  // namespace shoal::detail::gpu
