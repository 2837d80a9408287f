// Packets and descriptors over Unix sockets with abstract names, which leave no file behind.
// Between hosts, packets alone over TCP.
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
  static constexpr std::size_t max_files = 64;

  struct Arrival {
    bool closed = false;  // The peer has gone, or has sent something that is no packet.
    std::optional<Packet> packet{};
    std::vector<Descriptor> files{};
  };

  // Nothing if the name is taken.
  static std::optional<Socket> listen(const std::string& name);
  // Nothing if nobody listens, or the listener is busy.
  static std::optional<Socket> connect(const std::string& name);
  std::optional<Socket> accept() const;

  // To whichever address answers first. May throw if none has a route.
  static std::optional<Socket> dial(const std::vector<Endpoint>& addresses, bool route_is_optional,
                                    Seconds patience = Seconds(1.5));
  static std::optional<Socket> answer(const Descriptor& door);

  bool is_remote() const { return remote_; }
  Endpoint own_address() const { return Endpoint::local_end(socket_); }
  Endpoint peer_address() const { return Endpoint::remote_end(socket_); }
  bool peer_is_this_user() const;
  // False if the peer has gone, or does not read before the deadline.
  bool send(const Packet& packet, Clock::time_point deadline,
            std::span<const Descriptor> files = {}) const;
  // Never waits.
  Arrival receive() const;
  pollfd readable() const { return {socket_.get(), POLLIN, 0}; }

 private:
  explicit Socket(Descriptor socket, bool remote = false)
      : socket_(std::move(socket)), remote_(remote) {}
  Arrival receive_remote() const;

  Descriptor socket_;
  bool remote_;
  mutable std::string partial_;
};

// Returns when one is ready, at the deadline, or earlier. Both run the program's interrupt check.
void wait_for_any(std::span<pollfd> sockets, Clock::time_point deadline);
void sleep_interruptibly(Clock::duration time);

}  // namespace shoal::detail
