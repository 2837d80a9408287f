// Why a call cannot go on, worked out from the members' posts. None of it is on the call path.
#pragma once

#include <optional>
#include <string>

#include "base/settings.hpp"
#include "engine/operation.hpp"
#include "engine/transfers.hpp"
#include "transport/shm/mailbox.hpp"

namespace shoal::detail {

class Diagnosis {
 public:
  // `transfers` may be null.
  Diagnosis(Mailbox& mailbox, const Transfers* transfers)
      : mailbox_(mailbox),
        history_(mailbox.post().history),
        transfers_(transfers != nullptr && transfers->busy() ? transfers : nullptr) {}

  // An error, if the calls that we are in could complete only on what has already been sent.
  // The peer that the collective waits for may be `nobody`.
  std::optional<Error> find_fault(int waits_for) const;
  // The earliest recent collective on which some member differs from us.
  std::optional<Error> find_mismatch() const;

  Error explain(const Disagreement& disagreement) const;
  Error explain(Broken /*broken*/) const;
  Error timeout(Seconds limit, bool in_collective, int waits_for) const;
  // As `all_reduce #12 on "world": <cause>`.
  Error error(ErrorCode code, const std::string& cause) const;
  std::string name_of(int rank) const;

 private:
  bool in_collective() const { return history_.started() > history_.finished(); }
  Life life_of(int rank) const { return mailbox_.segment().life_of(mailbox_.world_rank(rank)); }
  bool has_closed(int rank) const;
  bool is_needed(int rank, bool died) const;
  std::string title(bool collective) const;
  std::optional<Error> find_death() const;
  std::optional<Error> find_failure() const;
  std::optional<Error> find_other_order() const;
  std::optional<Error> find_departure() const;
  Error mismatch(std::uint64_t number, int peer, Signature theirs, Signature ours) const;

  Mailbox& mailbox_;
  const History& history_;
  const Transfers* transfers_;  // Null if none is unfinished.
};

}  // namespace shoal::detail
