#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "transport/net/backend.hpp"
#include "transport/net/frame.hpp"

namespace shoal::detail {

// Frames over a wire. Payloads go from the sender's buffer to the wire, and from the wire to where
// the receiver wants them. For one thread at a time.
class Connection {
 public:
  class Listener {
   public:
    // Where the payload goes, if the frame is acceptable. Otherwise this closes the connection.
    virtual std::byte* begin(Connection& connection, const Frame& frame) = 0;
    virtual void end(Connection& connection, const Frame& frame) = 0;

   protected:
    ~Listener() = default;
  };

  Connection() = default;
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;

  // Until `start`, frames are only queued, and another wire may take this one's place.
  void attach(std::unique_ptr<Wire> wire);
  void start();
  // Null after `release` or `reset`.
  Wire* wire() const { return wire_.get(); }
  void release() { wire_.reset(); }
  void reset();
  bool is_open() const { return wire_ && wire_->state == Wire::State::open; }
  bool is_started() const { return started_; }
  bool is_ready() const { return started_ && is_open(); }
  void close() const {
    if (wire_) wire_->state = Wire::State::invalid;
  }

  // Never refuses: what the wire does not take at once is copied. `pieces[0]` is for the header.
  void send(const Frame& frame, std::span<iovec> pieces);
  void send(const Frame& frame, const void* payload = nullptr);
  bool has_backlog() const { return !backlog_.empty(); }
  // Counts of bytes: given to `send`, and taken by the wire.
  std::uint64_t queued() const { return flushed_ + backlog_.size() - backlog_start_; }
  std::uint64_t flushed() const { return flushed_; }
  // Whether so many of the bytes given to `send` no longer need this process.
  bool has_handed_over(std::uint64_t bytes) const {
    return flushed_ >= bytes && (!wire_ || flushed_ - wire_->at_risk() >= bytes);
  }

  // Both return whether anything moved.
  bool flush();
  bool receive(Listener& listener);

 private:
  void parse(Listener& listener);

  std::unique_ptr<Wire> wire_;
  bool started_ = false;
  std::vector<std::byte> backlog_;
  std::size_t backlog_start_ = 0;
  std::uint64_t flushed_ = 0;

  // A small frame comes whole with one read.
  std::array<std::byte, 8192> buffer_;
  std::size_t buffered_ = 0;
  bool in_payload_ = false;
  Frame frame_{};
  std::span<std::byte> missing_;
};

}  // namespace shoal::detail
