// Moves slices between their owners and all the ranks of a host, one tier of domains in a round.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "schedule/domains.hpp"
#include "schedule/schedule.hpp"

namespace shoal::detail {

// Each slice has a leader in every domain. In the host that is its owner. A domain's leader also
// leads the child that holds it, and in each other child the rank at the same place does. So a
// slice enters or leaves a domain once, and the ranks of a domain share that work. In a host with
// no levels and few ranks, this is mesh.
class Tree {
 public:
  // `owners` gives, for each slice, a rank of this rank's host.
  Tree(RankInfo info, std::vector<int> owners);

  // Copies each slice from its owner's `own` to the output of the others.
  void spread(ScheduleBuilder& steps, StepOperand own) const;
  // Reduces the host's inputs at the owners, in no particular order. If that completes a reduction,
  // it goes to the output. Returns where the owners then hold it.
  StepOperand reduce(ScheduleBuilder& steps) const;
  // For one slice in one host: brings the owner every input unreduced, and has it reduce them in
  // rank order to its output. The leaders collect them in a schedule that `gathers`.
  void gather_and_reduce(ScheduleBuilder& steps) const;
  // For a host whose ranks sit a stage out.
  void skip(ScheduleBuilder& steps) const;

 private:
  // This rank's part in one tier.
  struct Role {
    std::vector<int> led;  // The slices that it leads in its domain.
    // The domain's children, and in each the leader of those slices.
    std::vector<std::span<const int>> children;
    std::vector<int> child_leaders;
    // The further slices that it leads in its child, by their leader in the domain.
    std::map<int, std::vector<int>> led_for;
  };

  // Each rank starts at another peer, so that none is everybody's first.
  template <class Visit>
  void for_each_leader(const Role& role, Visit visit) const;

  RankInfo info_;
  const Domains& domains_;
  std::vector<Role> roles_;  // By tier, for all but the last.
};

}  // namespace shoal::detail
