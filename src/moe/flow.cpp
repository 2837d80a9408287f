#include "moe/flow.hpp"

#include <algorithm>
#include <tuple>

namespace shoal::detail {

void Flow::begin() {
  table = nullptr;
  for (int role = 0; role < tree_role_count; ++role) {
    cursors_[role] = {.passes = setting.tree.sources_where(TreeRole(role)).empty() ? 0U : 1U};
  }
}

void Flow::begin(const RoutingTable& routing, std::size_t token_bytes) {
  table = &routing;
  pass_tokens_ =
      std::max<std::size_t>(setting.chunk_bytes / std::max(token_bytes, sizeof(float)), 1);
  next_assignment_ = routing.starts;
  for (int role = 0; role < tree_role_count; ++role) {
    // The source also visits its last tokens if they chose no expert.
    std::size_t tokens = TreeRole(role) == TreeRole::source ? routing.tokens : 0;
    for (const int source : setting.tree.sources_where(TreeRole(role))) {
      const std::size_t end = routing.starts[source + 1];
      if (end == routing.starts[source]) continue;
      tokens = std::max<std::size_t>(tokens, routing.assignments[end - 1].token + 1);
    }
    cursors_[role] = {.passes = (tokens + pass_tokens_ - 1) / pass_tokens_};
  }
}

TokenRange Flow::next_range(TreeRole role, const Cursor& cursor) {
  const int source = setting.tree.sources_where(role)[cursor.position];
  if (table == nullptr) return {role, source, 0, 0, {}};
  const std::size_t end_token = (cursor.pass + 1) * pass_tokens_;
  std::size_t& next = next_assignment_[source];
  const std::size_t first = next;
  while (next < table->starts[source + 1] &&
         static_cast<std::size_t>(table->assignments[next].token) < end_token) {
    ++next;
  }
  return {role, source, end_token - pass_tokens_, end_token,
          std::span(table->assignments).subspan(first, next - first)};
}

bool Flow::advance() {
  bool has_advanced = false;
  for (int role = 0; role < tree_role_count; ++role) {
    Cursor& cursor = cursors_[role];
    if (cursor.pass == cursor.passes) continue;
    const std::size_t sources = setting.tree.sources_where(TreeRole(role)).size();
    for (; cursor.position < sources; ++cursor.position) {
      const bool is_resumed = cursor.blocker != finished;
      if (!is_resumed) cursor.range = next_range(TreeRole(role), cursor);
      cursor.blocker = run(cursor.range, is_resumed);
      if (cursor.blocker != finished) break;
      has_advanced = true;
    }
    if (cursor.position == sources) cursor = {.pass = cursor.pass + 1, .passes = cursor.passes};
  }
  return has_advanced;
}

bool Flow::is_finished() const {
  return std::ranges::all_of(cursors_, [](const Cursor& each) { return each.pass == each.passes; });
}

int Flow::waits_for() const {
  const auto order = [](const Cursor& each) {
    return std::tuple(each.blocker == finished, each.pass, each.range.source);
  };
  return std::ranges::min_element(cursors_, {}, order)->blocker;
}

bool DownwardFlow::is_wanted_by(const TokenRange& range, int rank) const {
  return table == nullptr ||
         std::ranges::find(range.assignments, rank, &Assignment::rank) != range.assignments.end();
}

int DownwardFlow::send(const TokenRange& range, RoleState& state, int host) {
  const RelayTree& tree = setting.tree;
  const Recipients recipients{host, tree.rank()};
  const std::size_t bytes = bytes_for(range, recipients);
  if (bytes == 0) return finished;
  state.peers.clear();
  if (host != tree.own_host()) {
    state.peers.push_back(tree.relay_on(host));
  } else {
    for (const int peer : tree.own_host_ranks()) {
      if (peer != tree.rank() && is_wanted_by(range, peer)) state.peers.push_back(peer);
    }
    if (state.peers.empty()) return finished;
  }
  const auto write_to = [&](std::byte* to) { write(range, state.message, recipients, to); };
  return state.sender.send(setting.channels, RelayTree::hop_to_children(range.role), state.peers,
                           bytes, write_to);
}

int DownwardFlow::run(const TokenRange& range, bool is_resumed) {
  const RelayTree& tree = setting.tree;
  RoleState& state = states_[static_cast<int>(range.role)];
  if (range.role == TreeRole::source) {
    if (!is_resumed) {
      state.message = prepare(range);
      state.hosts_left = tree.host_count();
    }
  } else {
    if (!is_resumed) {
      const bool is_leaf = RelayTree::is_leaf(range.role);
      if (is_leaf && !is_wanted_by(range, tree.rank())) return finished;
      const int parent = tree.parent(range.source);
      const std::size_t bytes = bytes_for(range, {tree.own_host(), parent});
      if (bytes == 0) return finished;
      state.receiver.expect(RelayTree::hop_to_parent(range.role), parent, bytes);
      state.hosts_left = is_leaf ? 0 : 1;
    }
    state.message = state.receiver.poll(setting.channels);
    if (state.message == nullptr) return state.receiver.peer();
  }
  for (; state.hosts_left > 0; --state.hosts_left) {
    const int host = (tree.own_host() + state.hosts_left - 1) % tree.host_count();
    if (const int blocker = send(range, state, host); blocker != finished) return blocker;
  }
  deliver(range, state.message);
  if (range.role != TreeRole::source) state.receiver.release(setting.channels);
  return finished;
}

}  // namespace shoal::detail
