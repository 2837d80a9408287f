// The groups that a rank has destroyed, so that it can tell a late member from an early one.
//
// The most recent keep their whole last report. An older one keeps a summary, until each remote
// member has destroyed it too or has gone. To learn that, a rank sends a `retired` frame when a
// group grows old, and a member that has destroyed it answers with `retired_too`. A member that has
// not says nothing, since it will send its own frame later.
#pragma once

#include <deque>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "transport/net/frame.hpp"
#include "transport/net/switchboard.hpp"
#include "transport/shm/control_block.hpp"

namespace shoal::detail {

class RetiredGroups {
 public:
  struct Sent {
    int peer;
    MessageCounts messages;
  };

  explicit RetiredGroups(Switchboard& switchboard) : switchboard_(switchboard) {}

  // `members` are the remote ones, and `sent` lists those that got any message.
  void add(const ControlBlock& control_block, std::vector<int> members, std::vector<Sent> sent);
  bool contains(std::uint64_t group) const { return groups_.contains(group); }
  // Of a group that it contains.
  Report report_for(std::uint64_t group, int peer) const;
  // Any frame but a probe, about a group that it contains.
  void take_in(int peer, const Frame& frame);

 private:
  struct Details {
    Report report;
    std::string name;
    bool warned = false;
  };
  struct Record {
    std::uint64_t order;
    std::uint64_t started;
    std::uint64_t finished;
    std::vector<Sent> sent;
    std::vector<int> awaited;  // The members that may still ask.
    bool awaits_untold = false;
    std::unique_ptr<Details> details;  // While it is recent.

    bool is_needed() const { return details || awaits_untold || !awaited.empty(); }
  };

  void summarise(std::uint64_t group);
  void forget_ended_members();
  static void warn_if_mismatched(Details& details, int peer, Signature theirs);

  Switchboard& switchboard_;
  std::unordered_map<std::uint64_t, Record> groups_;
  std::deque<std::uint64_t> recent_;
  std::size_t next_sweep_ = 0;
};

}  // namespace shoal::detail
