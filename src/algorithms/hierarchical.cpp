// Hierarchical: a tree inside each host, and an inner schedule in which a host counts as one rank.
//
// There are as many rails as the smallest host has ranks. The nth rank of each host leads it on
// rail n, which runs the inner schedule on its own share of the slices. Opening rounds bring the
// leaders their host's data, and closing rounds hand the results out, one for each level of a host.
// So a slice crosses between hosts no more often than if each had one rank, and the ranks of a host
// share that work.
#include <algorithm>
#include <utility>

#include "algorithms/algorithms.hpp"
#include "algorithms/tree.hpp"
#include "schedule/hosts.hpp"

namespace shoal::detail {
namespace {

class Hierarchy {
 public:
  Hierarchy(Collective collective, BuildSchedule inner, RankInfo info, const Hosts& hosts)
      : info_(info),
        hosts_(hosts),
        has_parts_(has_parts(collective)),
        // A barrier has no data to share out.
        rails_(collective == Collective::barrier ? 1 : hosts.size(hosts.smallest())),
        inner_(inner({host_, hosts.count(), root_host_})) {}

  Schedule all_reduce() {
    const Tree tree = tree_of_leaders();
    run_inner(tree.reduce(steps_), output);
    tree.spread(steps_, output);
    return steps_.finish();
  }

  Schedule reduce_scatter() {
    const std::vector<int> followers = own_followers();
    run_inner(tree_of_leaders().reduce(steps_), followers.empty() ? output : scratch);
    if (some_rank_follows()) steps_.next_round();
    for (const int rank : followers) steps_.copy({rank}, scratch, peer(rank));
    if (!followers.empty()) steps_.copy({info_.rank}, scratch, output);
    if (!leads()) steps_.copy({info_.rank}, own_leader(), output);
    return steps_.finish();
  }

  Schedule all_gather() {
    const std::vector<int> followers = own_followers();
    if (some_rank_follows()) steps_.next_round();
    if (!leads()) steps_.copy({info_.rank}, input, own_leader());
    if (!followers.empty()) steps_.copy({info_.rank}, input, output);
    for (const int rank : followers) steps_.copy({rank}, peer(rank), output);
    run_inner(followers.empty() ? input : output, output);
    tree_of_leaders().spread(steps_, output);
    return steps_.finish();
  }

  Schedule broadcast() {
    const int beside_root = hosts_.size(root_host_) - 1;
    const bool shares_first = host_ == root_host_ && beside_root > 0;
    const Tree tree =
        host_ == root_host_ ? Tree(info_, std::vector(slices_, info_.root)) : tree_of_leaders();
    if (beside_root > 0) host_ == root_host_ ? tree.spread(steps_, input) : tree.skip(steps_);
    if (shares_first && info_.is_root()) steps_.copy({0, slices_}, input, output);
    run_inner(shares_first ? output : input, output);
    if (info_.size - beside_root > hosts_.count()) {
      host_ == root_host_ ? tree.skip(steps_) : tree.spread(steps_, output);
    }
    return steps_.finish();
  }

  Schedule reduce() {
    run_inner(tree_of_leaders().reduce(steps_), info_.is_root() ? output : scratch);
    if (rails_ > 1 || hosts_.ranks(root_host_).front() != info_.root) steps_.next_round();
    if (info_.is_root()) {
      receive_from_leaders();
    } else if (host_ == root_host_ && leads()) {
      steps_.copy(share_of(index_), scratch, peer(info_.root));
    }
    return steps_.finish();
  }

 private:
  bool leads() const { return index_ < rails_; }
  bool some_rank_follows() const { return rails_ * hosts_.count() < info_.size; }
  // Where the data is a part for each rank, the ranks of a host take the rails in turn.
  StepOperand own_leader() const { return peer(here_[index_ % rails_]); }
  std::vector<int> own_followers() const {
    std::vector<int> ranks;
    for (int i = index_ + rails_; leads() && i < std::ssize(here_); i += rails_) {
      ranks.push_back(here_[i]);
    }
    return ranks;
  }

  // Maps slices of the inner schedule to the slices of the whole that this rail carries for them.
  Slices on_rail(int rail, const Slices& inner) const {
    if (!has_parts_) return {inner.first * rails_ + rail, inner.count, inner.stride * rails_};
    std::vector<int> parts;
    parts.reserve(inner.count);
    for (int i = 0; i < inner.count; ++i) {
      const auto ranks = hosts_.ranks(inner.at(i, inner_.slices));
      for (int k = rail; k < std::ssize(ranks); k += rails_) parts.push_back(ranks[k]);
    }
    return Slices::compact(std::move(parts));
  }
  Slices share_of(int rail) const { return on_rail(rail, {0, inner_.slices}); }

  Tree tree_of_leaders() const {
    std::vector<int> owners(slices_);
    for (int rail = 0; rail < rails_; ++rail) {
      const Slices share = share_of(rail);
      for (int i = 0; i < share.count; ++i) owners[share.at(i, slices_)] = here_[rail];
    }
    return {info_, std::move(owners)};
  }

  void receive_from_leaders() {
    for (int turn = 1; turn <= rails_; ++turn) {
      const int rail = (index_ + turn) % rails_;
      if (rail != index_) steps_.copy(share_of(rail), peer(here_[rail]), output);
    }
  }

  // The inner schedule's input and output may be one buffer, since it needs only one value of a
  // slice at a time.
  void run_inner(StepOperand inner_input, StepOperand inner_output) {
    const auto translate = [&](StepOperand& operand) {
      if (operand.is_peer()) {
        operand.peer = hosts_.ranks(operand.peer)[index_];
      } else if (operand.buffer != BufferKind::scratch) {
        operand = operand.buffer == BufferKind::input ? inner_input : inner_output;
      }
    };
    auto step = inner_.steps.begin();
    for (int round = 0; round < inner_.rounds; ++round) {
      steps_.next_round();
      for (; leads() && step != inner_.steps.end() && step->round == round; ++step) {
        // The input of a host with several ranks is a partial result already.
        for (StepOperand& operand : step->sources) {
          operand.partial |=
              step->sources.size() > 1 && operand.is_peer() && hosts_.size(operand.peer) > 1;
        }
        std::ranges::for_each(step->sources, translate);
        std::ranges::for_each(step->destinations, translate);
        const StepOperand from = step->sources.front();
        const StepOperand to = step->destinations.front();
        Slices slices = on_rail(index_, step->slices);
        if (step->sends()) {
          steps_.multicast(std::move(slices), from, std::move(step->destinations));
        } else if (step->sources.size() > 1 || from.buffer != to.buffer) {
          steps_.reduce(std::move(slices), std::move(step->sources), to, step->completes);
        }
      }
    }
  }

  RankInfo info_;
  const Hosts& hosts_;
  bool has_parts_;
  int rails_;
  int host_ = info_.hosts[info_.rank];
  int root_host_ = info_.hosts[info_.root];
  // The ranks of this host, and this rank's place among them.
  std::span<const int> here_ = hosts_.ranks(host_);
  int index_ = static_cast<int>(std::ranges::find(here_, info_.rank) - here_.begin());
  Schedule inner_;
  int slices_ = has_parts_ ? info_.size : rails_ * inner_.slices;
  ScheduleBuilder steps_{slices_};
};

}  // namespace

Schedule hierarchical(Collective collective, BuildSchedule inner, RankInfo info) {
  if (info.hosts.empty()) return inner(info);
  const Hosts hosts(info.hosts);
  if (hosts.count() == 1 || hosts.count() == info.size) return inner(info);
  std::optional<Domains> flat;
  if (info.domains == nullptr) info.domains = &flat.emplace(info.size, info.hosts);
  Hierarchy hierarchy(collective, inner, info, hosts);
  switch (collective) {
    case Collective::reduce_scatter: return hierarchy.reduce_scatter();
    case Collective::all_gather: return hierarchy.all_gather();
    case Collective::broadcast: return hierarchy.broadcast();
    case Collective::reduce: return hierarchy.reduce();
    default: return hierarchy.all_reduce();
  }
}

}  // namespace shoal::detail
