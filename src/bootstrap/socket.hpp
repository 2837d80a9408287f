// The bootstrap's non-blocking sockets. In one host they are abstract Unix sockets, which leave no
// file behind and can also pass descriptors. Between hosts they are TCP.
#pragma once

#include <poll.h>

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/endpoint.hpp"
#include "bootstrap/packet.hpp"
#include "support/clock.hpp"
#include "support/descriptor.hpp"

namespace shoal::detail {

class Socket {
 public:
  static constexpr std::size_t max_files = 64;  // In one packet.

  struct Received {
    bool closed = false;  // The peer has closed the connection, or sent an invalid packet.
    std::optional<Packet> packet{};
    std::vector<Descriptor> files{};
  };

  // Nothing if the name is taken.
  static std::optional<Socket> listen_local(const std::string& name);
  // Nothing if nobody listens, or the listener is busy.
  static std::optional<Socket> connect_local(const std::string& name);
  std::optional<Socket> accept_local() const;

  // Takes whichever address answers first. Throws if none has a route, unless that is optional.
  static std::optional<Socket> connect_tcp(const std::vector<Endpoint>& addresses,
                                           bool route_is_optional, Seconds timeout = Seconds(1.5));
  static std::optional<Socket> accept_tcp(const Descriptor& listener);

  bool is_remote() const { return remote_; }
  Endpoint own_address() const { return Endpoint::local_end(socket_); }
  Endpoint peer_address() const { return Endpoint::remote_end(socket_); }
  bool peer_is_this_user() const;
  // False if the peer has closed the connection, or does not read before the deadline.
  bool send(const Packet& packet, Clock::time_point deadline,
            std::span<const Descriptor> files = {}) const;
  // Never blocks. The result has no packet until a whole one has arrived.
  Received receive() const;
  pollfd readable() const { return {socket_.get(), POLLIN, 0}; }

 private:
  explicit Socket(Descriptor socket, bool remote = false)
      : socket_(std::move(socket)), remote_(remote) {}
  Received receive_remote() const;

  Descriptor socket_;
  bool remote_;
  mutable std::string partial_;  // The received start of a TCP packet.
};

// Both run the program's interrupt check. `wait_for_any` may return early, with no socket ready.
void wait_for_any(std::span<pollfd> sockets, Clock::time_point deadline);
void sleep_interruptibly(Clock::duration time);

}  // namespace shoal::detail
