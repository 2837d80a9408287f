#include "bootstrap/local_socket.hpp"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <thread>

#include "base/fail.hpp"

namespace shoal::detail {
namespace {

constexpr int flags = SOCK_NONBLOCK | SOCK_CLOEXEC;

struct alignas(cmsghdr) Control {
  std::array<char, CMSG_SPACE(LocalSocket::most_files * sizeof(int))> bytes;
};

Descriptor make_socket() {
  Descriptor made(socket(AF_UNIX, SOCK_SEQPACKET | flags, 0));
  if (!made) fail_system("create a socket");
  return made;
}

// `action` is bind or connect.
template <class Action>
bool at_name(Action action, const Descriptor& socket, const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  const std::size_t length = name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return action(socket.get(), reinterpret_cast<const sockaddr*>(&address),
                static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length)) == 0;
}

}  // namespace

std::optional<LocalSocket> LocalSocket::listen(const std::string& name) {
  Descriptor socket = make_socket();
  if (at_name(bind, socket, name) && ::listen(socket.get(), SOMAXCONN) == 0) {
    return LocalSocket(std::move(socket));
  }
  if (errno != EADDRINUSE) fail_system("listen for the other ranks");
  return std::nullopt;
}

std::optional<LocalSocket> LocalSocket::connect(const std::string& name) {
  Descriptor socket = make_socket();
  if (at_name(::connect, socket, name)) return LocalSocket(std::move(socket));
  if (errno != ECONNREFUSED && errno != EAGAIN) fail_system("connect to the other ranks");
  return std::nullopt;
}

std::optional<LocalSocket> LocalSocket::accept() const {
  Descriptor accepted(accept4(socket_.get(), nullptr, nullptr, flags));
  if (accepted) return LocalSocket(std::move(accepted));
  if (errno != EAGAIN && errno != EINTR && errno != ECONNABORTED) fail_system("accept a rank");
  return std::nullopt;
}

bool LocalSocket::peer_is_this_user() const {
  ucred peer{};
  socklen_t length = sizeof peer;
  return getsockopt(socket_.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 &&
         peer.uid == geteuid();
}

bool LocalSocket::send(const Packet& packet, Clock::time_point deadline,
                       std::span<const Descriptor> files) const {
  std::string bytes = packet.encode();
  iovec data{bytes.data(), bytes.size()};
  Control control{};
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
  while (sendmsg(socket_.get(), &message, MSG_NOSIGNAL) < 0) {
    if (errno == EPIPE || errno == ECONNRESET || errno == ENOTCONN) return false;
    // Descriptors in flight count against a limit, until other ranks have taken theirs.
    if (errno != EAGAIN && errno != EINTR && errno != ETOOMANYREFS) fail_system("send to a rank");
    if (Clock::now() >= deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

LocalSocket::Arrival LocalSocket::receive() const {
  std::array<char, Packet::longest + 1> bytes{};
  iovec data{bytes.data(), bytes.size()};
  Control control{};
  msghdr message{};
  message.msg_iov = &data;
  message.msg_iovlen = 1;
  message.msg_control = &control;
  message.msg_controllen = sizeof control;
  const ssize_t length = recvmsg(socket_.get(), &message, MSG_CMSG_CLOEXEC);
  // A reset is reported once, ahead of what the peer had sent before it.
  if (length < 0) return {.closed = errno != EAGAIN && errno != EINTR && errno != ECONNRESET};

  Arrival arrival;
  if (const cmsghdr* header = CMSG_FIRSTHDR(&message); header && header->cmsg_type == SCM_RIGHTS) {
    for (std::size_t at = 0; CMSG_LEN(at) < header->cmsg_len; at += sizeof(int)) {
      int number = -1;
      std::memcpy(&number, CMSG_DATA(header) + at, sizeof number);
      arrival.files.emplace_back(number);
    }
  }
  arrival.packet = Packet::decode({bytes.data(), static_cast<std::size_t>(length)});
  arrival.closed = !arrival.packet;
  if (arrival.packet && arrival.packet->kind != Packet::Kind::hello &&
      (message.msg_flags & MSG_CTRUNC) != 0 && arrival.files.size() < most_files) {
    errno = EMFILE;
    fail_system("receive the other ranks' memory");
  }
  return arrival;
}

void wait_for_any(std::span<pollfd> sockets, Clock::time_point deadline) {
  const auto left = std::min<Clock::duration>(deadline - Clock::now(), std::chrono::seconds(1));
  const auto milliseconds = std::chrono::ceil<std::chrono::milliseconds>(left).count();
  poll(sockets.data(), sockets.size(), static_cast<int>(std::max<std::int64_t>(milliseconds, 0)));
}

}  // namespace shoal::detail
