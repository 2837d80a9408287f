// Which algorithm a call gets, and why, computed without starting any rank.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "shoal/error.hpp"
#include "shoal/export.hpp"
#include "shoal/types.hpp"

namespace shoal {

/// The call to explain. With no `machine`, each rank has a core of its own in a host with no
/// levels.
struct ExplainRequest {
  /// How a host's ranks are pinned, each to one core. Fewer ranks than cores are spread evenly.
  enum class Placement : std::uint8_t {
    blocks,       ///< Consecutive ranks are neighbours, as under `shoal run`.
    round_robin,  ///< They take the sockets in turn, or whatever the outermost level is.
  };

  Collective collective = Collective::all_reduce;  ///< Any but `send` and `recv`.
  int ranks = 1;          ///< Up to 65,536. With a `machine`, 0 means one for each core.
  std::size_t bytes = 0;  ///< The larger of a rank's two buffers.
  DataType type = DataType::float32;
  int root = 0;
  int rank = 0;             ///< Whose steps to list.
  std::string algorithm{};  ///< Forces an algorithm where it applies, in place of SHOAL_ALGORITHM.
  /// Each rank's host, as any number that is not negative. Empty for one host.
  std::vector<int> hosts{};
  Reduce op = Reduce::sum;  ///< With the type, it decides how wide partial results are.
  /// Every host, in hwloc's synthetic syntax, as "package:2 numa:2 l3:4 core:8". Or "this".
  std::string machine{};
  Placement placement = Placement::blocks;
};

/// An algorithm cuts the data into slices, and is run in passes, each over a chunk of every slice.
/// A pass consists of rounds, which count from 1.
struct Explanation {
  /// The times are in seconds. They and the amounts are for the whole call on its busiest rank.
  struct Candidate {
    double seconds() const { return waiting + moving + computing; }

    std::string algorithm;
    std::string excluded;  ///< Why it may not be chosen, or empty.
    int slices = 1;
    int rounds = 1;
    std::size_t passes = 1;
    double waiting = 0;     ///< Latency: waiting for messages to arrive.
    double moving = 0;      ///< Sending and receiving messages.
    double computing = 0;   ///< Reducing, and copying within the rank.
    double messages = 0;    ///< Sent and received.
    double bytes_sent = 0;  ///< A copy that several peers read counts once.
    double bytes_received = 0;
    double bytes_reduced = 0;
    double link_bytes = 0;  ///< What leaves or enters the busiest host, whichever is more.
  };

  enum class Place : std::uint8_t { input, output, scratch, peer };
  /// A source or destination of a step: one of the rank's buffers, or a peer.
  struct End {
    Place place = Place::input;
    int peer = -1;
    int slice = -1;  ///< In a lane that gathers: the slice that is read, if not the step's own.
  };

  /// A step copies one source to its destinations, or reduces several sources in order.
  struct Step {
    int round = 1;
    /// The slices first, first + stride, ..., modulo the number of slices.
    int first_slice = 0;
    int slice_count = 1;
    int slice_stride = 1;
    std::vector<int> listed_slices;  ///< If not empty, the step covers these slices instead.
    std::vector<End> sources;
    std::vector<End> destinations;
    bool completes = false;  ///< The reduction has every contribution, so an average divides here.
  };

  struct Message {
    int from = 0;
    int to = 0;
    int slices = 1;
    bool reduced = false;  ///< The receiver reduces it, as opposed to storing it.
    /// In a round, a pictured rank's messages to ranks outside the picture are merged into one
    /// that names the lowest of them, and likewise its messages from such ranks.
    int count = 1;
  };
  struct Round {
    int number = 1;
    std::vector<Message> messages;  ///< By sender, then receiver.
  };

  struct Network {
    std::string interface;  ///< Empty if no rate is set, so that a default is assumed.
    double bytes_per_second = 0;
  };

  /// A schedule over a part of every slice. Lanes run at the same time, lane n on network n.
  struct Lane {
    std::string algorithm;
    double share = 1;  ///< Of each slice.
    int rounds = 1;
    std::vector<Step> steps;  ///< All of one pass, for the requested rank.
    /// All rounds if there are at most 32, and otherwise the first 10 and the last 4.
    std::vector<Round> pictured_rounds;
    /// The data is one slice, and the scratch has one such slice for each rank, in which inputs are
    /// collected unreduced.
    bool gathers = false;
  };

  /// The ranks' domains at one level, and what the chosen algorithm sends between them.
  struct Level {
    std::string name;  ///< "host", "socket", "NUMA node", "cache domain" or "rank".
    int count = 1;
    std::vector<int> domains;  ///< Each rank's, counted over all hosts. Empty for "rank".
    /// For the whole call at its own size. A message counts at the outermost level that it crosses,
    /// and a send to several peers once for each.
    double messages = 0;
    double bytes = 0;
  };
  /// Counting takes time that grows with the square of the ranks, so it stops here.
  static constexpr int max_counted_ranks = 1024;

  const Candidate& chosen() const { return candidates[choice]; }

  /// Sizes from one power of two up to the next share a choice. The candidates are priced at this
  /// size, the lowest of that range.
  std::size_t priced_bytes = 0;
  std::vector<Candidate> candidates;  ///< Those that have a schedule for these hosts and networks.
  std::size_t choice = 0;
  std::string forced;           ///< The algorithm that was asked for, or empty.
  std::string forcing_ignored;  ///< Why it does not apply, or empty.
  bool reproducible = false;

  int hosts = 1;
  std::vector<Network> networks;  ///< Empty for one host.
  std::vector<Lane> lanes;        ///< Two for concurrent_mesh_nhr, and otherwise one.

  /// The ranks whose messages `Lane::pictured_rounds` lists: all, if there are at most 16.
  /// Otherwise 12 consecutive ones, starting at the root or, if there is none, including the
  /// requested rank. In hosts with levels, they are a few from two domains at each level. They are
  /// grouped by host and domain.
  std::vector<int> pictured_ranks;

  int ranks = 1;
  /// From the outside in, those that divide the ranks. The last is always "rank". Their messages
  /// and bytes are counted only for a request with a `machine`, and up to `max_counted_ranks`.
  std::vector<Level> levels;
  bool levels_are_counted = false;
};

/// Makes the choice that a communicator would, under this process's SHOAL_ALGORITHM,
/// SHOAL_REPRODUCIBLE, SHOAL_COSTS and SHOAL_BANDWIDTH. Any thread may call it. Unless it counts
/// messages, time and memory grow linearly with the ranks. A bad request throws an `Error` with the
/// code `invalid_argument`.
SHOAL_API Explanation explain(const ExplainRequest& request);

/// Whether the collective has an algorithm of that family, as "ring".
SHOAL_API bool has_algorithm(Collective collective, std::string_view family);

}  // namespace shoal
