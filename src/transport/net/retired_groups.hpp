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
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "transport/net/connection_manager.hpp"
#include "transport/net/status_snapshot.hpp"

namespace shoal::detail {

// It does no input or output. For one thread at a time.
class RetiredGroups {
 public:
  struct SentCounts {
    int peer;
    MessageCounts messages;
  };

  // The peers that must be sent a `retired` frame, for a group that has grown old.
  struct Notice {
    std::uint64_t group = 0;
    std::vector<int> peers;
  };

  explicit RetiredGroups(const ConnectionManager& connections) : connections_(connections) {}

  // `members` are the remote members, and `sent` lists those that were sent any message.
  Notice add(const ControlBlock& control_block, std::vector<int> members,
             std::vector<SentCounts> sent);
  bool contains(std::uint64_t group) const { return groups_.contains(group); }
  // These three need `contains` to be true of the group.
  StatusSnapshot snapshot_for(std::uint64_t group, int peer) const;
  void note_retired_by(std::uint64_t group, int peer);
  // The warning, if any, for a message that has come after the group's end.
  std::optional<std::string> explain_message(std::uint64_t group, int peer, Signature theirs);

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

  Notice summarise(std::uint64_t group);
  void forget_ended_members();

  const ConnectionManager& connections_;
  std::unordered_map<std::uint64_t, RetiredGroup> groups_;
  std::deque<std::uint64_t> recent_;
  std::size_t next_sweep_ = 0;
};

}  // namespace shoal::detail
