#include "base/endpoint.hpp"

#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstring>

#include "base/fail.hpp"

namespace shoal::detail {
namespace {

constexpr std::array<std::uint8_t, 12> v4_prefix = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};
constexpr int socket_flags = SOCK_NONBLOCK | SOCK_CLOEXEC;

Descriptor make_socket(const Endpoint& endpoint) {
  Descriptor made(socket(endpoint.is_v4() ? AF_INET : AF_INET6, SOCK_STREAM | socket_flags, 0));
  if (!made && errno != EAFNOSUPPORT) fail_system("create a socket");
  // Accepted sockets inherit this option.
  if (made) set_option(made.get(), IPPROTO_TCP, TCP_NODELAY, 1);
  return made;
}

// `action` is bind or connect.
template <class Action>
bool call_with_address(Action action, const Descriptor& socket, const Endpoint& endpoint) {
  sockaddr_storage storage{};
  const socklen_t length = endpoint.fill(storage);
  return action(socket.get(), reinterpret_cast<const sockaddr*>(&storage), length) == 0;
}

// `query` is getsockname or getpeername.
template <class Query>
Endpoint query_address(Query query, const Descriptor& socket) {
  sockaddr_storage storage{};
  socklen_t length = sizeof storage;
  query(socket.get(), reinterpret_cast<sockaddr*>(&storage), &length);
  return Endpoint::of(reinterpret_cast<sockaddr*>(&storage)).value_or(Endpoint());
}

Endpoint make_v4(std::array<std::uint8_t, 4> bytes, std::uint16_t port) {
  Endpoint endpoint{{}, port};
  std::ranges::copy(v4_prefix, endpoint.address.begin());
  std::ranges::copy(bytes, endpoint.address.begin() + v4_prefix.size());
  return endpoint;
}

}  // namespace

std::optional<Endpoint> Endpoint::of(const sockaddr* address) {
  if (address != nullptr && address->sa_family == AF_INET) {
    const auto* in = reinterpret_cast<const sockaddr_in*>(address);
    return make_v4(std::bit_cast<std::array<std::uint8_t, 4>>(in->sin_addr), ntohs(in->sin_port));
  }
  if (address == nullptr || address->sa_family != AF_INET6) return std::nullopt;
  const auto* in = reinterpret_cast<const sockaddr_in6*>(address);
  return Endpoint{std::bit_cast<decltype(Endpoint::address)>(in->sin6_addr), ntohs(in->sin6_port)};
}

Endpoint Endpoint::local_end(const Descriptor& socket) {
  return query_address(getsockname, socket);
}
Endpoint Endpoint::remote_end(const Descriptor& socket) {
  return query_address(getpeername, socket);
}
Endpoint Endpoint::loopback() { return make_v4({127, 0, 0, 1}, 0); }

std::vector<Endpoint> Endpoint::resolve(const std::string& host, std::uint16_t port) {
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  const std::string name = bracketed ? host.substr(1, host.size() - 2) : host;
  addrinfo wanted{};
  wanted.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (getaddrinfo(name.c_str(), nullptr, &wanted, &found) != 0) return {};
  std::vector<Endpoint> endpoints;
  for (const addrinfo* each = found; each != nullptr; each = each->ai_next) {
    if (const auto endpoint = of(each->ai_addr)) endpoints.push_back(endpoint->with_port(port));
  }
  freeaddrinfo(found);
  return endpoints;
}

bool Endpoint::is_v4() const {
  return std::equal(v4_prefix.begin(), v4_prefix.end(), address.begin());
}

bool Endpoint::is_loopback() const {
  return is_v4() ? address[12] == 127
                 : address == std::bit_cast<decltype(address)>(in6addr_loopback);
}

bool Endpoint::is_link_local() const { return address[0] == 0xfe && (address[1] & 0xc0) == 0x80; }

socklen_t Endpoint::fill(sockaddr_storage& storage) const {
  storage = {};
  if (is_v4()) {
    auto& in = reinterpret_cast<sockaddr_in&>(storage);
    in.sin_family = AF_INET;
    in.sin_port = htons(port);
    std::memcpy(&in.sin_addr, &address[v4_prefix.size()], sizeof in.sin_addr);
    return sizeof in;
  }
  auto& in = reinterpret_cast<sockaddr_in6&>(storage);
  in.sin6_family = AF_INET6;
  in.sin6_port = htons(port);
  std::memcpy(&in.sin6_addr, address.data(), address.size());
  return sizeof in;
}

std::string Endpoint::host() const {
  std::array<char, INET6_ADDRSTRLEN> text{};
  inet_ntop(is_v4() ? AF_INET : AF_INET6, &address[is_v4() ? v4_prefix.size() : 0], text.data(),
            text.size());
  return text.data();
}

std::string Endpoint::text() const {
  return is_v4() ? fmt::format("{}:{}", host(), port) : fmt::format("[{}]:{}", host(), port);
}

void set_option(int socket, int level, int option, int value) {
  setsockopt(socket, level, option, &value, sizeof value);
}

Descriptor listen_at(const Endpoint& endpoint) {
  Descriptor socket = make_socket(endpoint);
  // On a kernel without IPv6, fall back on the IPv4 wildcard address.
  if (!socket && endpoint.is_any()) return listen_at(make_v4({}, endpoint.port));
  if (socket) {
    // A relaunched job need not wait for the previous job's connections to leave TIME_WAIT.
    set_option(socket.get(), SOL_SOCKET, SO_REUSEADDR, 1);
    if (!endpoint.is_v4()) set_option(socket.get(), IPPROTO_IPV6, IPV6_V6ONLY, 0);
  }
  if (!socket || !call_with_address(bind, socket, endpoint) ||
      listen(socket.get(), SOMAXCONN) != 0) {
    fail_system("listen at " + endpoint.text());
  }
  return socket;
}

Descriptor reserve_port(const Endpoint& endpoint) {
  Descriptor socket = make_socket(endpoint);
  return socket && call_with_address(bind, socket, endpoint) ? std::move(socket) : Descriptor();
}

bool start_listening(const Descriptor& reserved) {
  // With SO_REUSEADDR set any earlier, another socket could have bound the reserved port.
  set_option(reserved.get(), SOL_SOCKET, SO_REUSEADDR, 1);
  return listen(reserved.get(), SOMAXCONN) == 0;
}

bool is_local_address(const Endpoint& endpoint) {
  return static_cast<bool>(reserve_port(endpoint.with_port(0)));
}

std::optional<Endpoint> source_address_for(const Endpoint& destination) {
  const Descriptor probe(
      socket(destination.is_v4() ? AF_INET : AF_INET6, SOCK_DGRAM | socket_flags, 0));
  if (!probe || !call_with_address(connect, probe, destination.with_port(1))) return std::nullopt;
  return Endpoint::local_end(probe).with_port(0);
}

Descriptor start_connecting(const Endpoint& to, const Endpoint& from) {
  Descriptor socket = make_socket(to);
  if (!socket) return {};
  if (!from.is_any() && !from.is_loopback() && from.is_v4() == to.is_v4()) {
    set_option(socket.get(), IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1);
    call_with_address(bind, socket, from.with_port(0));
  }
  if (call_with_address(connect, socket, to) || errno == EINPROGRESS) return socket;
  const int reason = errno;
  socket = {};
  errno = reason;
  return {};
}

Descriptor accept_from(const Descriptor& listener) {
  Descriptor accepted(accept4(listener.get(), nullptr, nullptr, socket_flags));
  // Any other error concerns only the connecting peer.
  if (!accepted && (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM)) {
    fail_system("accept a connection");
  }
  return accepted;
}

}  // namespace shoal::detail
