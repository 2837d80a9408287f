// The messages of one group's channel set to and from one peer, over the rank's TCP connections.
//
// Each channel has its own credit, and a receiver buffers whatever that covers, so a stalled group
// blocks no connection. A payload whose destination is posted goes there straight from the socket.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "transport/channel.hpp"
#include "transport/net/connection_poller.hpp"

namespace shoal::detail {

// What all of a rank's channels use.
struct TcpResources {
  ConnectionManager& connections;
  ConnectionPoller& poller;
  RecvBufferPool pool{};
  std::atomic<std::uint64_t> copied_bytes{0};
};

// A group's messages to and from one peer, by path.
struct PathCounts {
  MessageCounts sent{};
  MessageCounts arrived{};
};

// The peer's lock guards it. The methods of `MessageChannel` take that lock, and the others need
// it.
class TcpChannel final : public MessageChannel {
 public:
  TcpChannel(TcpResources& resources, std::uint64_t group, int peer, int channel_set,
             PathCounts& counts)
      : resources_(resources),
        group_(group),
        peer_(peer),
        channel_set_(static_cast<std::uint8_t>(channel_set)),
        counts_(counts) {}
  TcpChannel(const TcpChannel&) = delete;
  TcpChannel& operator=(const TcpChannel&) = delete;

  bool send(const OutgoingMessage& message) override;
  bool has_unread_send() override;
  void post(Signature signature, std::span<const iovec> pieces) override;
  const ArrivedMessage* peek(bool polls) override;
  void take() override;

  // For a data or credit frame, and for the end of a data frame whose `channel` this still is.
  void on_header(PeerConnection& connection, const Frame& frame);
  void on_payload(PeerConnection& connection, const Frame& frame);
  // Stops using the caller's memory.
  void withdraw();
  // Makes the connections forget this channel.
  void detach();
  const ArrivedMessage* next() const;

 private:
  bool has_room(int path);
  bool has_handed_over() const;
  bool may_land(const Frame& frame) const;
  void land(PeerConnection& connection);
  PeerConnection* connection_of_next() const;
  PeerConnection* likely_connection();
  void insert(std::unique_ptr<RecvBuffer> buffer);
  void return_credit();
  void count_copies(PeerConnection& connection);

  TcpResources& resources_;
  std::uint64_t group_;
  int peer_;
  std::uint8_t channel_set_;
  PathCounts& counts_;

  PeerConnection* out_ = nullptr;
  std::uint64_t queued_until_ = 0;         // Where the last message ends in the output of `out_`.
  PeerConnection* half_duplex_ = nullptr;  // Set while a message is in that connection's backlog.
  // These three predict the connection on which the next message will come.
  PeerConnection* in_ = nullptr;
  bool last_was_small_ = true;
  unsigned empty_polls_ = 0;
  // Sequence numbers.
  std::uint16_t next_sent_ = 0;
  std::uint16_t next_taken_ = 0;
  // Running totals of credit: two for output, and three for input.
  std::uint64_t sent_ = 0;
  std::uint64_t delivered_ = 0;
  std::uint64_t received_ = 0;
  std::uint64_t taken_ = 0;
  std::uint64_t acknowledged_ = 0;

  bool is_awaited_ = false;  // The next message has been asked for.
  std::optional<Signature> posted_;
  std::vector<iovec> posted_pieces_;
  std::vector<PeerConnection*> arriving_;  // Those in the middle of one of our payloads.
  std::unique_ptr<RecvBuffer> first_;      // The whole messages, in sequence but with gaps.
  RecvBuffer* last_ = nullptr;
};

}  // namespace shoal::detail
