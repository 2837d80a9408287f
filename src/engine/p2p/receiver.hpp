// The receiving half of a group's point-to-point calls. It matches messages with receives by
// source and tag, and keeps the messages that come before their receives.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <tuple>
#include <utility>
#include <vector>

#include "engine/p2p/channels.hpp"

namespace shoal::detail {

// No method waits, or takes longer than the logarithm of the number of open receives and messages.
// A message of another type or count than its receive's throws `SignatureMismatch`.
class Receiver {
 public:
  explicit Receiver(TransferChannels& channels);

  void add(Request& request, CompletionList& completions);
  // Messages stay in the channel, which saves a copy, unless a receive is open or `drains` is set.
  void advance(int rank, bool drains, CompletionList& completions);
  // Forgets a receive that is `queued`. The caller ends it.
  void withdraw(Request& request);

  // Where a receive from any source should look first, so that it starves no peer.
  int first_served() const { return first_served_; }
  // Whether a peer has yet to get its credit back.
  bool owes(int rank) const { return peers_[rank].is_owed; }
  bool owes_any() const { return owed_count_ != 0; }
  // Drops what is owed to a rank that has gone.
  void forget(int rank);

 private:
  struct UnexpectedMessage {
    Signature header;
    std::vector<std::byte> data;  // As much as has come. Nothing for an offer.
  };
  struct MatchedOffer {
    Request* request;
    Signature header;
  };
  struct RecvState {
    std::size_t receives = 0;  // Those that are unmatched, and name this peer.
    RequestList matched;       // Receives whose offers have yet to be accepted.
    RequestList accepted;      // Their payloads come in this order.
    // The eager message that is partly here goes to one of these.
    Request* receiving = nullptr;
    UnexpectedMessage* buffering = nullptr;
    std::uint64_t messages = 0;
    std::uint64_t credit_freed = 0;
    std::uint64_t credit_returned = 0;
    bool is_owed = false;
  };

  void post(Request& request, CompletionList& completions);
  Request* take_receive(int rank, int tag);
  void match(Request& request, int rank, Signature header, std::uint64_t number);
  void begin_message(int rank, Signature header);
  Request* set_receiving(RecvState& peer, Request* request);
  void take_eager(int rank, CompletionList& completions);
  void post_destination(int rank);
  void take_payload(int rank, CompletionList& completions);
  bool take_into(Request& request);
  void drop_message(int rank, Signature withdrawal, CompletionList& completions);
  Request* unmatch(int rank, std::uint64_t number);
  bool is_overtaken(const Request& request) const;
  void free_credit(int rank, std::size_t bytes);
  void reply(int rank);
  std::size_t& receives_from(int source) {
    return source == any_source ? receives_from_any_ : peers_[source].receives;
  }

  TransferChannels& channels_;
  std::vector<RecvState> peers_;
  // Both by tag, source, and then the receive's order or the message's number.
  using Key = std::tuple<int, int, std::uint64_t>;
  std::pmr::map<Key, Request*> unmatched_;
  std::pmr::map<Key, UnexpectedMessage> unexpected_;
  // By source and number: the offers that have a receive, until their payload begins.
  std::pmr::map<std::pair<int, std::uint64_t>, MatchedOffer> offers_;
  int eager_matches_ = 0;  // Peers that have a `receiving`.
  // By tag and source: the order of the latest receive that has matched. It is kept only while a
  // matched message could still be withdrawn, which `is_overtaken` then has to judge.
  std::pmr::map<std::pair<int, int>, std::uint64_t> latest_matches_;
  std::size_t receives_from_any_ = 0;
  std::uint64_t receive_count_ = 0;
  std::size_t owed_count_ = 0;
  int first_served_ = 0;
};

}  // namespace shoal::detail
