// The sending half of a group's point-to-point calls: a queue for each peer.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <utility>
#include <vector>

#include "engine/p2p/channels.hpp"

namespace shoal::detail {

// No method waits, or takes longer than the logarithm of the number of open sends.
class Sender {
 public:
  explicit Sender(TransferChannels& channels);

  void add(Request& request);
  // False if the channel to that peer is full, so that a message cannot even be announced.
  bool advance(int rank, CompletionList& completions);
  // Forgets a send that is not `moving`. The caller ends it.
  void withdraw(Request& request);

  // Whether a peer has yet to be told of a withdrawal.
  bool owes(int rank) const { return !peers_[rank].withdrawals.empty(); }
  bool owes_any() const { return withdrawal_count_ != 0; }
  // Drops what is owed to a rank that has gone.
  void forget(int rank);

 private:
  struct SendState {
    RequestList queued;    // Only the first may have begun.
    RequestList accepted;  // Their payloads go in this order.
    std::list<Signature> withdrawals;
    std::size_t offers = 0;  // How many await their acceptance.
    std::uint64_t messages = 0;
    std::uint64_t credit_used = 0;
    std::uint64_t credit_returned = 0;
  };
  enum class Outcome : std::uint8_t { moved, no_room, nothing_to_do };

  Outcome step(int rank, CompletionList& completions);
  Outcome begin(Request& request);
  Outcome send_next(Request& request, RequestList& list, FragmentKind kind,
                    CompletionList& completions);
  bool post_fragment(Request& request, FragmentKind kind);
  bool may_send_eagerly(const Request& request);
  void read_replies(int rank);

  TransferChannels& channels_;
  std::vector<SendState> peers_;
  std::pmr::map<std::pair<int, std::uint64_t>, Request*> offered_;  // By peer and number.
  std::size_t withdrawal_count_ = 0;
};

}  // namespace shoal::detail
