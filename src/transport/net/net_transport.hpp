// A rank's messages to and from other hosts. Every channel has credits of its own, and a receiver
// takes in whatever they cover, so a stalled group never blocks a connection.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <unordered_map>

#include "base/process.hpp"
#include "transport/net/retired_groups.hpp"
#include "transport/net/switchboard.hpp"
#include "transport/net/watcher.hpp"
#include "transport/shm/control_block.hpp"

namespace shoal::detail {

// Peers are ranks of the job. No call waits, unless it says so. Any thread may use it.
class NetTransport final : private Switchboard::Client {
 public:
  struct Contact;
  // One lane of one group, with one peer.
  class Channel {
    friend class NetTransport;

    std::uint64_t group = 0;
    int peer = 0;
    std::uint8_t lane = 0;
    Contact* contact = nullptr;
    Line* out = nullptr;
    std::uint64_t queued_until = 0;  // On `out`.
    Line* half_duplex = nullptr;     // While a message is in its backlog.
    // Guesses at where the next message comes.
    Line* in = nullptr;
    bool last_was_small = true;
    unsigned empty_polls = 0;
    std::uint16_t next_sent = 0;
    std::uint16_t next_taken = 0;
    // In the units of credit.
    std::uint64_t sent = 0;
    std::uint64_t delivered = 0;
    std::uint64_t received = 0;
    std::uint64_t taken = 0;
    std::uint64_t acknowledged = 0;
    std::unique_ptr<Parcel> first;  // In order of sequence, with gaps where one is late.
    Parcel* last = nullptr;

    bool has_next() const { return first && first->sequence == next_taken; }
    void insert(std::unique_ptr<Parcel> parcel);
  };
  // One peer in one group.
  struct Contact {
    std::map<int, Channel> channels;
    MessageCounts messages_sent{};
    MessageCounts messages_arrived{};
    std::unique_ptr<Report> report;
    std::optional<Teardown> teardown;
    bool probed = false;  // And not yet answered.
    Clock::time_point probed_at;
    Clock::time_point absent_at;  // At this time or later, it had not created the group.
  };

  // `remote` are the ranks that only the network reaches, in order. The doorbell in `record`, which
  // is this rank's, rings when anything moves.
  NetTransport(std::unique_ptr<NetBackend> backend, int rank, Key key, Addresses addresses,
               std::vector<int> remote, RankRecord& record, const Settings& settings);
  // Waits until what was sent has reached the other hosts, as does the exit of the process.
  ~NetTransport();

  // Peers can ask about the group from `open` on. After `retire`, its channels are gone.
  void open(const ControlBlock& control_block);
  void retire(const ControlBlock& control_block);
  Channel& channel(std::uint64_t group, int peer, int lane);

  // False if there is no room. `pieces[0]` is for the header. The buffers are free on return.
  bool send(Channel& channel, int path, Signature signature, std::span<iovec> pieces);
  // Whether all that was sent will arrive even if this process ends now.
  bool has_flushed(Channel& channel);
  // The next message, which stays valid until `take`. If there is none, `polls` looks for one.
  const Cell* peek(Channel& channel, bool polls);
  void take(Channel& channel);
  void poll();
  void before_sleep() { watcher_->take_over(); }

  void probe(std::uint64_t group, int peer);
  // Tells the members unasked.
  void announce(const ControlBlock& control_block, std::span<const int> peers);
  // The peer's newest report, once, and only after all that it sent before has arrived.
  std::unique_ptr<Report> take_report(std::uint64_t group, int peer);
  // Whether the peer has said that it lacked the group at a time when `gone` had already gone.
  bool was_absent_after(std::uint64_t group, int peer, int gone);
  // The signature of a collective's message that nobody has taken, if any.
  std::optional<Signature> unread(std::uint64_t group, int peer);

  // As of the peer's last answer to a probe of this group. Each answer is given out once.
  std::optional<Teardown> take_teardown(std::uint64_t group, int peer);

  Liveness liveness_of(int peer);
  std::string cause_of_death(int peer);
  Evidence evidence_of(int peer);
  // Waits until each peer has answered or is known to be gone, or for the deadline. Those who
  // answer learn whom this rank has given up, and do the same, so that all come to one view.
  void survey(std::span<const int> peers, Clock::time_point deadline);
  void set_rate(int network, double bytes_per_second);

 private:
  struct Party {
    const ControlBlock* control_block = nullptr;
    std::unordered_map<int, Contact> contacts;
  };

  std::byte* begin(Line& line, const Frame& frame) override;
  void end(Line& line, const Frame& frame) override;
  Channel& find_channel(std::uint64_t group, int peer, int lane);
  bool is_remote(int rank) const;
  void answer_probe(int peer, std::uint64_t group);
  void take_in_loss(Line& line, std::uint64_t rank);
  void send_report(Line& line, std::uint64_t group);
  Line* likely_line(Channel& channel);
  void pump(Line* likely);
  int serve();
  void leave();

  std::mutex mutex_;
  Doorbell& doorbell_;
  const SharedTeardown& teardown_;
  std::vector<int> remote_;
  Seconds timeout_;
  ParcelPool pool_;
  Switchboard switchboard_;
  std::unordered_map<std::uint64_t, Party> parties_;
  RetiredGroups retired_{switchboard_};
  unsigned polls_ = 0;
  Clock::time_point next_pulse_;
  std::optional<Watcher> watcher_;
  std::optional<ExitHook> exit_hook_;
};

}  // namespace shoal::detail
