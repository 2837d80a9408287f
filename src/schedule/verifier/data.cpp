// Runs the schedules on symbols. Both ends of every message agree on its slices, or the data has
// only one. So a symbol need only say whose data it is and how that was reduced.
#include <algorithm>
#include <map>
#include <utility>

#include "schedule/verifier/checks.hpp"

namespace shoal::detail::verifier {
namespace {

// A position in the table of trees, where rank r's input is at r. Equal symbols mean equal bits.
using Symbol = int;
constexpr Symbol unwritten = -1;

struct Tree {
  std::vector<int> ranks;  // Its leaves, from left to right.
  // It adds one input at a time to a running result, which loses no bits on the way.
  bool is_left_fold = true;
  bool completed = false;
};

class SymbolicRun {
 public:
  SymbolicRun(const Proof& proof, const Partners& partners)
      : proof_(proof),
        partners_(partners),
        memory_(proof.size() * 2 * proof.slices(), unwritten),
        sent_(proof.size()) {
    for (int rank = 0; rank < proof.size(); ++rank) {
      trees_.push_back({{rank}});
      sent_[rank].resize(proof.step_count(rank));
    }
  }

  void take(StepId at) {
    const Step& step = proof_.step(at);
    for (int i = 0; i < step.slices.count; ++i) {
      const int slice = step.slices.at(i, proof_.slices());
      std::vector<Symbol> operands;
      operands.reserve(step.sources.size());
      auto from = partners_[at.rank][at.step].begin();
      for (const StepOperand& source : step.sources) {
        if (source.is_peer()) {
          operands.push_back(sent_[from->rank][from->step][i]);
          ++from;
        } else {
          operands.push_back(read(at, source.buffer, slice_in(source, slice)));
        }
      }
      if (step.sends()) {
        sent_[at.rank][at.step].push_back(operands.front());
      } else {
        memory_[cell(at.rank, step.destinations.front().buffer, slice)] =
            combine(at, std::move(operands));
      }
    }
  }

  void check_output(int rank, int slice) const {
    const auto reject = [&](Defect defect, const std::string& problem) {
      throw Violation{defect, fmt::format("slice {} of rank {}'s output {}", slice, rank, problem)};
    };
    const Symbol symbol = memory_[cell(rank, BufferKind::output, slice)];
    if (symbol == unwritten) reject(Defect::wrong_result, "is never written");
    const Collective collective = proof_.expected.collective;
    if (!reduces(collective)) {
      const bool from_root =
          collective == Collective::broadcast || collective == Collective::scatter;
      const int owner = from_root ? proof_.expected.root : slice;
      if (symbol == owner) return;
      reject(Defect::wrong_result, fmt::format("comes from rank {}, not rank {}", symbol, owner));
    }

    const Tree& tree = trees_[symbol];
    if (std::ssize(tree.ranks) != proof_.size()) {
      reject(Defect::wrong_result,
             fmt::format("has only {} of {} contributions", tree.ranks.size(), proof_.size()));
    }
    if (!tree.completed) reject(Defect::wrong_completion, "is never completed");
    if (proof_.expected.keeps_rank_order &&
        (!tree.is_left_fold || !std::ranges::is_sorted(tree.ranks))) {
      reject(Defect::rank_order, "is not a left fold in rank order, rounded once");
    }
    if (collective == Collective::all_reduce &&
        symbol != memory_[cell(0, BufferKind::output, slice)]) {
      reject(Defect::unequal_bits, "is reduced in another order than rank 0's");
    }
  }

 private:
  int cell(int rank, BufferKind buffer, int slice) const {
    return (2 * rank + (buffer == BufferKind::scratch ? 1 : 0)) * proof_.slices() + slice;
  }

  Symbol read(StepId at, BufferKind buffer, int slice) const {
    const Symbol symbol =
        buffer == BufferKind::input ? at.rank : memory_[cell(at.rank, buffer, slice)];
    if (symbol == unwritten) {
      proof_.reject(Defect::unwritten_read, at, "reads slice {} of the {} before it is written",
                    slice, name_of(buffer));
    }
    return symbol;
  }

  Symbol combine(StepId at, std::vector<Symbol> operands) {
    const bool completes = proof_.step(at).completes;
    if (operands.size() == 1 && !completes) return operands.front();
    const auto [entry, is_new] =
        known_.try_emplace({std::move(operands), completes}, static_cast<Symbol>(trees_.size()));
    if (is_new) trees_.push_back(grow(at, entry->first.first, completes));
    return entry->second;
  }

  Tree grow(StepId at, const std::vector<Symbol>& operands, bool completes) const {
    Tree tree{.ranks = {}, .completed = completes};
    std::vector<bool> seen(proof_.size());
    for (const Symbol symbol : operands) {
      const Tree& operand = trees_[symbol];
      // Unless partial results are marked, each step rounds its result to an element.
      const bool continues =
          tree.ranks.empty() && operand.is_left_fold && proof_.expected.marks_partials;
      tree.is_left_fold &= operand.ranks.size() == 1 || continues;
      for (const int rank : operand.ranks) {
        if (seen[rank]) proof_.reject(Defect::repeated_addend, at, "counts rank {} twice", rank);
        seen[rank] = true;
        tree.ranks.push_back(rank);
      }
      if (operand.completed)
        proof_.reject(Defect::wrong_completion, at, "works on a completed sum");
    }
    if (completes && std::ssize(tree.ranks) != proof_.size()) {
      proof_.reject(Defect::wrong_completion, at, "completes a sum of only {} of {} contributions",
                    tree.ranks.size(), proof_.size());
    }
    return tree;
  }

  const Proof& proof_;
  const Partners& partners_;
  std::vector<Tree> trees_;
  std::map<std::pair<std::vector<Symbol>, bool>, Symbol> known_;
  std::vector<Symbol> memory_;                          // Each rank's output and scratch.
  std::vector<std::vector<std::vector<Symbol>>> sent_;  // By rank and step.
};

}  // namespace

// One pass stands for all, since it may read nothing that the pass before left in the scratch.
void check_values(const Proof& proof, const Partners& partners, std::span<const StepInPass> order) {
  SymbolicRun run(proof, partners);
  for (const StepInPass event : order) {
    if (event.pass == 0) run.take(event.at);
  }
  for (int rank = 0; rank < proof.size(); ++rank) {
    for (int slice = 0; slice < proof.slices(); ++slice) {
      if (proof.has(rank, BufferKind::output, slice)) run.check_output(rank, slice);
    }
  }
}

// A rank that needs no slice of its input after overwriting it acts alike in place and out of it.
void check_in_place(const Proof& proof) {
  for (int rank = 0; rank < proof.size(); ++rank) {
    std::vector<bool> overwritten(proof.slices());
    for (int index = 0; index < proof.step_count(rank); ++index) {
      const Step& step = proof.step({rank, index});
      const bool reads =
          std::ranges::count(step.sources, BufferKind::input, &StepOperand::buffer) != 0;
      const bool writes =
          step.destinations.front().buffer == BufferKind::output && !copies_input_to_output(step);
      // Not even with the same bytes: other threads may be reading what the root only sends.
      if (writes && proof.expected.collective == Collective::broadcast &&
          rank == proof.expected.root) {
        proof.reject(Defect::unsafe_in_place, {rank, index}, "writes the root's data");
      }
      for (const int slice : proof.slices_of(step)) {
        if (reads && overwritten[proof.gathers() ? 0 : slice]) {
          proof.reject(Defect::unsafe_in_place, {rank, index},
                       "reads slice {} of the input, which in place has been overwritten", slice);
        }
        if (writes) overwritten[slice] = true;
      }
    }
  }
}

}  // namespace shoal::detail::verifier
