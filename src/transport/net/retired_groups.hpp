// The groups that a rank has destroyed, so that it can tell a member that is late for a group from
// one that is early.
//
// The most recent groups keep their whole last snapshot. An older one keeps a summary, until each
// remote member has destroyed it too or has gone. To learn that, a rank sends a `retired` frame
// when a group grows old, and a member that has destroyed it answers with `retired_ack`. A member
// that has not says nothing, since it will send its own `retired` later.
#pragma once

#include <deque>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "transport/net/connection_manager.hpp"
#include "transport/net/frame.hpp"
#include "transport/shm/control_block.hpp"

namespace shoal::detail {

class RetiredGroups {
 public:
  struct SentCounts {
    int peer;
    MessageCounts messages;
  };

  explicit RetiredGroups(ConnectionManager& connections) : connections_(connections) {}

  // `members` are the remote members, and `sent` lists those that were sent any message.
  void add(const ControlBlock& control_block, std::vector<int> members,
           std::vector<SentCounts> sent);
  bool contains(std::uint64_t group) const { return groups_.contains(group); }
  // Both need `contains` to be true of the group. `on_frame` takes any frame but a probe.
  StatusSnapshot snapshot_for(std::uint64_t group, int peer) const;
  void on_frame(int peer, const Frame& frame);

 private:
  struct RecentDetails {
    StatusSnapshot snapshot;
    std::string name;
    bool warned = false;
  };
  struct RetiredGroup {
    std::uint64_t order;
    std::uint64_t started;
    std::uint64_t finished;
    std::vector<SentCounts> sent;
    std::vector<int> awaited;  // The members that may still ask.
    bool has_unnotified_members = false;
    std::unique_ptr<RecentDetails> details;  // Null once the group is old.

    bool is_needed() const { return details || has_unnotified_members || !awaited.empty(); }
  };

  void summarise(std::uint64_t group);
  void forget_ended_members();
  static void warn_if_mismatched(RecentDetails& details, int peer, Signature theirs);

  ConnectionManager& connections_;
  std::unordered_map<std::uint64_t, RetiredGroup> groups_;
  std::deque<std::uint64_t> recent_;
  std::size_t next_sweep_ = 0;
};

}  // namespace shoal::detail
