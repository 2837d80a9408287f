#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <optional>
#include <vector>

#include "engine/stall.hpp"
#include "engine/task.hpp"
#include "kernels/kernels.hpp"
#include "transport/lane.hpp"

namespace shoal::detail {

// A group's sends and receives. A message stays with its sender until a receive wants it. It is set
// aside in the receiver's memory only where leaving it could block the job.
class Transfers {
 public:
  Transfers(Mailbox& mailbox, const Kernels& kernels);

  void add(Request& request);
  // Moves what it can without waiting, and says whether anything moved. Throws as `Operation` does.
  bool advance(Endings& endings);
  void fail(Endings& endings, const std::exception_ptr& error);

  bool busy() const { return !sends_.empty() || !receives_.empty() || !arriving_.empty(); }
  std::uint64_t steps_taken() const { return steps_taken_; }

  // An unfinished transfer, and the rank that it needs. That may be `any_source`, here and below.
  struct Pending {
    Signature signature;
    int peer;
  };
  // While busy.
  Pending first_pending() const;
  std::optional<Pending> pending_on(int rank) const;
  std::uint64_t steps_with(int rank) const {
    return rank == any_source ? steps_taken_ : peers_[rank].steps;
  }
  Stall& stall_with(int rank) { return rank == any_source ? stall_ : peers_[rank].stall; }

 private:
  struct Aside {
    int peer;
    Signature signature;
    std::vector<std::byte> data;  // As much as has come.
  };
  struct Peer {
    const Request* sending = nullptr;
    std::size_t sent = 0;
    bool all_posted = false;

    int receives = 0;  // Unmatched, and for this peer by name.
    // The message on its way in goes to one of these.
    Request* receiving = nullptr;
    Aside* aside = nullptr;
    std::size_t received = 0;

    std::uint64_t steps = 0;
    Stall stall;
  };

  template <class Wanted>
  std::optional<Pending> find(Wanted wanted) const;
  std::size_t chunk_for(int rank) const;
  bool send_chunk(const Request& request, std::size_t position, std::size_t length);
  bool push(const Request& request);
  void pull(int rank, Endings& endings);
  bool wants(int rank) const;
  void count_step(Peer& peer) {
    ++peer.steps;
    ++steps_taken_;
  }
  void route(int rank, Signature signature);
  void take_from_asides(Endings& endings);
  Request* match(int rank, Signature signature);
  int& waiting_receives(const Request& request);
  void finish(Request& request, int rank, Endings& endings);

  Mailbox& mailbox_;
  const Kernels& kernels_;
  Lane lane_;
  std::vector<Peer> peers_;
  RequestList sends_;
  RequestList receives_;  // Unmatched.
  RequestList arriving_;  // Matched.
  int receives_from_any_ = 0;
  bool has_new_receives_ = false;
  int first_served_ = 0;
  std::list<Aside> asides_;
  std::size_t aside_bytes_ = 0;
  bool small_send_is_stuck_ = false;
  std::uint64_t steps_taken_ = 0;
  Stall stall_;
};

}  // namespace shoal::detail
