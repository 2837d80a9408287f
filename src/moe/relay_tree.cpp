#include "moe/relay_tree.hpp"

#include <algorithm>
#include <utility>

namespace shoal::detail {

RelayTree::RelayTree(int rank, std::vector<int> hosts)
    : rank_(rank), host_of_(std::move(hosts)), hosts_(host_of_), parents_(host_of_.size()) {
  // The nth ranks of two hosts relay for each other, so the ranks of a host share that work.
  const auto relay_for = [&](int source, int host) {
    const auto beside = hosts_.ranks(host_of_[source]);
    const auto position = std::ranges::lower_bound(beside, source) - beside.begin();
    return hosts_.ranks(host)[position % hosts_.size(host)];
  };
  for (int host = 0; host < hosts_.count(); ++host) relays_.push_back(relay_for(rank_, host));
  for (int source = 0; source < size(); ++source) {
    const int relay = relay_for(source, own_host());
    const TreeRole role = source == rank_   ? TreeRole::source
                          : relay == rank_  ? TreeRole::relay
                          : relay == source ? TreeRole::leaf_of_source
                                            : TreeRole::leaf_of_relay;
    sources_.at(static_cast<int>(role)).push_back(source);
    parents_[source] = role == TreeRole::relay ? source : relay;
  }
}

}  // namespace shoal::detail
