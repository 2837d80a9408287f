// How the ranks of a starting job find each other. One is the server, and the rest are clients.
//
// The server listens on a Unix socket whose name comes from the job's credentials, and for other
// hosts on TCP ports. Each client authenticates (handshake.hpp), and then:
//
//   server: welcome  with the job's shared-memory file, if the client is local
//   client: ready    with its own heap file, if it is local, and whether it encrypts
//   ...              if the job needs a network, all ranks exchange their addresses (peer info)
//   server: files    all local ranks' heap files, to each local client
//   server: start
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/endpoint.hpp"
#include "bootstrap/handshake.hpp"
#include "support/clock.hpp"
#include "support/descriptor.hpp"

namespace shoal::detail {

// One rank's arguments to `run_bootstrap`.
struct Bootstrap {
  int rank;
  int size;
  // Called again whenever no server answers, since a store may still hold an earlier job's
  // credentials. Returns nothing while rank 0 has yet to publish them.
  std::function<std::optional<Credentials>()> credentials;
  // Of the ranks that may, the first to bind the Unix socket becomes the server.
  bool may_serve = true;
  Seconds timeout{};
  bool encrypts = false;  // The server checks that all ranks agree.
  std::function<Descriptor()> make_job_file{};
  // Registers this rank in the job's file, and returns its own heap file.
  std::function<Descriptor(Descriptor job_file)> attach{};

  // The remaining fields may be left out if all ranks are in one host.

  // The server's TCP addresses, or none if it is known to be local. Called after `credentials`.
  std::function<std::vector<Endpoint>()> find_server{};
  // Set if those addresses come from a setting such as MASTER_ADDR, which may name this very host.
  bool server_may_be_local = false;
  // Returns the TCP listeners that it has opened since the last call. It is polled while ranks are
  // missing, so that it can put off listening. A local client passes the result to the server.
  std::function<std::vector<Descriptor>()> open_listeners{};
  // Has the ranks exchange peer info even if all are local.
  bool needs_peer_table = false;
  // Returns this rank's peer info, which has the same length on every rank. Other hosts reach this
  // one at `reachable`. A rank `is_near_server` if it is the server or one of its local clients.
  std::function<std::string(const Endpoint& reachable, bool is_near_server)> make_peer_info{};
  // Receives every rank's peer info, and a common key that has crossed no network.
  std::function<void(const std::vector<std::string>& infos, const Mac& job_key)> set_peer_table{};
};

// Blocks until all ranks have joined. Returns the distinct heap files of the server and its local
// clients, or none if this rank joined over TCP.
std::vector<Descriptor> run_bootstrap(const Bootstrap& bootstrap);

}  // namespace shoal::detail
