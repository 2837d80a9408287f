// Works out from the members' control blocks why a call cannot go on, and words the error. None of
// it is on the call path.
#pragma once

#include <fmt/core.h>

#include <optional>
#include <string>

#include "engine/p2p/point_to_point.hpp"
#include "support/clock.hpp"
#include "transport/group_transport.hpp"

namespace shoal::detail {

class Diagnosis {
 public:
  // Diagnoses `transfer`, or else the current collective, if any. `awaited` may be `no_peer` in a
  // collective, or `any_source` in a receive.
  explicit Diagnosis(GroupTransport& transport, std::optional<PointToPoint::Pending> transfer = {},
                     int awaited = no_peer)
      : transport_(transport),
        call_log_(transport.control_block().call_log),
        transfer_(transfer),
        awaited_(awaited) {}

  // The fault, if any, that keeps a needed peer from sending more. What it has sent may be enough.
  std::optional<Error> find_fault() const;
  // For a receive from any source: an error, if that rank has died or failed.
  std::optional<Error> find_peer_error(int rank) const;
  // For a group that closes: a mismatch that our calls never met, as they had nothing to wait for.
  std::optional<Error> find_unseen_mismatch() const;

  // May wait a moment for a remote peer's call log.
  Error explain(const SignatureMismatch& differing) const;
  Error explain_peer_failure() const;
  Error timeout(Seconds limit) const;
  // As `all_reduce #12 on "world": <cause>`.
  template <class... Args>
  Error error(ErrorCode code, fmt::format_string<const Args&...> cause, const Args&... args) const {
    return {code, title() + ": " + fmt::vformat(cause, fmt::make_format_args(args...))};
  }
  std::string name_of(int rank) const;
  std::string own_name() const { return name_of(transport_.rank()); }
  // Whether that rank will take no further message of this group.
  bool has_gone(int rank) const;

 private:
  bool in_collective() const { return !transfer_ && call_log_.in_call(); }
  Liveness liveness_of(int rank) const { return transport_.liveness_of(rank); }
  bool has_failed(int rank) const;
  bool has_destroyed(int rank) const;
  bool has_closed(int rank) const;
  bool is_needed(int rank) const;
  bool went_before_the_barrier(int rank) const;
  std::string title() const;
  Error death_of(int rank) const;
  std::optional<Error> find_mismatch() const;
  std::optional<Error> find_death() const;
  std::optional<Error> find_failure() const;
  std::optional<Error> find_order_mismatch() const;
  std::optional<Error> find_departure() const;
  std::optional<Error> find_call_by_hash(int peer, Signature theirs) const;
  std::optional<Error> probe_for_mismatch(int peer) const;
  Error mismatch(std::uint64_t number, int peer, Signature theirs, Signature ours) const;

  GroupTransport& transport_;
  const CallLog& call_log_;
  std::optional<PointToPoint::Pending> transfer_;
  int awaited_;
};

}  // namespace shoal::detail
