#include "bootstrap/bootstrap.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "bootstrap/roles.hpp"

namespace shoal::detail {
namespace {

// Prefers the Unix socket. Otherwise it tries TCP, and sets `addresses` to where it looked.
std::optional<Socket> connect_to_server(const Bootstrap& bootstrap, const std::string& name,
                                        std::vector<Endpoint>& addresses) {
  if (auto local = Socket::connect_local(name)) return local;
  if (bootstrap.find_server) addresses = bootstrap.find_server();
  std::optional<Socket> remote = Socket::connect_tcp(addresses, bootstrap.server_may_be_local);
  if (!remote) return std::nullopt;
  // The server binds its Unix socket before any TCP port, so if it is local, this finds it now.
  if (auto local = Socket::connect_local(name)) return local;
  return remote;
}

}  // namespace

Packet interruption_packet(int rank) {
  return {.kind = Packet::Kind::error,
          .code = ErrorCode::aborted,
          .text = fmt::format(
              "init: rank {} was interrupted by an exception while the job was starting.", rank)};
}

std::vector<Descriptor> run_bootstrap(const Bootstrap& bootstrap) {
  using namespace std::chrono_literals;
  const Clock::time_point deadline = deadline_after(bootstrap.timeout);
  // The ranks of a large job poll less often, so that they do not overload a store.
  const std::chrono::microseconds max_pause = 50ms + bootstrap.size * 20us;
  for (std::chrono::microseconds pause = 100us;; pause = std::min(2 * pause, max_pause)) {
    const std::optional<Credentials> credentials = bootstrap.credentials();
    std::vector<Endpoint> addresses;
    if (credentials) {
      const std::string name = credentials->socket_name();
      if (auto listener = bootstrap.may_serve ? Socket::listen_local(name) : std::nullopt) {
        return run_server(bootstrap, *credentials, std::move(*listener), deadline);
      }
      if (auto socket = connect_to_server(bootstrap, name, addresses)) {
        if (auto files = run_client(bootstrap, *credentials, std::move(*socket), deadline))
          return std::move(*files);
      }
    }
    if (Clock::now() >= deadline) {
      fail(ErrorCode::timeout, "init: timed out after {:g} s: {} never started, {}.",
           bootstrap.timeout.count(), bootstrap.may_serve ? "the rest of the job" : "rank 0",
           !credentials        ? "or uses another store: its key is missing"
           : addresses.empty() ? "or is in a host whose address is unknown"
                               : fmt::format("has another token or version of Shoal, or cannot be "
                                             "reached at {}",
                                             addresses.front().text()));
    }
    sleep_interruptibly(pause);
  }
}

}  // namespace shoal::detail
