// How ranks find each other. The host of the meeting listens at a local name made from the job's
// credentials, and for other hosts at TCP ports, its door. It hands the job's file to each local
// guest, and when all are ready, everybody's own. If any came by the door, all then exchange cards.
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

struct Meeting {
  int rank;
  int size;
  // Asked again whenever nobody answers, since a store may still hold an earlier job's. Nothing
  // while rank 0 has yet to put them there.
  std::function<std::optional<Credentials>()> credentials;
  bool may_host = true;
  Seconds timeout{};
  std::function<Descriptor()> make_job_file{};
  // Takes this rank's place in the job's file, and returns its own file.
  std::function<Descriptor(Descriptor)> enter{};

  // The rest may be left out where all ranks are in one host.
  // Where the door is, or nowhere if the meeting is in this host. Asked after `credentials`.
  std::function<std::vector<Endpoint>()> find_door{};
  bool may_be_here = false;  // Even so, since a setting names the door.
  // Asked again and again while ranks are missing, so that it can put off listening. Returns the
  // listeners that it has opened since the last call. A guest passes them to the host.
  std::function<std::vector<Descriptor>()> open_door{};
  bool needs_cards = false;
  // Gets an address at which other hosts reach this one, and whether the meeting's host is here.
  std::function<std::string(const Endpoint&, bool)> make_card{};
  // Also gets a key that all ranks share, and that has crossed no network.
  std::function<void(const std::vector<std::string>&, const Mac&)> read_cards{};
};

// Returns each distinct file of the local ranks, once all have entered. None after using the door.
std::vector<Descriptor> meet(const Meeting& meeting);

}  // namespace shoal::detail
