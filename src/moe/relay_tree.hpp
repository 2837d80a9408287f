// The paths between a token's rank, its source, and all other ranks. Each source is the root of a
// tree. Its children are the ranks of its host, and one relay on each other host. A relay's
// children are the other ranks of that host. So a token enters a host once.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "moe/messages.hpp"
#include "schedule/hosts.hpp"

namespace shoal::detail {

// What a rank is in one source's tree.
enum class TreeRole : std::uint8_t { source, relay, leaf_of_source, leaf_of_relay };
inline constexpr int tree_role_count = 4;

// The ranks that one message serves: those of a host, less the one that sends it.
struct Recipients {
  int host;
  int sender;
};

// One rank's place in all the trees.
class RelayTree {
 public:
  // `hosts` gives each rank's host, counted from 0 in the order of their lowest ranks.
  RelayTree(int rank, std::vector<int> hosts);

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(host_of_.size()); }
  int host_count() const { return hosts_.count(); }
  int host_of(int rank) const { return host_of_[rank]; }
  int own_host() const { return host_of_[rank_]; }
  std::span<const int> own_host_ranks() const { return hosts_.ranks(own_host()); }
  bool includes(Recipients recipients, int rank) const {
    return host_of_[rank] == recipients.host && rank != recipients.sender;
  }

  // In rank order.
  std::span<const int> sources_where(TreeRole role) const {
    return sources_[static_cast<int>(role)];
  }
  // In the tree of `source`, which is another rank.
  int parent(int source) const { return parents_[source]; }
  // For this rank's own tokens.
  int relay_on(int host) const { return relays_[host]; }
  // The child through which this rank reaches `rank`, or itself.
  int next_hop(int rank) const {
    return host_of_[rank] == own_host() ? rank : relays_[host_of_[rank]];
  }

  static bool is_leaf(TreeRole role) { return role >= TreeRole::leaf_of_source; }
  static Hop hop_to_parent(TreeRole role) {
    return role == TreeRole::leaf_of_relay ? Hop::second : Hop::first;
  }
  static Hop hop_to_children(TreeRole role) {
    return role == TreeRole::relay ? Hop::second : Hop::first;
  }

 private:
  int rank_;
  std::vector<int> host_of_;
  Hosts hosts_;
  std::vector<int> parents_;
  std::vector<int> relays_;
  std::array<std::vector<int>, tree_role_count> sources_;
};

}  // namespace shoal::detail
