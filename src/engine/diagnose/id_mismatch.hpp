// Notices that the members of a subgroup gave it different ids or names, and so made different
// groups.
//
// Making a subgroup sends nothing, so a missing member may only be late, or make its subgroups in
// another order. It is taken for a mistake only if that member is itself blocked in a sibling, a
// subgroup of the same parent and ranks, which this rank has not made, and the waits form a cycle.
// Another thread could still break that cycle, so groups that give no id are never failed.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "engine/diagnose/teardown.hpp"
#include "support/clock.hpp"
#include "transport/group_transport.hpp"

namespace shoal::detail {

// How a subgroup was asked for.
struct GroupOrigin {
  std::uint64_t family = 0;  // The same for all siblings.
  std::uint64_t key = 0;     // The same for those that also have one name and `given_id`.
  std::uint64_t given_id = 0;
  // If `group` is the id of this rank's next group of that key, uses it up and returns true.
  std::function<bool(std::uint64_t key, std::uint64_t group)> claim;
};

// Used under the group's lock.
class IdMismatchDetector {
 public:
  // A group that another member made in place of this one.
  struct Sibling {
    int rank;
    std::uint64_t group;
    std::uint64_t given_id;
    std::string name;
  };

  // `creator` identifies the thread that made the group.
  IdMismatchDetector(GroupTransport& transport, TeardownState& notices, GroupOrigin origin,
                     const void* creator);

  // These tell the job of a group that lacks members: that it has calls, or has failed of a
  // mismatch.
  void note_calls();
  void note_mismatch();
  // For a `thread` that has `waited` for the `awaited` rank, which is negative for no single one.
  // Returns nothing unless there is a mismatch. This rank can then no longer make the groups it
  // returns.
  std::vector<Sibling> inspect_wait(Clock::time_point now, Clock::duration waited, int awaited,
                                    const void* thread);
  // The cause, for an error.
  std::string describe(const std::vector<Sibling>& siblings) const;

 private:
  enum class State : std::uint64_t { has_calls, blocked, failed };
  // What a `lacks_members` notice holds in place of its exempted ranks.
  struct Details {
    std::uint64_t family;
    std::uint64_t key;
    std::uint64_t given_id;
    std::uint64_t creator;
    State state;
    std::int64_t awaited;  // A rank of the job, or -1.
    std::array<char, 80> name;
  };
  struct SeenNotice {
    std::uint64_t number = 0;
    Clock::time_point time;
    bool was_renewed = false;  // It came soon after another.
  };

  bool lacks_members();
  void publish(State state, int awaited = -1);
  std::optional<Details> details_of(int rank) const;
  bool is_deadlocked(Clock::time_point now, int awaited, const void* thread);
  bool is_renewed(Clock::time_point now, int rank);
  void claim_sibling_of(int rank, std::vector<Sibling>& claimed);

  GroupTransport& transport_;
  TeardownState& notices_;
  GroupOrigin origin_;
  const void* creator_;
  int first_missing_ = 0;
  std::map<int, SeenNotice> last_blocked_;  // By rank.
};

}  // namespace shoal::detail
