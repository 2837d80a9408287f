// The schedule of a routed call: data that moves down or up every source's tree. A routing gives
// its steps, and a subclass's hooks give the payloads.
//
// It runs in passes, each over one range of every source's tokens. A rank's roles advance apart,
// but each goes by pass and then by source, and has channels of its own. So all ranks that the
// earliest unfinished pass needs are working on it, and no flow can deadlock.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include "kernels/kernels.hpp"
#include "moe/messages.hpp"
#include "moe/relay_tree.hpp"
#include "moe/routing_table.hpp"

namespace shoal::detail {

struct MoeSetting {
  RowChannels& channels;
  const RelayTree& tree;
  const Kernels& kernels;
  std::uint64_t owner;      // Tells this rank of this group from all others in the process.
  std::size_t chunk_bytes;  // The best length for a message. Equal on all ranks.
};

// One source's share of a pass.
struct TokenRange {
  TreeRole role;
  int source;
  std::size_t first_token;
  std::size_t end_token;  // It may lie beyond the source's last.
  std::span<const Assignment> assignments;
};

class Flow {
 public:
  explicit Flow(const MoeSetting& setting) : setting(setting) {}
  virtual ~Flow() = default;

  // Takes one step in each role that can. False if none could.
  bool advance();
  bool is_finished() const;
  // After `advance` has returned false: the peer that the earliest step waits for.
  int waits_for() const;

 protected:
  static constexpr int finished = RowChannels::sent;

  // One pass, with no assignments, for every source.
  void begin();
  // Passes of about one chunk, if each token takes `token_bytes`.
  void begin(const RoutingTable& routing, std::size_t token_bytes);
  // Returns `finished`, or a peer to wait for before the call is repeated with `is_resumed`.
  virtual int run(const TokenRange& range, bool is_resumed) = 0;

  std::size_t index_of(const Assignment& assignment) const {
    return &assignment - table->assignments.data();
  }

  const MoeSetting setting;
  const RoutingTable* table = nullptr;

 private:
  struct Cursor {
    std::size_t pass = 0;
    std::size_t passes = 0;
    std::size_t position = 0;  // Among the role's sources.
    int blocker = finished;
    TokenRange range{};
  };

  TokenRange next_range(TreeRole role, const Cursor& cursor);

  std::size_t pass_tokens_ = 1;
  std::array<Cursor, tree_role_count> cursors_;
  std::vector<std::size_t> next_assignment_;  // By source.
};

// From the sources to the ranks that their assignments name, or without a routing to all.
class DownwardFlow : public Flow {
 public:
  using Flow::Flow;

 protected:
  // A message of no bytes is not sent.
  virtual std::size_t bytes_for(const TokenRange& range, Recipients recipients) const = 0;
  // Comes first on the source, and gives what the other two hooks get in place of a message.
  virtual const std::byte* prepare(const TokenRange& /*range*/) { return nullptr; }
  virtual void write(const TokenRange& range, const std::byte* message, Recipients recipients,
                     std::byte* to) = 0;
  virtual void deliver(const TokenRange& range, const std::byte* message) = 0;

 private:
  struct RoleState {
    MessageReceiver receiver;
    MessageSender sender;
    const std::byte* message = nullptr;
    int hosts_left = 0;  // To send to. This rank's own comes last.
    std::vector<int> peers;
  };

  int run(const TokenRange& range, bool is_resumed) final;
  bool is_wanted_by(const TokenRange& range, int rank) const;
  int send(const TokenRange& range, RoleState& state, int host);

  std::array<RoleState, tree_role_count> states_;
};

}  // namespace shoal::detail
