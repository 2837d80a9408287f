// Runs the schedules on symbols. Both ends of every message agree on its slices, so data cannot
// stray into another slice, and a symbol need only say whose data it is and how that was reduced.
#include <algorithm>
#include <map>
#include <utility>

#include "base/collective.hpp"
#include "schedule/verifier/checks.hpp"

namespace shoal::detail::verifier {
namespace {

// A position in the table of trees, where rank r's input is at r. Equal symbols mean equal bits.
using Symbol = int;
constexpr Symbol unwritten = -1;

struct Tree {
  std::vector<int> ranks;  // Its leaves, from left to right.
  int height = 0;
  bool completed = false;
};

class Run {
 public:
  Run(const Job& job, const Partners& partners)
      : job_(job),
        partners_(partners),
        memory_(job.size() * 2 * job.slices(), unwritten),
        sent_(job.size()) {
    for (int rank = 0; rank < job.size(); ++rank) {
      trees_.push_back({{rank}});
      sent_[rank].resize(job.step_count(rank));
    }
  }

  void take(Position at) {
    const Step& step = job_.step(at);
    for (int i = 0; i < step.slices.count; ++i) {
      const int slice = step.slices.at(i, job_.slices());
      std::vector<Symbol> operands;
      operands.reserve(step.sources.size());
      auto from = partners_[at.rank][at.step].begin();
      for (const End& source : step.sources) {
        if (source.is_peer()) {
          operands.push_back(sent_[from->rank][from->step][i]);
          ++from;
        } else {
          operands.push_back(read(at, source.place, slice));
        }
      }
      if (step.sends()) {
        sent_[at.rank][at.step].push_back(operands.front());
      } else {
        memory_[cell(at.rank, step.destinations.front().place, slice)] =
            combine(at, std::move(operands));
      }
    }
  }

  void check_output(int rank, int slice) const {
    const auto reject = [&](Fault fault, const std::string& problem) {
      throw Rejection(fault, fmt::format("slice {} of rank {}'s output {}", slice, rank, problem));
    };
    const Symbol symbol = memory_[cell(rank, Place::output, slice)];
    if (symbol == unwritten) reject(Fault::wrong_result, "is never written");
    const Collective collective = job_.claim.collective;
    if (!reduces(collective)) {
      const bool from_root =
          collective == Collective::broadcast || collective == Collective::scatter;
      const int owner = from_root ? job_.claim.root : slice;
      if (symbol == owner) return;
      reject(Fault::wrong_result, fmt::format("comes from rank {}, not rank {}", symbol, owner));
    }

    const Tree& tree = trees_[symbol];
    if (std::ssize(tree.ranks) != job_.size()) {
      reject(Fault::wrong_result,
             fmt::format("has only {} of {} contributions", tree.ranks.size(), job_.size()));
    }
    if (!tree.completed) reject(Fault::wrong_completion, "is never completed");
    if (job_.claim.keeps_rank_order &&
        (tree.height > 1 || !std::is_sorted(tree.ranks.begin(), tree.ranks.end()))) {
      reject(Fault::rank_order, "is not reduced in one step, in rank order");
    }
    if (collective == Collective::all_reduce && symbol != memory_[cell(0, Place::output, slice)]) {
      reject(Fault::unequal_bits, "is reduced in another order than rank 0's");
    }
  }

 private:
  int cell(int rank, Place place, int slice) const {
    return (2 * rank + (place == Place::scratch ? 1 : 0)) * job_.slices() + slice;
  }

  Symbol read(Position at, Place place, int slice) const {
    const Symbol symbol = place == Place::input ? at.rank : memory_[cell(at.rank, place, slice)];
    if (symbol == unwritten) {
      job_.reject(Fault::unwritten_read, at, "reads slice {} of the {} before it is written", slice,
                  name_of(place));
    }
    return symbol;
  }

  Symbol combine(Position at, std::vector<Symbol> operands) {
    const bool completes = job_.step(at).completes;
    if (operands.size() == 1 && !completes) return operands.front();
    const auto [entry, is_new] =
        known_.try_emplace({std::move(operands), completes}, static_cast<Symbol>(trees_.size()));
    if (is_new) trees_.push_back(grow(at, entry->first.first, completes));
    return entry->second;
  }

  Tree grow(Position at, const std::vector<Symbol>& operands, bool completes) const {
    Tree tree{.ranks = {}, .completed = completes};
    std::vector<bool> seen(job_.size());
    for (const Symbol symbol : operands) {
      const Tree& operand = trees_[symbol];
      for (const int rank : operand.ranks) {
        if (seen[rank]) job_.reject(Fault::repeated_addend, at, "counts rank {} twice", rank);
        seen[rank] = true;
        tree.ranks.push_back(rank);
      }
      if (operand.completed) job_.reject(Fault::wrong_completion, at, "works on a completed sum");
      tree.height = std::max(tree.height, operand.height + 1);
    }
    if (completes && std::ssize(tree.ranks) != job_.size()) {
      job_.reject(Fault::wrong_completion, at, "completes a sum of only {} of {} contributions",
                  tree.ranks.size(), job_.size());
    }
    return tree;
  }

  const Job& job_;
  const Partners& partners_;
  std::vector<Tree> trees_;
  std::map<std::pair<std::vector<Symbol>, bool>, Symbol> known_;
  std::vector<Symbol> memory_;                          // Each rank's output and scratch.
  std::vector<std::vector<std::vector<Symbol>>> sent_;  // By rank and step.
};

}  // namespace

// One pass stands for all, since it may read nothing that the pass before left in the scratch.
void check_values(const Job& job, const Partners& partners, std::span<const Event> order) {
  Run run(job, partners);
  for (const Event event : order) {
    if (event.pass == 0) run.take(event.at);
  }
  for (int rank = 0; rank < job.size(); ++rank) {
    for (int slice = 0; slice < job.slices(); ++slice) {
      if (job.has(rank, Place::output, slice)) run.check_output(rank, slice);
    }
  }
}

// A rank that needs no slice of its input after overwriting it acts alike in place and out of it.
void check_in_place(const Job& job) {
  for (int rank = 0; rank < job.size(); ++rank) {
    std::vector<bool> overwritten(job.slices());
    for (int index = 0; index < job.step_count(rank); ++index) {
      const Step& step = job.step({rank, index});
      const bool reads = std::any_of(step.sources.begin(), step.sources.end(),
                                     [](End end) { return end.place == Place::input; });
      const bool writes =
          step.destinations.front().place == Place::output && !copies_input_to_output(step);
      // Not even with the same bytes: other threads may be reading what the root only gives away.
      if (writes && job.claim.collective == Collective::broadcast && rank == job.claim.root) {
        job.reject(Fault::unsafe_in_place, {rank, index}, "writes the root's data");
      }
      for (const int slice : job.slices_of(step)) {
        if (reads && overwritten[slice]) {
          job.reject(Fault::unsafe_in_place, {rank, index},
                     "reads slice {} of the input, which in place has been overwritten", slice);
        }
        if (writes) overwritten[slice] = true;
      }
    }
  }
}

}  // namespace shoal::detail::verifier
