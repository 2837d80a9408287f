// A group's sends and receives, which the engine calls transfers. channels.hpp has their protocol.
#pragma once

#include <cstdint>
#include <exception>
#include <optional>
#include <vector>

#include "engine/diagnose/stall_timer.hpp"
#include "engine/p2p/receiver.hpp"
#include "engine/p2p/sender.hpp"

namespace shoal::detail {

// A `peer` may be `any_source`, but not a `rank`. No method waits. For one thread at a time.
class PointToPoint {
 public:
  PointToPoint(GroupTransport& transport, const Kernels& kernels);

  // These two throw as `CollectiveRunner` does. The request is open by then, so `fail` ends it.
  void add(Request& request, CompletionList& completions);
  // Returns whether anything progressed.
  bool advance(CompletionList& completions);
  // Until a request ends, `advance` drains every peer's channel, even with no receive open. The
  // peer that this rank waits for may be held up by a third whose channel to this rank is full.
  void note_stall() { is_stalled_ = true; }
  // Ends every request. Nothing may be added or advanced afterwards.
  void fail(CompletionList& completions, const std::exception_ptr& error);

  // Ends an open request, unless it has been matched and is under way.
  bool cancel(Request& request, const std::exception_ptr& error, CompletionList& completions);
  void cancel_all(int peer, const std::exception_ptr& error, CompletionList& completions);
  // Whether a thread waits for a request with that peer.
  bool is_awaited(int peer) const { return awaited_with(peer) != nullptr; }

  bool has_requests() const { return channels_.open_count() != 0; }
  // True also while a peer is owed a withdrawal or credit, for which its channel had no room.
  bool busy() const { return has_requests() || sender_.owes_any() || receiver_.owes_any(); }
  bool owes(int rank) const { return sender_.owes(rank) || receiver_.owes(rank); }
  // Drops what is owed to a rank that has gone.
  void forget(int rank);

  // An unfinished transfer, and the rank that it needs.
  struct Pending {
    Signature signature;
    int peer;
  };
  static Pending describe(const Request& request) { return {header_of(request), request.peer}; }
  std::optional<Pending> first_pending() const;
  // The first for which a thread waits.
  std::optional<Pending> first_awaited() const;
  std::optional<Pending> pending_on(int peer) const;
  std::uint64_t steps_with(int peer) const { return channels_.steps_with(peer); }
  StallTimer& stall_with(int peer) { return stalls_[peer + 1]; }

 private:
  const Request* awaited_with(int peer) const;

  TransferChannels channels_;
  Sender sender_;
  Receiver receiver_;
  std::vector<StallTimer> stalls_;
  bool is_stalled_ = false;
};

}  // namespace shoal::detail
