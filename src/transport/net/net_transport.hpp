// A rank's messages to and from other hosts, for all of its groups. Each channel has its own
// credit, and a receiver buffers whatever that covers, so a stalled group blocks no connection.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <unordered_map>

#include "base/process.hpp"
#include "transport/net/connection_manager.hpp"
#include "transport/net/net_progress_thread.hpp"
#include "transport/net/retired_groups.hpp"
#include "transport/shm/control_block.hpp"

namespace shoal::detail {

struct NetPeer;

// The messages of one group's channel set to and from one peer. `NetTransport`'s lock guards it.
class NetChannel {
  friend class NetTransport;

  std::uint64_t group = 0;
  int peer = 0;
  std::uint8_t channel_set = 0;
  NetPeer* net_peer = nullptr;
  PeerConnection* out = nullptr;
  std::uint64_t queued_until = 0;         // Where the last message ends in the output of `out`.
  PeerConnection* half_duplex = nullptr;  // Set while a message is in that connection's backlog.
  // These three predict the connection on which the next message will come.
  PeerConnection* in = nullptr;
  bool last_was_small = true;
  unsigned empty_polls = 0;
  // Sequence numbers.
  std::uint16_t next_sent = 0;
  std::uint16_t next_taken = 0;
  // Running totals of credit: two for output, and three for input.
  std::uint64_t sent = 0;
  std::uint64_t delivered = 0;
  std::uint64_t received = 0;
  std::uint64_t taken = 0;
  std::uint64_t acknowledged = 0;
  std::unique_ptr<RecvBuffer> first;  // The messages received, in sequence but with gaps.
  RecvBuffer* last = nullptr;

  bool has_next() const { return first && first->sequence == next_taken; }
  void insert(std::unique_ptr<RecvBuffer> buffer);
};

// The state of one remote peer in one group.
struct NetPeer {
  std::map<int, NetChannel> channels;
  MessageCounts messages_sent{};
  MessageCounts messages_arrived{};
  std::unique_ptr<StatusSnapshot> snapshot;
  std::optional<Teardown> teardown;
  bool probed = false;  // A probe awaits its answer.
  Clock::time_point probed_at;
  Clock::time_point absent_at;  // At this time or later, the peer had not created the group.
};

// Peers are world ranks. No call waits, unless it says so. Any thread may use it.
class NetTransport final : private FrameHandler<PeerConnection> {
 public:
  // `remote` lists, sorted, the ranks that only the network reaches. `record` is this rank's, and
  // its doorbell rings whenever anything moves.
  NetTransport(std::unique_ptr<NetBackend> backend, int rank, Key key, Addresses addresses,
               std::vector<int> remote, RankRecord& record, const Settings& settings);
  // Waits until what was sent has reached the other hosts. The process's exit does the same.
  ~NetTransport();

  // Peers can ask about the group from `open` on. After `retire`, its channels are gone.
  void open(const ControlBlock& control_block);
  void retire(const ControlBlock& control_block);
  NetChannel& channel(std::uint64_t group, int peer, int channel_set);

  // False if there is no room. `pieces[0]` is for the header. The buffers are free again on return.
  bool send(NetChannel& channel, int path, Signature signature, std::span<iovec> pieces);
  // Whether all that was sent will arrive even if this process ends now.
  bool has_flushed(NetChannel& channel);
  // The next message, valid until `take`, or null. With `polls`, it polls the network if need be.
  const Cell* peek(NetChannel& channel, bool polls);
  void take(NetChannel& channel);
  void poll();
  void set_rate(int network, double bytes_per_second);
  void before_sleep() { progress_thread_->take_over(); }

  // The rest is in net_status.cpp. `probe` asks a peer for its status in a group.
  void probe(std::uint64_t group, int peer);
  // Sends this rank's status to the members without their asking.
  void push_snapshot(const ControlBlock& control_block, std::span<const int> peers);
  // Gives out the peer's newest snapshot once, and only after its earlier messages have arrived.
  std::unique_ptr<StatusSnapshot> take_snapshot(std::uint64_t group, int peer);
  // Whether the peer has said that it had not created the group, at a time after rank `gone` ended.
  bool was_absent_after(std::uint64_t group, int peer, int gone);
  // The signature of a collective's message from the peer that has arrived and not been taken.
  std::optional<Signature> unread(std::uint64_t group, int peer);
  // Gives out, once, the notice in the peer's last answer to a probe of this group.
  std::optional<Teardown> take_teardown(std::uint64_t group, int peer);

  Liveness liveness_of(int peer);
  std::string cause_of_death(int peer);
  Evidence evidence_of(int peer);
  // Waits until each peer has answered a probe or is known to be gone, or for the deadline. Those
  // that answer learn whom this rank presumes dead, and presume the same, so that all agree.
  void survey(std::span<const int> peers, Clock::time_point deadline);

 private:
  struct NetGroup {
    const ControlBlock* control_block = nullptr;
    std::unordered_map<int, NetPeer> peers;
  };

  std::byte* on_header(PeerConnection& connection, const Frame& frame) override;
  void on_frame(PeerConnection& connection, const Frame& frame) override;
  NetChannel& find_channel(std::uint64_t group, int peer, int channel_set);
  bool is_remote(int rank) const;
  void answer_probe(int peer, std::uint64_t group);
  void on_snapshot(NetPeer& net_peer, PeerConnection& connection, const Frame& frame);
  void on_lost_peer(PeerConnection& connection, std::uint64_t rank);
  void send_snapshot(int peer, std::uint64_t group);
  PeerConnection* likely_connection(NetChannel& channel);
  void progress(PeerConnection* likely);
  int progress_in_background();
  void shut_down();

  std::mutex mutex_;
  Doorbell& doorbell_;
  const SharedTeardown& teardown_;
  std::vector<int> remote_;
  Seconds timeout_;
  RecvBufferPool pool_;
  ConnectionManager connections_;
  std::unordered_map<std::uint64_t, NetGroup> groups_;
  RetiredGroups retired_{connections_};
  unsigned polls_ = 0;
  std::optional<NetProgressThread> progress_thread_;
  std::optional<ExitHook> exit_hook_;
};

}  // namespace shoal::detail
