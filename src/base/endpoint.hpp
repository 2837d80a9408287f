// IP addresses, and the creation of non-blocking TCP sockets.
#pragma once

#include <sys/socket.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "support/descriptor.hpp"

namespace shoal::detail {

// An IP address and a port. Plain data, so that it can be sent to other ranks.
struct Endpoint {
  // Nothing unless the family is IPv4 or IPv6.
  static std::optional<Endpoint> of(const sockaddr* address);
  static Endpoint local_end(const Descriptor& socket);
  static Endpoint remote_end(const Descriptor& socket);
  static Endpoint loopback();
  // Empty if the name is unknown.
  static std::vector<Endpoint> resolve(const std::string& host, std::uint16_t port);

  bool is_v4() const;
  bool is_any() const { return address == decltype(address){}; }
  bool is_loopback() const;
  bool is_link_local() const;
  socklen_t fill(sockaddr_storage& storage) const;
  std::string host() const;
  std::string text() const;
  Endpoint with_port(std::uint16_t other) const { return {address, other}; }
  bool operator==(const Endpoint&) const = default;

  std::array<std::uint8_t, 16> address{};  // IPv4 is mapped into IPv6. All zeros for any address.
  std::uint16_t port = 0;
};

// Ignores failure.
void set_option(int socket, int level, int option, int value);
// Port 0 picks a free port. The wildcard address listens on both IPv4 and IPv6. Throws on failure.
Descriptor listen_at(const Endpoint& endpoint);
// Binds the port, which refuses connections until `start_listening`. Empty on failure.
Descriptor reserve_port(const Endpoint& endpoint);
bool start_listening(const Descriptor& reserved);
// Whether a socket can be bound to the address.
bool is_local_address(const Endpoint& endpoint);
// The local address that the routing table picks, or nothing with no route. It sends no packet.
std::optional<Endpoint> source_address_for(const Endpoint& destination);
// The socket becomes writable once connected. Empty, with errno set, if it has failed already.
Descriptor start_connecting(const Endpoint& to, const Endpoint& from = {});
// Empty if no connection is pending.
Descriptor accept_from(const Descriptor& listener);

}  // namespace shoal::detail
