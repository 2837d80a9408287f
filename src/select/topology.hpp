// The machine as the cost model sees it.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <vector>

#include "base/machine.hpp"
#include "schedule/domains.hpp"
#include "settings/settings.hpp"
#include "shoal/types.hpp"

namespace shoal::detail {

// What a message costs, in seconds, for crossing one level of a host.
struct Link {
  // These add to the `Fabric`'s.
  double round;
  double message;
  double byte_received;
  // The link's own time. The ranks of a domain share it.
  double shared_message;
  double shared_byte;
};

// What it costs, in seconds, to move data between two ranks of a host.
struct Fabric {
  double round;    // The latency until a message can be read.
  double message;  // To post one, or to take one.
  double byte_sent;
  double byte_received;
  double byte_local;                          // To read or write a byte of the rank's own.
  bool multicast;                             // One write serves all the readers of a send.
  std::array<Link, level_count - 1> links{};  // By `Level`.
};

// What it costs, in seconds, to move data between two hosts.
struct Network {
  static Network tcp(double bytes_per_second = 1.25e9);

  double round;
  double message;
  double byte_handled;  // The processor's time to send or to receive a byte.
  double byte;          // The link's time. A host's ranks share its link, which is full duplex.
  // Streams to different hosts compete for a link, and leave gaps as they back off. Each doubling
  // of those hosts adds this part to a byte's time.
  double contention = 0;
  bool has_rendezvous = false;  // A large message needs a handshake, as over UCX.
};

// All that a choice of algorithm may depend on. It is the same on every rank.
struct Topology {
  static Topology one_host(int ranks, double ranks_per_core = 1, CostFactors costs = {});

  int ranks;
  double ranks_per_core;
  Fabric fabric;
  std::vector<int> hosts{};  // Each rank's host. Empty for one host.
  // At least one if there are several hosts. A lane is one of the two schedules that a concurrent
  // algorithm runs at once. Only its second lane uses the second network.
  std::vector<Network> networks{};
  Caches caches{};  // The least of any rank of the job.
  // Where each rank lies in its host. Empty if all lie alike.
  std::vector<Location> locations{};

  bool spans_hosts() const { return !hosts.empty(); }
  // Numbers the domains anew, so that groups of one shape have equal locations.
  void set_locations(std::vector<Location> given);
  Domains domains() const { return Domains(ranks, hosts, locations); }
};

// The part of each slice that a concurrent algorithm sends over the first network.
double first_lane_share(const Topology& topology);

// Where the lanes meet in a slice of this length. It is on a cache line, so between two elements.
std::size_t first_lane_bytes(double share, std::size_t slice_bytes);

}  // namespace shoal::detail
