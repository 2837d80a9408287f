// Internet addresses, and TCP sockets that never block.
#pragma once

#include <sys/socket.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "support/descriptor.hpp"

namespace shoal::detail {

// Plain data, so that it can travel.
struct Endpoint {
  // Nothing for other families than IPv4 and IPv6.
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

// Port 0 takes a free one. Any address means those of both families.
Descriptor listen_at(const Endpoint& endpoint);
// Holds a port, and refuses connections until `start_listening`. None if it cannot be had.
Descriptor reserve_port(const Endpoint& endpoint);
bool start_listening(const Descriptor& reserved);
// Whether a socket can be bound to the address.
bool is_local_address(const Endpoint& endpoint);
// Asks the routing table, and sends nothing. Nothing if there is no route.
std::optional<Endpoint> source_address_for(const Endpoint& destination);
// The socket becomes writable once connected, and is none if that has already failed (see errno).
Descriptor start_connecting(const Endpoint& to, const Endpoint& from = {});
// None if nobody is waiting.
Descriptor accept_from(const Descriptor& listener);

}  // namespace shoal::detail
