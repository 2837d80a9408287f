// Packets and descriptors over Unix sockets with abstract names, which leave no file behind.
#pragma once

#include <poll.h>

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/descriptor.hpp"
#include "base/settings.hpp"
#include "bootstrap/packet.hpp"

namespace shoal::detail {

class LocalSocket {
 public:
  static constexpr std::size_t most_files = 64;

  struct Arrival {
    bool closed = false;  // The peer has gone, or has sent something that is no packet.
    std::optional<Packet> packet{};
    std::vector<Descriptor> files{};
  };

  // Nothing if the name is taken.
  static std::optional<LocalSocket> listen(const std::string& name);
  // Nothing if nobody listens, or the listener is busy.
  static std::optional<LocalSocket> connect(const std::string& name);
  std::optional<LocalSocket> accept() const;

  bool peer_is_this_user() const;
  // False if the peer has gone, or does not read before the deadline.
  bool send(const Packet& packet, Clock::time_point deadline,
            std::span<const Descriptor> files = {}) const;
  // Never waits.
  Arrival receive() const;
  pollfd readable() const { return {socket_.get(), POLLIN, 0}; }

 private:
  explicit LocalSocket(Descriptor socket) : socket_(std::move(socket)) {}

  Descriptor socket_;
};

// Returns when one is ready, at the deadline, or earlier.
void wait_for_any(std::span<pollfd> sockets, Clock::time_point deadline);

}  // namespace shoal::detail
