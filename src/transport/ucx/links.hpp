// A rank's worker and its links: the endpoints to its peers, which can be replaced.
//
// UCX cannot cancel a rendezvous, so a rank that needs its buffers back parks its worker and starts
// another, with the next *epoch*. Ranks send each other *offers* over the control plane, and a link
// comes up, on first need, in three steps:
//
// 1. Each end learns the other's epoch and address, and has left its endpoint to any earlier one.
// 2. Each end connects an endpoint. UCX can then answer a wireup at once, which 1.13 relies on.
// 3. Each end greets the other through UCX. From then on the link carries messages.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "support/clock.hpp"
#include "transport/channel.hpp"
#include "transport/ucx/worker.hpp"

namespace shoal::detail::ucx {

// What the links tell the owner of the channels.
class LinkHandler {
 public:
  // As `Worker::Handler`. The header is known to come from the peer's present worker.
  virtual bool on_message(const Header& header, Payload payload) = 0;
  virtual void on_finished(const Operation& operation) = 0;
  // The peer's endpoint is about to close. `worker` is null if it has been parked.
  virtual void on_closing(int peer, Worker* worker) = 0;
  // None of the peer's operations is left.
  virtual void on_closed(int peer) = 0;

 protected:
  ~LinkHandler() = default;
};

// For one thread at a time.
class Links {
 public:
  // `events` is an epoll descriptor, to which each worker's events are added.
  Links(int rank, ControlPlane& control, LinkHandler& handler, int events);

  // Null after `leave`, and from `restart` until `maintain` has started another.
  Worker* worker() const { return worker_.get(); }
  // A header for the peer if it can be sent to now. Otherwise this starts to connect.
  std::optional<Header> connect(int peer);
  // Whether the peer has gone. Its endpoint may still be closing.
  bool has_ended(int peer) const;

  void on_blob(int peer, std::string_view blob);
  void on_peer_ended(int peer);
  // The peer has broken the protocol. It may be called from `LinkHandler::on_message`.
  void reject(int peer);
  // Passes on the operations that have ended, and tends the links. True if anything changed.
  bool maintain();
  // Whether `maintain` has work that no event will announce.
  bool needs_maintenance() const {
    return has_new_link_ || must_restart_ || (worker_ && worker_->has_news());
  }
  // Whether an endpoint is closing, which takes more calls of `Worker::progress`.
  bool is_closing() const;

  // On return, UCX touches none of the buffers that it was given.
  void restart() noexcept;
  // The same, but for good.
  void leave() noexcept;
  bool has_left() const { return has_left_; }
  // Leaves, and gives UCX's resources back.
  void stop() noexcept;

 private:
  // The worker's address follows it.
  struct Offer {
    std::uint64_t epoch = 0;     // The sender's, or `leaving`.
    std::uint64_t answered = 0;  // The receiver's newest epoch that the sender has turned to.
    std::uint64_t cookie = 0;
    std::uint64_t is_connected = 0;  // The sender has an endpoint between those two epochs.
  };
  static constexpr std::uint64_t leaving = UINT64_MAX;

  enum class Stage : std::uint8_t { idle, connecting, connected, greeting };
  struct Link {
    Offer theirs;
    std::string address;
    Offer ours;  // As last sent.
    Stage stage = Stage::idle;
    bool is_wanted = false;
    bool is_greeted = false;
    bool is_closing = false;
    bool has_failed = false;  // It stays closed until either end has a new epoch.
    bool has_ended = false;
    Clock::time_point closed_at;
    int periods_failed = 0;
    bool may_repair = false;
    std::optional<Clock::time_point> repaired_at;

    bool is_open() const { return !is_closing && !has_failed && !has_ended; }
    void reset() {
      stage = Stage::idle;
      is_wanted = is_greeted = is_closing = false;
    }
  };
  struct ParkedWorker {
    std::uint64_t epoch;
    std::unique_ptr<Worker> worker;
  };

  void start_worker();
  bool try_to_start_worker();
  bool on_message(const Header& header, Payload payload);
  void close(int peer, Link& link);
  void attend_to(int peer);
  void handle_failure(int peer, Link& link);
  // Returns whether the link needs no more attention.
  bool tend(int peer, Link& link);
  Header header_for(const Link& link) const;
  bool is_known_to_a_peer(std::uint64_t epoch) const;

  int rank_;
  ControlPlane& control_;
  LinkHandler& handler_;
  int events_;
  std::uint64_t cookie_;
  std::uint64_t epoch_ = 1;
  bool has_left_ = false;
  bool must_restart_ = false;
  bool has_changed_ = false;
  bool has_new_link_ = false;
  bool has_warned_ = false;
  Clock::time_point parked_at_;
  Clock::time_point next_start_;
  std::unordered_map<int, Link> links_;
  std::vector<int> unsettled_;
  std::optional<Context> context_{std::in_place};
  std::vector<ParkedWorker> parked_;
  std::unique_ptr<Worker> worker_;
};

}  // namespace shoal::detail::ucx
