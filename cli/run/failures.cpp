#include "run/failures.hpp"

#include <fmt/core.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <map>

#include "errors.hpp"

#if !__GLIBC_PREREQ(2, 32)
// Every glibc exports this table, but no header declares it.
extern "C" const char* const sys_sigabbrev[NSIG];
#endif

namespace shoal::cli {
namespace {

// As "ranks 0, 2 and 3".
std::string list_ranks(std::vector<int> ranks) {
  constexpr std::size_t max_listed = 8;
  std::ranges::sort(ranks);
  std::string text = fmt::format("rank{} {}", ranks.size() == 1 ? "" : "s", ranks.front());
  for (std::size_t i = 1; i < ranks.size(); ++i) {
    if (i == max_listed) return fmt::format("{} and {} more", text, ranks.size() - i);
    text += fmt::format("{}{}", i + 1 == ranks.size() ? " and " : ", ", ranks[i]);
  }
  return text;
}

}  // namespace

int Failure::exit_status() const {
  return WIFSIGNALED(wait_status) ? 128 + WTERMSIG(wait_status) : WEXITSTATUS(wait_status);
}

std::string Failure::how() const {
  if (!WIFSIGNALED(wait_status)) return fmt::format("exited with status {}", exit_status());
  const int signal = WTERMSIG(wait_status);
  return fmt::format("killed by {}{}", signal_name(signal),
                     WCOREDUMP(wait_status) ? ", core dumped" : "");
}

const Failure& first_of(const std::vector<Failure>& failures) {
  // A killed rank can take longer to exit than its peers take to notice and exit. A rank that loses
  // a peer exits with a status or by SIGABRT, so any other signal marks a cause.
  const auto killed = std::ranges::find_if(failures, [](const Failure& each) {
    return each.early && WIFSIGNALED(each.wait_status) && WTERMSIG(each.wait_status) != SIGABRT;
  });
  if (killed != failures.end() && !killed->secondary) return *killed;
  const auto own = std::ranges::find(failures, false, &Failure::secondary);
  return own != failures.end() ? *own : failures.front();
}

std::string describe(const std::vector<Failure>& failures) {
  const Failure& first = first_of(failures);
  std::string text = fmt::format("shoal: rank {} (pid {}) failed first: {}.\n", first.rank,
                                 first.pid, first.how());
  std::map<std::string, std::vector<int>> others;
  for (const Failure& failure : failures) {
    if (&failure != &first) others[failure.how()].push_back(failure.rank);
  }
  for (const auto& [how, ranks] : others) {
    text += fmt::format("shoal: then {}: {}.\n", list_ranks(ranks), how);
  }
  return text;
}

std::string signal_name(int signal) {
#if __GLIBC_PREREQ(2, 32)
  const char* name = sigabbrev_np(signal);
#else
  const char* name = signal > 0 && signal < NSIG ? sys_sigabbrev[signal] : nullptr;
#endif
  return name != nullptr ? fmt::format("SIG{}", name) : fmt::format("signal {}", signal);
}

SecondaryFailures::SecondaryFailures()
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

bool SecondaryFailures::includes(int rank) {
  constexpr int flags = SOCK_NONBLOCK | SOCK_CLOEXEC;
  while (Descriptor connection{accept4(listener_.get(), nullptr, nullptr, flags)}) {
    ucred peer{};
    socklen_t size = sizeof peer;
    if (getsockopt(connection.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
        peer.uid == geteuid()) {
      unread_.push_back(std::move(connection));
    }
  }
  std::erase_if(unread_, [&](const Descriptor& connection) {
    std::array<char, 16> text{};
    const ssize_t bytes = read(connection.get(), text.data(), text.size() - 1);
    if (bytes > 0) ranks_.insert(std::atoi(text.data()));
    return bytes >= 0 || errno != EAGAIN;
  });
  return ranks_.contains(rank);
}

}  // namespace shoal::cli
