#include "run/bystanders.hpp"

#include <sys/socket.h>
#include <sys/un.h>

#include <cstdlib>

namespace shoal::cli {

Bystanders::Bystanders()
    : listener_(checked(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
                        "open a socket")) {
  // Given no name, the kernel picks an unused one.
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  checked(bind(listener_.get(), generic, sizeof address.sun_family), "name a socket");
  checked(getsockname(listener_.get(), generic, &size), "name a socket");
  checked(listen(listener_.get(), SOMAXCONN), "listen for ranks");
  checked(setenv("SHOAL_RUN_SOCKET", address.sun_path + 1, 1), "set a variable");
}

bool Bystanders::includes(int rank) {
  while (
      Descriptor line{accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC)}) {
    ucred peer{};
    socklen_t size = sizeof peer;
    if (getsockopt(line.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
        peer.uid == geteuid()) {
      unread_.push_back(std::move(line));
    }
  }
  std::erase_if(unread_, [&](const Descriptor& line) {
    std::array<char, 16> text{};
    const ssize_t bytes = read(line.get(), text.data(), text.size() - 1);
    if (bytes > 0) ranks_.insert(std::atoi(text.data()));
    return bytes >= 0 || errno != EAGAIN;
  });
  return ranks_.contains(rank);
}

}  // namespace shoal::cli
