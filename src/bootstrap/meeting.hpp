// How ranks find each other. The host of the meeting listens at a local name made from the job's
// token, and for other hosts at a TCP port, its door. It hands the job's file to each local guest,
// and when all are ready, everybody's own. If any came by the door, all then exchange cards.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/descriptor.hpp"
#include "base/endpoint.hpp"
#include "base/settings.hpp"

namespace shoal::detail {

struct Meeting {
  int rank;
  int size;
  // Asked again whenever nobody answers, since a store may still hold an earlier job's.
  std::function<std::string()> token;
  bool may_host = true;
  Seconds timeout{};
  std::function<Descriptor()> make_job_file{};
  // Takes this rank's place in the job's file, and returns its own file.
  std::function<Descriptor(Descriptor)> enter{};

  // The rest may be left out where all ranks are in one host.
  // Where the door is, or nowhere if the meeting is in this host. Asked after `token`.
  std::function<std::vector<Endpoint>()> find_door{};
  bool may_be_here = false;  // Even so, since a setting names the door.
  // The door, if it is this rank's to open. A guest passes it to the host.
  std::function<Descriptor()> open_door{};
  bool needs_cards = false;
  // Gets an address at which other hosts reach this one, and whether the meeting's host is here.
  std::function<std::string(const Endpoint&, bool)> make_card{};
  std::function<void(const std::vector<std::string>&)> read_cards{};
};

// Returns each distinct file of the local ranks, once all have entered. None after using the door.
std::vector<Descriptor> meet(const Meeting& meeting);

}  // namespace shoal::detail
