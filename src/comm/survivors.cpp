#include "comm/survivors.hpp"

namespace shoal::detail {

std::vector<int> survivors_of(const Membership& group) {
  const Context& context = group.context;
  std::vector<int> survivors = group.world_ranks;
  if (Exchange* exchange = context.exchange()) {
    std::vector<int> remote = survivors;
    std::erase_if(remote, [&](int rank) { return context.station.segment().is_here(rank); });
    exchange->survey(remote, deadline_after(group.settings.timeout));
  }
  std::erase_if(survivors, [&](int rank) { return context.life_of(rank) != Life::alive; });
  return survivors;
}

}  // namespace shoal::detail
