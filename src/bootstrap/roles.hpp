// The server's and the client's sides of the protocol in bootstrap.hpp.
#pragma once

#include <optional>
#include <vector>

#include "bootstrap/bootstrap.hpp"
#include "bootstrap/socket.hpp"

namespace shoal::detail {

// The text of a `peer_info_request` packet.
struct PeerInfoRequest {
  Endpoint address;  // Where other hosts reach the server.
  // The job's key goes only over Unix sockets. A remote rank gets a salt, and derives the key.
  Nonce key_or_salt{};
};

// What a rank sends when an exception other than `Error`, such as an interrupt, ends its start.
Packet interruption_packet(int rank);

// Both return what `run_bootstrap` does. If the server throws, so do the clients that have joined.
std::vector<Descriptor> run_server(const Bootstrap& bootstrap, const Credentials& credentials,
                                   Socket listener, Clock::time_point deadline);
// Nothing if the server belongs to another job, or closed the connection before its welcome.
std::optional<std::vector<Descriptor>> run_client(const Bootstrap& bootstrap,
                                                  const Credentials& credentials, Socket server,
                                                  Clock::time_point deadline);

}  // namespace shoal::detail
