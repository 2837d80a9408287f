// The bootstrap server's listening sockets. It accepts connections, runs their handshakes, and
// hands on only those that have authenticated.
#pragma once

#include <list>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "bootstrap/handshake.hpp"
#include "bootstrap/socket.hpp"

namespace shoal::detail {

class BootstrapListener {
 public:
  struct Authenticated {
    Socket socket;
    Packet hello;
  };

  BootstrapListener(const Credentials& credentials, Socket local_listener, int ranks);
  ~BootstrapListener() { close(); }

  void add_listeners(std::vector<Descriptor> listeners);
  void close();
  // The TCP addresses, as in "10.0.0.1:29501, 10.0.1.1:29501". Empty if there is none.
  std::string addresses() const;

  // Appends the sockets to poll. After the poll, pass exactly those entries to `serve`.
  void watch(std::vector<pollfd>& sockets) const;
  std::vector<Authenticated> serve(std::span<const pollfd> polled);

  // When each rank was first claimed by a remote peer with the wrong user secret.
  const std::map<int, Clock::time_point>& denied_ranks() const { return denied_ranks_; }
  // Why this process cannot read its user secret, or empty.
  const std::string& secret_problem() const { return secret_problem_; }

 private:
  struct Unauthenticated {
    Socket socket;
    ServerHandshake handshake;
  };

  // False once the handshake is over.
  bool advance(Unauthenticated& connection, std::vector<Authenticated>& accepted);
  void add_connection(Socket socket);

  const Credentials& credentials_;
  int ranks_;
  int accepted_count_ = 0;
  std::optional<Socket> local_listener_;
  std::vector<Descriptor> listeners_;
  std::list<Unauthenticated> unauthenticated_;
  std::map<int, Clock::time_point> denied_ranks_;
  std::string secret_problem_;
};

}  // namespace shoal::detail
