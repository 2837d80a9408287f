#include "bootstrap/socket.hpp"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <thread>

#include "base/fail.hpp"
#include "base/interrupt.hpp"

namespace shoal::detail {
namespace {

constexpr int local_socket_flags = SOCK_NONBLOCK | SOCK_CLOEXEC;
constexpr std::chrono::milliseconds interrupt_check_period{25};

struct alignas(cmsghdr) ControlBuffer {
  std::array<char, CMSG_SPACE(Socket::max_files * sizeof(int))> bytes;
};

Descriptor make_unix_socket() {
  Descriptor made(socket(AF_UNIX, SOCK_SEQPACKET | local_socket_flags, 0));
  if (!made) fail_system("create a socket");
  return made;
}

// `action` is bind or connect.
template <class Action>
bool call_with_name(Action action, const Descriptor& socket, const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  const std::size_t length = name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return action(socket.get(), reinterpret_cast<const sockaddr*>(&address),
                static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length)) == 0;
}

bool carries_files(Packet::Kind kind) {
  return kind == Packet::Kind::welcome || kind == Packet::Kind::ready ||
         kind == Packet::Kind::files;
}

}  // namespace

std::optional<Socket> Socket::listen_local(const std::string& name) {
  Descriptor socket = make_unix_socket();
  if (call_with_name(bind, socket, name) && ::listen(socket.get(), SOMAXCONN) == 0) {
    return Socket(std::move(socket));
  }
  if (errno != EADDRINUSE) fail_system("listen for the other ranks");
  return std::nullopt;
}

std::optional<Socket> Socket::connect_local(const std::string& name) {
  Descriptor socket = make_unix_socket();
  if (call_with_name(::connect, socket, name)) return Socket(std::move(socket));
  if (errno != ECONNREFUSED && errno != EAGAIN) fail_system("connect to the other ranks");
  return std::nullopt;
}

std::optional<Socket> Socket::accept_local() const {
  Descriptor accepted(accept4(socket_.get(), nullptr, nullptr, local_socket_flags));
  if (accepted) return Socket(std::move(accepted));
  if (errno != EAGAIN && errno != EINTR && errno != ECONNABORTED) fail_system("accept a rank");
  return std::nullopt;
}

std::optional<Socket> Socket::connect_tcp(const std::vector<Endpoint>& addresses,
                                          bool route_is_optional, Seconds timeout) {
  std::vector<Descriptor> attempts;
  std::size_t unreachable = 0;
  for (const Endpoint& address : addresses) {
    if (Descriptor socket = start_connecting(address)) {
      attempts.push_back(std::move(socket));
    } else if (errno == ENETUNREACH || errno == EADDRNOTAVAIL || errno == EAFNOSUPPORT) {
      ++unreachable;
    }
  }
  if (!route_is_optional && unreachable != 0 && unreachable == addresses.size()) {
    fail(ErrorCode::unsupported,
         "init: the job meets in another host, at {}, and this one has no route there.",
         addresses.front().text());
  }
  for (const Clock::time_point deadline = deadline_after(timeout);
       !attempts.empty() && Clock::now() < deadline;) {
    std::vector<pollfd> polled;
    polled.reserve(attempts.size());
    for (const Descriptor& each : attempts) polled.push_back({each.get(), POLLOUT, 0});
    wait_for_any(polled, deadline);
    for (std::size_t i = attempts.size(); i-- > 0;) {
      // If nobody listens, a socket may get that very port as its source, and connect to itself.
      const bool connected = polled[i].revents == POLLOUT &&
                             Endpoint::local_end(attempts[i]) != Endpoint::remote_end(attempts[i]);
      if (connected) return Socket(std::move(attempts[i]), true);
      if (polled[i].revents != 0) attempts.erase(attempts.begin() + i);
    }
  }
  return std::nullopt;
}

std::optional<Socket> Socket::accept_tcp(const Descriptor& listener) {
  Descriptor accepted = accept_from(listener);
  return accepted ? std::optional(Socket(std::move(accepted), true)) : std::nullopt;
}

bool Socket::peer_is_this_user() const {
  ucred peer{};
  socklen_t length = sizeof peer;
  return getsockopt(socket_.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 &&
         peer.uid == geteuid();
}

bool Socket::send(const Packet& packet, Clock::time_point deadline,
                  std::span<const Descriptor> files) const {
  std::string bytes = packet.encode();
  iovec data{bytes.data(), bytes.size()};
  ControlBuffer control{};
  msghdr message{};
  message.msg_iov = &data;
  message.msg_iovlen = 1;
  if (!files.empty()) {
    message.msg_control = &control;
    message.msg_controllen = CMSG_SPACE(files.size() * sizeof(int));
    cmsghdr* header = CMSG_FIRSTHDR(&message);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(files.size() * sizeof(int));
    for (std::size_t i = 0; i < files.size(); ++i) {
      const int number = files[i].get();
      std::memcpy(CMSG_DATA(header) + i * sizeof number, &number, sizeof number);
    }
  }
  while (data.iov_len != 0) {
    if (const ssize_t sent = sendmsg(socket_.get(), &message, MSG_NOSIGNAL); sent >= 0) {
      data = {static_cast<char*>(data.iov_base) + sent, data.iov_len - sent};
      continue;
    }
    if (errno == EPIPE || errno == ECONNRESET || errno == ENOTCONN || errno == ETIMEDOUT)
      return false;
    // ETOOMANYREFS: descriptors in flight count against a limit until other ranks receive them.
    if (errno != EAGAIN && errno != EINTR && errno != ETOOMANYREFS) fail_system("send to a rank");
    if (Clock::now() >= deadline) return false;
    sleep_interruptibly(std::chrono::milliseconds(1));
  }
  return true;
}

Socket::Received Socket::receive_remote() const {
  for (;;) {
    const std::size_t had = partial_.size();
    const std::size_t length =
        had < Packet::header_bytes ? Packet::header_bytes : Packet::length_of(partial_);
    if (had == length) break;
    partial_.resize(length);
    const ssize_t bytes = recv(socket_.get(), &partial_[had], length - had, 0);
    const bool closed = bytes == 0 || (bytes < 0 && errno != EAGAIN && errno != EINTR);
    partial_.resize(had + std::max<ssize_t>(bytes, 0));
    if (bytes <= 0) return {.closed = closed};
  }
  std::optional<Packet> packet = Packet::decode(std::exchange(partial_, {}));
  const bool closed = !packet;
  return {.closed = closed, .packet = std::move(packet)};
}

Socket::Received Socket::receive() const {
  if (remote_) return receive_remote();
  std::array<char, Packet::max_bytes + 1> bytes{};
  iovec data{bytes.data(), bytes.size()};
  ControlBuffer control{};
  msghdr message{};
  message.msg_iov = &data;
  message.msg_iovlen = 1;
  message.msg_control = &control;
  message.msg_controllen = sizeof control;
  const ssize_t length = recvmsg(socket_.get(), &message, MSG_CMSG_CLOEXEC);
  // ECONNRESET is reported once, before the packets that the peer had sent, so keep reading.
  if (length < 0) return {.closed = errno != EAGAIN && errno != EINTR && errno != ECONNRESET};

  Received received;
  if (const cmsghdr* header = CMSG_FIRSTHDR(&message); header && header->cmsg_type == SCM_RIGHTS) {
    for (std::size_t at = 0; CMSG_LEN(at) < header->cmsg_len; at += sizeof(int)) {
      int number = -1;
      std::memcpy(&number, CMSG_DATA(header) + at, sizeof number);
      received.files.emplace_back(number);
    }
  }
  received.packet = Packet::decode({bytes.data(), static_cast<std::size_t>(length)});
  received.closed = !received.packet;
  if (received.packet && carries_files(received.packet->kind) &&
      (message.msg_flags & MSG_CTRUNC) != 0 && received.files.size() < max_files) {
    errno = EMFILE;
    fail_system("receive the other ranks' memory");
  }
  return received;
}

void wait_for_any(std::span<pollfd> sockets, Clock::time_point deadline) {
  check_interrupt();
  const auto left = std::min<Clock::duration>(deadline - Clock::now(), interrupt_check_period);
  const auto milliseconds = std::chrono::ceil<std::chrono::milliseconds>(left).count();
  poll(sockets.data(), sockets.size(), static_cast<int>(std::max<std::int64_t>(milliseconds, 0)));
}

void sleep_interruptibly(Clock::duration time) {
  for (; time.count() > 0; time -= interrupt_check_period) {
    check_interrupt();
    std::this_thread::sleep_for(std::min<Clock::duration>(time, interrupt_check_period));
  }
}

}  // namespace shoal::detail
