// The listeners of a starting job, and the connections on them that have yet to prove the secret.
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

class Acceptor {
 public:
  struct Accepted {
    Socket socket;
    Packet hello;
  };

  Acceptor(const Credentials& credentials, Socket local_listener, int ranks);
  Acceptor(const Acceptor&) = delete;
  Acceptor& operator=(const Acceptor&) = delete;
  ~Acceptor() { close(); }

  void add_listeners(std::vector<Descriptor> listeners);
  void close();
  // As "10.0.0.1:29501, 10.0.1.1:29501", or empty with no TCP listener.
  std::string addresses() const;

  // Appends what to wait for. `serve` takes just those entries, after the wait.
  void watch(std::vector<pollfd>& sockets) const;
  std::vector<Accepted> serve(std::span<const pollfd> polled);

  // When each rank was first claimed by a remote peer with another user's secret. Unproven.
  const std::map<int, Clock::time_point>& denied_ranks() const { return denied_ranks_; }
  // Why this process has no user's secret, or empty.
  const std::string& secret_problem() const { return secret_problem_; }

 private:
  struct Pending {
    Socket socket;
    ServerHandshake handshake;
  };

  // False once the handshake is over.
  bool advance(Pending& pending, std::vector<Accepted>& accepted);
  void add_pending(Socket socket);

  const Credentials& credentials_;
  int ranks_;
  int accepted_count_ = 0;
  std::optional<Socket> local_listener_;
  std::vector<Descriptor> listeners_;
  std::list<Pending> pending_;
  std::map<int, Clock::time_point> denied_ranks_;
  std::string secret_problem_;
};

}  // namespace shoal::detail
