#include "select/cost.hpp"

#include <algorithm>
#include <cmath>

namespace shoal::detail {
namespace {

// The seconds that a lane would take alone, and for which it keeps a link and a processor busy.
struct LaneTime {
  double passes = 0;
  double total = 0;
  double link = 0;
  double processor = 0;
  double posting = 0;  // The part of one pass's processor time that no size reduces.
};

// How many passes a rank has under way at once.
int overlap_of(Collective collective, const Profile& profile, const Topology& topology) {
  if (topology.spans_hosts()) return passes_in_flight;
  // Where data flows only one way, a sender runs ahead of its readers until the channel is full.
  constexpr int cells_in_a_channel = 15;
  return has_root(collective) && profile.slices == 1 ? cells_in_a_channel : 1;
}

// If what a rank stages in a pass outgrows its share of the cache, the data goes through memory.
double slowdown_of(double staged_bytes, const Topology& topology) {
  const auto share = static_cast<double>(topology.caches.last);
  return !topology.spans_hosts() && share != 0 && staged_bytes > share ? 2.5 : 1;
}

LaneTime time_of(const LaneProfile& lane, double slice, double largest_chunk, int overlap,
                 double slowdown) {
  const double passes = std::max(std::ceil(slice / largest_chunk), 1.0);
  const double chunk = slowdown * slice / passes;
  const double period =
      std::max({lane.link.at(chunk), lane.processor.at(chunk), lane.held.at(chunk) / overlap});
  return {passes, lane.pass.at(chunk) + (passes - 1) * period, passes * lane.link.at(chunk),
          passes * lane.processor.at(chunk), lane.processor.fixed};
}

}  // namespace

Cost cost_of(Collective collective, const Profile& profile, const Topology& topology,
             std::size_t bytes) {
  const double slice = static_cast<double>(bytes) / profile.slices;
  const double chunk =
      static_cast<double>(chunk_bytes(collective, topology, profile.lanes.front().chunks)) /
      profile.width;
  const int overlap = overlap_of(collective, profile, topology);
  double share = profile.lanes.size() == 1 ? 1 : first_lane_share(topology);
  Cost cost;
  LaneTime all;
  for (const LaneProfile& lane : profile.lanes) {
    const double staged = lane.load.sent * std::min(share * slice, chunk);
    const LaneTime time =
        time_of(lane, share * slice, chunk, overlap, slowdown_of(staged, topology));
    // The lanes have a link each but share the processor, so each waits for the other's posting.
    all = {
        std::max(all.passes, time.passes),
        all.passes == 0 ? time.total : std::max(all.total + time.posting, time.total + all.posting),
        std::max(all.link, time.link), all.processor + time.processor, time.posting};
    cost.load.messages += lane.load.messages;
    for (double Load::*volume : {&Load::sent, &Load::received, &Load::local, &Load::reduced}) {
      cost.load.*volume += share * (lane.load.*volume);
    }
    cost.link_bytes += share * slice * lane.link_slices;
    share = 1 - share;
  }

  // What overlaps is shown as moving.
  const double total = std::max(all.total, all.processor);
  const double computing =
      slice * (cost.load.local + cost.load.reduced) * topology.fabric.byte_local;
  cost.moving = std::clamp(std::max(all.link, all.processor - computing), 0.0, total);
  cost.computing = std::min(total - cost.moving, computing);
  cost.waiting = total - cost.moving - cost.computing;
  cost.passes = static_cast<std::size_t>(all.passes);
  return cost;
}

}  // namespace shoal::detail
