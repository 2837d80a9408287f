#include "select/lane_cost.hpp"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "schedule/hosts.hpp"

namespace shoal::detail {
namespace {

// A full Ethernet frame is 1,514 bytes, of which TCP over IPv4 leaves 1,448 for data.
constexpr double wire_bytes_per_byte = 1514.0 / 1448;
// A message also ends in a frame that is not full, and has a header of its own.
constexpr double wire_bytes_per_message = 100;
constexpr int max_sampled_in_host = 32;

ChunkTime operator+(ChunkTime a, ChunkTime b) {
  return {a.fixed + b.fixed, a.per_byte + b.per_byte};
}
ChunkTime operator*(double times, ChunkTime a) { return {times * a.fixed, times * a.per_byte}; }
void operator+=(ChunkTime& a, ChunkTime b) { a = a + b; }
ChunkTime longer(ChunkTime a, ChunkTime b) {
  return {std::max(a.fixed, b.fixed), std::max(a.per_byte, b.per_byte)};
}

// The hosts with the most and the fewest ranks, and those where an algorithm over ranks or over
// hosts has its busiest member.
std::set<int> sampled_hosts(const Hosts& hosts, const Topology& topology) {
  std::set sampled{hosts.smallest(), hosts.largest()};
  for (const int host : representative_ranks(hosts.count())) sampled.insert(host);
  for (const int rank : representative_ranks(topology.ranks)) sampled.insert(topology.hosts[rank]);
  return sampled;
}

struct SampledRank {
  int rank;
  double weight;  // How many ranks it stands for.
};

// A ring enters and leaves a host by its first and last ranks, so those stand only for themselves.
std::vector<SampledRank> sampled_ranks(std::span<const int> ranks) {
  std::vector<SampledRank> samples{{ranks.front(), 1}};
  const int between = static_cast<int>(ranks.size()) - 2;
  const int taken = std::min(between, max_sampled_in_host - 2);
  for (int i = 0; i < taken; ++i) {
    samples.push_back({ranks[1 + i * between / taken], static_cast<double>(between) / taken});
  }
  if (ranks.size() > 1) samples.push_back({ranks.back(), 1});
  return samples;
}

// A host's link in both directions.
struct Traffic {
  ChunkTime busier() const { return longer(out, in); }

  ChunkTime out, in;
};

// What a rank does in a round, or the most that any does.
struct RoundTime {
  ChunkTime link;
  ChunkTime sockets;  // The processor's part in that, which goes on at the same time.
  ChunkTime inside;   // Everything within the host.
  double latency = 0;
  bool seen = false;
};

class LaneProfiler {
 public:
  LaneProfiler(BuildSchedule build, const Topology& topology, const Network& network, int width)
      : build_(build), topology_(topology), network_(network), width_(width) {}

  void add_host(std::span<const int> ranks) {
    traffic_.clear();
    sends_to_.clear();
    hears_from_.clear();
    slices_out_ = slices_in_ = 0;
    for (const SampledRank& sample : sampled_ranks(ranks)) add_rank(sample);
    // Over all rounds, since several passes are under way at once.
    const std::size_t partners = std::max({sends_to_.size(), hears_from_.size(), std::size_t{1}});
    const double slowdown = 1 + network_.contention * std::log2(partners);
    Traffic total;
    for (std::size_t round = 0; round < rounds_.size(); ++round) {
      traffic_[round].out.per_byte *= slowdown;
      traffic_[round].in.per_byte *= slowdown;
      rounds_[round].link = longer(rounds_[round].link, traffic_[round].busier());
      total.out += traffic_[round].out;
      total.in += traffic_[round].in;
    }
    lane_.link = longer(lane_.link, total.busier());
    lane_.link_slices = std::max({lane_.link_slices, slices_out_, slices_in_});
  }

  LaneProfile finish() {
    int seen = 0;
    for (const RoundTime& round : rounds_) {
      lane_.pass += time_of(round);
      seen += round.seen ? 1 : 0;
    }
    // In a long chain, the sampled ranks see only some of the hops.
    lane_.pass = static_cast<double>(lane_.rounds) / std::max(seen, 1) * lane_.pass;
    for (const std::vector<int>& rounds : active_rounds_) {
      ChunkTime held;
      for (const int round : rounds) held += time_of(rounds_[round]);
      lane_.held = longer(lane_.held, held);
    }
    return lane_;
  }

 private:
  ChunkTime time_of(const RoundTime& round) const {
    const double sharing = topology_.ranks_per_core;
    return longer(round.link, sharing * round.sockets) +
           sharing * (round.inside + ChunkTime{round.latency, 0});
  }

  void add_rank(SampledRank sample) {
    const Schedule schedule = build_({sample.rank, topology_.ranks, 0, topology_.hosts});
    lane_.slices = schedule.slices;
    lane_.rounds = schedule.rounds;
    rounds_.resize(schedule.rounds);
    traffic_.resize(schedule.rounds);
    std::vector<int> active;
    Load load;
    ChunkTime busy;
    for (auto step = schedule.steps.begin(); step != schedule.steps.end();) {
      const int round = active.emplace_back(step->round);
      RoundTime time;
      for (; step != schedule.steps.end() && step->round == round; ++step) {
        add_step(sample, *step, time, load);
      }
      RoundTime& most = rounds_[round];
      most = {most.link, longer(most.sockets, time.sockets), longer(most.inside, time.inside),
              std::max(most.latency, time.latency), true};
      busy += time.sockets + time.inside;
    }
    active_rounds_.insert(std::move(active));
    busy = topology_.ranks_per_core * busy;
    if (busy.per_byte >= lane_.processor.per_byte) lane_.load = load;
    lane_.processor = longer(lane_.processor, busy);
  }

  void add_step(SampledRank sample, const Step& step, RoundTime& time, Load& load) {
    const Fabric& fabric = topology_.fabric;
    int near = 0;
    int far = 0;
    double near_slices = 0;
    double far_slices = 0;
    double own_slices = 0;
    for (const StepOperand& operand : step.peer_side()) {
      const double slices = volume_at(step, step.sends() ? step.sources.front() : operand, width_);
      if (!operand.is_peer()) {
        own_slices += slices;
      } else if (const int host = topology_.hosts[operand.peer];
                 host == topology_.hosts[sample.rank]) {
        ++near;
        near_slices += slices;
      } else {
        ++far;
        far_slices += slices;
        (step.sends() ? sends_to_ : hears_from_).insert(host);
      }
    }
    load.messages += near + far;
    if (near > 0) time.latency = std::max(time.latency, fabric.round);
    if (far > 0) time.latency = std::max(time.latency, network_.round);
    time.sockets += {far * network_.message, far_slices * network_.byte_handled};
    const ChunkTime wire =
        sample.weight * network_.byte *
        ChunkTime{far * wire_bytes_per_message, far_slices * wire_bytes_per_byte};
    if (step.sends()) {
      const double copied = fabric.multicast ? near_slices / std::max(near, 1) : near_slices;
      traffic_[step.round].out += wire;
      time.inside += {near * fabric.message, copied * fabric.byte_sent};
      load.sent += copied + far_slices;
      slices_out_ += sample.weight * far_slices;
    } else {
      const double written = volume_at(step, step.destinations.front(), width_);
      const double local = own_slices + written;
      const double reduced = written * static_cast<double>(step.sources.size() - 1);
      traffic_[step.round].in += wire;
      time.inside += {near * fabric.message,
                      near_slices * fabric.byte_received + (local + reduced) * fabric.byte_local};
      load.received += near_slices + far_slices;
      slices_in_ += sample.weight * far_slices;
      load.local += local;
      load.reduced += reduced;
    }
  }

  BuildSchedule build_;
  const Topology& topology_;
  const Network& network_;
  int width_;
  LaneProfile lane_;
  std::vector<RoundTime> rounds_;
  std::vector<Traffic> traffic_;              // Of the current host, by round.
  std::set<int> sends_to_, hears_from_;       // The current host's partners.
  double slices_out_ = 0, slices_in_ = 0;     // Over the current host's link.
  std::set<std::vector<int>> active_rounds_;  // Of the sampled ranks.
};

// The seconds that a lane would take alone, and for which it keeps a link and a processor busy.
struct LaneTime {
  double passes = 0;
  double total = 0;
  double link = 0;
  double processor = 0;
  double posting = 0;  // The part of one pass's processor time that no size reduces.
};

LaneTime time_of(const LaneProfile& lane, double slice, double largest_chunk) {
  const double passes = std::max(std::ceil(slice / largest_chunk), 1.0);
  const double chunk = slice / passes;
  const double period = std::max(
      {lane.link.at(chunk), lane.processor.at(chunk), lane.held.at(chunk) / passes_in_flight});
  return {passes, lane.pass.at(chunk) + (passes - 1) * period, passes * lane.link.at(chunk),
          passes * lane.processor.at(chunk), lane.processor.fixed};
}

}  // namespace

LaneProfile lane_profile_of(BuildSchedule build, const Topology& topology, const Network& network,
                            int width) {
  const Hosts hosts(topology.hosts);
  LaneProfiler profiler(build, topology, network, width);
  for (const int host : sampled_hosts(hosts, topology)) profiler.add_host(hosts.ranks(host));
  return profiler.finish();
}

Cost cost_between_hosts(Collective collective, const Profile& profile, const Topology& topology,
                        std::size_t bytes) {
  const double slice = static_cast<double>(bytes) / profile.slices;
  const double chunk = static_cast<double>(chunk_bytes(collective, topology)) / profile.width;
  double share = profile.lanes.size() == 1 ? 1 : first_lane_share(topology);
  Cost cost;
  LaneTime all;
  for (const LaneProfile& lane : profile.lanes) {
    const LaneTime time = time_of(lane, share * slice, chunk);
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
  cost.moving = std::min(total, std::max(all.link, all.processor - computing));
  cost.computing = std::min(total - cost.moving, computing);
  cost.waiting = total - cost.moving - cost.computing;
  cost.passes = static_cast<std::size_t>(all.passes);
  return cost;
}

}  // namespace shoal::detail
