#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "transport/net/carrier.hpp"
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

  explicit Connection(std::unique_ptr<Wire> wire) : wire_(std::move(wire)) { wire_->owner = this; }

  // Null after `release`.
  Wire* wire() const { return wire_.get(); }
  void release() { wire_.reset(); }
  bool is_open() const { return wire_ && wire_->state == Wire::State::open; }
  void close() const { wire_->state = Wire::State::closed; }

  // Never refuses: what the wire does not take at once is copied. `pieces[0]` is for the header.
  void send(const Frame& frame, std::span<iovec> pieces);
  void send(const Frame& frame, const void* payload = nullptr);
  bool has_backlog() const { return !backlog_.empty(); }
  // Counts of bytes: given to `send`, and taken by the wire.
  std::uint64_t queued() const { return flushed_ + backlog_.size() - backlog_start_; }
  std::uint64_t flushed() const { return flushed_; }

  // Both return whether anything moved.
  bool flush();
  bool receive(Listener& listener);

 private:
  void parse(Listener& listener);

  std::unique_ptr<Wire> wire_;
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
