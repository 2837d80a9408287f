// Why a call cannot go on, worked out from the members' posts. None of it is on the call path.
#pragma once

#include <optional>
#include <string>

#include "engine/execute/collective_runner.hpp"
#include "engine/p2p/point_to_point.hpp"
#include "support/clock.hpp"
#include "transport/group_transport.hpp"

namespace shoal::detail {

class Diagnosis {
 public:
  // Of this transfer, or else of the collective that we are in, if any.
  // `awaited` may be `no_peer` in a collective, or `any_source` in a receive.
  explicit Diagnosis(GroupTransport& transport, std::optional<PointToPoint::Pending> transfer = {},
                     int awaited = no_peer)
      : transport_(transport),
        call_log_(transport.control_block().call_log),
        transfer_(transfer),
        awaited_(awaited) {}

  // An error, if the call could complete only on what has already been sent.
  std::optional<Error> find_fault() const;
  // For a receive from any source: an error, if this rank has died or failed.
  std::optional<Error> find_casualty(int rank) const;
  // The earliest recent collective on which some member differs from us.
  std::optional<Error> find_mismatch() const;

  // Likewise, from a message of another host that no call has taken.
  std::optional<Error> find_unread() const;

  // May wait a moment for a remote peer's history.
  Error explain(const SignatureMismatch& disagreement) const;
  Error explain(PeerFailed /*broken*/) const;
  Error timeout(Seconds limit) const;
  // As `all_reduce #12 on "world": <cause>`.
  Error error(ErrorCode code, const std::string& cause) const;
  std::string name_of(int rank) const;
  // Whether that rank will take no further message of this group.
  bool has_gone(int rank) const;

 private:
  bool in_collective() const { return !transfer_ && call_log_.in_call(); }
  Liveness liveness_of(int rank) const { return transport_.liveness_of(rank); }
  bool has_closed(int rank) const;
  bool is_needed(int rank) const;
  bool went_before_the_barrier(int rank) const;
  std::string title() const;
  Error death_of(int rank) const;
  std::optional<Error> find_death() const;
  std::optional<Error> find_failure() const;
  std::optional<Error> find_other_order() const;
  std::optional<Error> find_departure() const;
  std::optional<Error> find_call_marked(int peer, Signature theirs) const;
  std::optional<Error> ask_for_mismatch(int peer) const;
  Error mismatch(std::uint64_t number, int peer, Signature theirs, Signature ours) const;

  GroupTransport& transport_;
  const CallLog& call_log_;
  std::optional<PointToPoint::Pending> transfer_;
  int awaited_;
};

}  // namespace shoal::detail
