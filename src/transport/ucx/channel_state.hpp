// One end of a channel over UCX: the order of its messages, their credit, and their delivery.
//
// A sender keeps each message until the receiver says that it has arrived whole, so it can send it
// again on a new endpoint. RDMA reads a buffer without its owner's knowledge, so a rendezvous is
// whole only once the sender has confirmed that its buffer stayed valid to the end.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "transport/channel.hpp"
#include "transport/ucx/worker.hpp"

namespace shoal::detail::ucx {

// What a rank's channels share.
struct Buffers {
  BufferPool pool;
  std::atomic<std::uint64_t> copied_bytes{0};
};

// Only `pump` and `discard_descriptors` call UCX. For one thread at a time.
class ChannelState {
 public:
  enum class Verdict : std::uint8_t { done, kept, invalid };

  ChannelState(std::uint64_t group, int peer, int channel_set, Buffers& buffers)
      : group_(group), peer_(peer), channel_set_(channel_set), buffers_(buffers) {}

  int peer() const { return peer_; }

  // These are as in `MessageChannel`.
  bool send(const OutgoingMessage& message);
  bool has_unread_send(bool has_peer_ended) const;
  void post(Signature signature, std::span<const iovec> pieces);
  const ArrivedMessage* peek();
  void take();
  std::optional<Signature> next_signature() const;

  // How many of the peer's messages this end acknowledges, and how many of its own await no answer.
  std::uint64_t acknowledgements_sent() const { return status_.arrived; }
  std::uint64_t acknowledgements_arrived() const {
    return is_withdrawn_ ? UINT64_MAX : first_sent_;
  }

  // `kept` means that the channel now holds the payload's descriptor.
  Verdict on_message(const Header& header, Payload payload);
  void on_finished(const Operation& operation);

  // Whether `pump` has anything to do.
  bool has_work() const {
    return next_submitted_ != next_sent() || owes_status_ || needs_status_ || may_fetch_;
  }
  // Whether a message in either direction still needs the endpoint.
  bool is_busy() const { return !outbox_.empty() || status_.arrived != end_of_inbox(); }
  // Starts the sends and receives that are due. `header` says who sends to whom.
  void pump(Worker& worker, Header header);

  // With no worker, the descriptors are only forgotten.
  void discard_descriptors(Worker* worker);
  // The endpoint is gone, and so are its operations. What has not arrived whole begins again.
  void rewind();
  // From now on, nothing is sent, confirmed or received.
  void withdraw();

 private:
  struct Outgoing {
    Header::Kind kind;
    Signature signature;
    std::size_t bytes;
    Buffer copy;  // Null if `parts` are the user's.
    std::vector<iovec> parts;
    std::size_t parts_in_flight = 0;
    bool was_read = false;  // UCX has read all of it, on this endpoint or an earlier one.
  };
  struct Rendezvous {
    Header header;
    Payload payload;
  };
  struct Incoming {
    Header::Kind kind = Header::Kind::status;  // Until the first of its headers comes.
    ArrivedMessage message;
    Buffer buffer;
    std::vector<Rendezvous> unfetched;
    std::size_t announced_bytes = 0;
    std::size_t received_bytes = 0;

    bool is_announced() const { return kind != Header::Kind::status; }
  };

  std::uint64_t next_sent() const { return first_sent_ + outbox_.size(); }
  std::uint64_t end_of_inbox() const { return next_taken_ + inbox_.size(); }
  void on_status(const ChannelStatus& status);
  Incoming* admit(const Header& header, std::size_t bytes);
  std::span<const iovec> destination(Incoming& incoming, const Header& header, std::size_t bytes);
  void fetch(Worker& worker);
  void advance_outbox();
  void advance_inbox();
  void drop_incomplete();

  std::uint64_t group_;
  int peer_;
  int channel_set_;
  Buffers& buffers_;
  bool is_withdrawn_ = false;

  ChannelStatus status_;
  ChannelStatus peer_status_;
  bool owes_status_ = false;
  bool needs_status_ = false;

  std::deque<Outgoing> outbox_;
  std::uint64_t first_sent_ = 0;  // The sequence number of the outbox's first message.
  std::uint64_t next_submitted_ = 0;
  std::uint64_t credit_sent_ = 0;

  std::deque<Incoming> inbox_;  // In sequence, with gaps, since active messages keep no order.
  std::uint64_t next_taken_ = 0;
  std::uint64_t credit_held_ = 0;
  std::uint64_t credit_reported_ = 0;
  bool may_fetch_ = false;
  bool is_next_wanted_ = false;  // The next message has been posted or peeked.
  Signature posted_signature_{};
  std::vector<iovec> posted_;
  std::vector<iovec> destination_;
};

}  // namespace shoal::detail::ucx
