#include "select/profile.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>
#include <utility>

#include "select/samples.hpp"

namespace shoal::detail {
namespace {

// A full Ethernet frame is 1,514 bytes, of which TCP over IPv4 leaves 1,448 for data.
constexpr double wire_bytes_per_byte = 1514.0 / 1448;
// A message also ends in a frame that is not full, and has a header of its own.
constexpr double wire_bytes_per_message = 100;
constexpr int network = static_cast<int>(Level::host);

ChunkTime operator+(ChunkTime a, ChunkTime b) {
  return {a.fixed + b.fixed, a.per_byte + b.per_byte};
}
ChunkTime operator*(double times, ChunkTime a) { return {times * a.fixed, times * a.per_byte}; }
void operator+=(ChunkTime& a, ChunkTime b) { a = a + b; }
ChunkTime longer(ChunkTime a, ChunkTime b) {
  return {std::max(a.fixed, b.fixed), std::max(a.per_byte, b.per_byte)};
}

// What a message pays to cross one level. The times per byte are for one slice.
struct Price {
  double latency;
  ChunkTime sending;
  ChunkTime receiving;
  ChunkTime link;
};
using Prices = std::array<Price, level_count>;

Prices prices_of(const Fabric& fabric, const Network& net) {
  Prices prices{};
  for (int level = 0; level < network; ++level) {
    const Link& link = fabric.links.at(level);
    const double message = fabric.message + link.message;
    prices.at(level) = {fabric.round + link.round,
                        {message, fabric.multicast ? 0 : fabric.byte_sent},
                        {message, fabric.byte_received + link.byte_received},
                        {link.shared_message, link.shared_byte}};
  }
  const ChunkTime handling{net.message, net.byte_handled};
  prices[network] = {net.round, handling, handling,
                     net.byte * ChunkTime{wire_bytes_per_message, wire_bytes_per_byte}};
  return prices;
}

// A processor's time. That for the network overlaps with the network's own.
struct Work {
  ChunkTime inside;
  ChunkTime sockets;
};
void operator+=(Work& a, const Work& b) { a = {a.inside + b.inside, a.sockets + b.sockets}; }
Work operator*(double times, const Work& a) { return {times * a.inside, times * a.sockets}; }
Work longer(const Work& a, const Work& b) {
  return {longer(a.inside, b.inside), longer(a.sockets, b.sockets)};
}

// What a host's ranks ask of its links, and of its cores.
struct Demand {
  void add(const Demand& other) {
    for (int level = 0; level < level_count; ++level) arriving[level] += other.arriving[level];
    leaving += other.leaving;
    work += other.work;
  }

  std::array<ChunkTime, level_count> arriving{};  // By the level that it crosses.
  ChunkTime leaving;                              // Over the network, which is full duplex.
  Work work;
};

// The most that anything has to do in a round.
struct RoundTime {
  Work links;
  Work busiest;
  Work mean;  // Over the ranks of a host.
  double latency = 0;
  bool seen = false;
};

class LaneProfiler {
 public:
  LaneProfiler(BuildSchedule build, RankInfo info, const Topology& topology, const Network& net)
      : build_(build),
        info_(info),
        domains_(*info.domains),
        topology_(topology),
        contention_(net.contention),
        prices_(prices_of(topology.fabric, net)) {}

  void add_host(int host, std::span<const SampledRank> samples) {
    host_ = {};
    for (const SampledRank& sample : samples) add_rank(sample);
    const std::span<const int> ranks = domains_.ranks(0, host);
    const std::array<int, level_count> links = links_in(ranks);
    // Over all rounds, since several passes are under way at once.
    const std::size_t partners =
        std::max({host_.sends_to.size(), host_.hears_from.size(), std::size_t{1}});
    const double slowdown = 1 + contention_ * std::log2(partners);
    const auto busiest_links = [&](const Demand& demand) {
      Work most{.inside = {}, .sockets = longer(demand.leaving, demand.arriving[network])};
      most.sockets.per_byte *= slowdown;
      for (int level = 0; level < network; ++level) {
        most.inside = longer(most.inside, 1.0 / links[level] * demand.arriving[level]);
      }
      return most;
    };
    const double per_rank = 1 / static_cast<double>(ranks.size());
    Demand total;
    for (std::size_t index = 0; index < rounds_.size(); ++index) {
      const Demand& demand = host_.rounds[index];
      rounds_[index].links = longer(rounds_[index].links, busiest_links(demand));
      rounds_[index].mean = longer(rounds_[index].mean, per_rank * demand.work);
      total.add(demand);
    }
    const Work link = busiest_links(total);
    lane_.link = longer(lane_.link, longer(link.inside, link.sockets));
    lane_.link_slices = std::max({lane_.link_slices, host_.slices_out, host_.slices_in});
    for (const auto& [work, load] : host_.ranks) {
      const Work shared = on_a_shared_core(work, per_rank * total.work);
      const ChunkTime busy = shared.inside + shared.sockets;
      if (busy.per_byte >= lane_.processor.per_byte) lane_.load = load;
      lane_.processor = longer(lane_.processor, busy);
    }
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
      // A rank also waits out the rounds between its own. Between hosts its other passes fill
      // those.
      ChunkTime held;
      if (topology_.spans_hosts()) {
        for (const int round : rounds) held += time_of(rounds_[round]);
      } else {
        for (int round = rounds.front(); round <= rounds.back(); ++round)
          held += time_of(rounds_[round]);
      }
      lane_.held = longer(lane_.held, held);
    }
    return lane_;
  }

 private:
  // What is known of the host whose ranks are being added.
  struct Host {
    std::vector<Demand> rounds;
    std::vector<std::pair<Work, Load>> ranks;
    std::set<int> sends_to, hears_from;  // Other hosts.
    double slices_out = 0, slices_in = 0;
  };

  // Each domain has a link, and the messages that cross a level are taken to spread over them all.
  // Those that cross nothing go through their own domain's cache.
  std::array<int, level_count> links_in(std::span<const int> ranks) const {
    std::array<int, level_count> links{};
    links.fill(1);
    for (int tier = 1; tier <= domains_.last_tier(); ++tier) {
      if (!domains_.is_physical(tier)) continue;
      links[0] = links[static_cast<int>(domains_.level(tier))] =
          domains_.domain_of(tier, ranks.back()) - domains_.domain_of(tier, ranks.front()) + 1;
    }
    return links;
  }

  // A rank that shares its core also waits out its neighbours' work. The kernel's part in a message
  // between hosts holds up the other end too, so there the busiest rank counts for each neighbour.
  Work on_a_shared_core(const Work& own, const Work& mean) const {
    const double neighbours = topology_.ranks_per_core - 1;
    return {own.inside + neighbours * mean.inside, own.sockets + neighbours * own.sockets};
  }

  ChunkTime time_of(const RoundTime& round) const {
    const Work most = longer(round.links, on_a_shared_core(round.busiest, round.mean));
    return most.inside + most.sockets + ChunkTime{topology_.ranks_per_core * round.latency, 0};
  }

  void add_rank(SampledRank sample) {
    info_.rank = sample.rank;
    const Schedule schedule = build_(info_);
    lane_.slices = schedule.data_slices();
    lane_.chunks = schedule.slices;
    lane_.rounds = schedule.rounds;
    rounds_.resize(schedule.rounds);
    host_.rounds.resize(schedule.rounds);
    std::vector<int> active;
    auto& [busy, load] = host_.ranks.emplace_back();
    for (auto step = schedule.steps.begin(); step != schedule.steps.end();) {
      const int round = step->round;
      const int messages_before = load.messages;
      Work work;
      for (; step != schedule.steps.end() && step->round == round; ++step) {
        work += price_step(sample, *step, load);
      }
      rounds_[round].busiest = longer(rounds_[round].busiest, work);
      rounds_[round].seen = true;
      host_.rounds[round].work += sample.weight * work;
      busy += work;
      if (load.messages > messages_before) active.push_back(round);
    }
    if (!active.empty()) active_rounds_.insert(std::move(active));
  }

  Work price_step(SampledRank sample, const Step& step, Load& load) {
    const Fabric& fabric = topology_.fabric;
    const auto volume = [&](StepOperand at) { return volume_at(step, at, info_.partial_width); };
    Work work;
    double local = 0;
    double written_once = 0;
    for (const StepOperand& operand : step.peer_side()) {
      const double slices = volume(step.sends() ? step.sources.front() : operand);
      if (!operand.is_peer()) {
        local += slices;
        continue;
      }
      const Level level = domains_.crossing(sample.rank, operand.peer);
      (level == Level::host ? work.sockets : work.inside) +=
          price_message(sample, step, operand.peer, level, slices);
      ++load.messages;
      if (step.sends() && fabric.multicast && level != Level::host) {
        written_once = slices;
      } else {
        (step.sends() ? load.sent : load.received) += slices;
      }
    }
    if (step.sends()) {
      load.sent += written_once;
      work.inside.per_byte += written_once * fabric.byte_sent;
      return work;
    }
    const double written = volume(step.destinations.front());
    const double reduced = written * static_cast<double>(step.sources.size() - 1);
    load.local += local + written;
    load.reduced += reduced;
    work.inside.per_byte += (local + written + reduced) * fabric.byte_local;
    return work;
  }

  // Charges the link, and returns the rank's own time. Each reader of a multicast fetches it
  // across.
  ChunkTime price_message(SampledRank sample, const Step& step, int other, Level level,
                          double slices) {
    const Price& price = prices_[static_cast<int>(level)];
    const auto of_slices = [&](ChunkTime time) {
      return ChunkTime{time.fixed, slices * time.per_byte};
    };
    rounds_[step.round].latency = std::max(rounds_[step.round].latency, price.latency);
    Demand& demand = host_.rounds[step.round];
    const ChunkTime link = sample.weight * of_slices(price.link);
    if (!step.sends()) demand.arriving[static_cast<int>(level)] += link;
    if (level == Level::host) {
      if (step.sends()) demand.leaving += link;
      (step.sends() ? host_.sends_to : host_.hears_from).insert(domains_.domain_of(0, other));
      (step.sends() ? host_.slices_out : host_.slices_in) += sample.weight * slices;
    }
    return of_slices(step.sends() ? price.sending : price.receiving);
  }

  BuildSchedule build_;
  RankInfo info_;
  const Domains& domains_;
  const Topology& topology_;
  double contention_;
  Prices prices_;
  LaneProfile lane_;
  std::vector<RoundTime> rounds_;
  Host host_;
  std::set<std::vector<int>> active_rounds_;  // In which each sampled rank has messages.
};

}  // namespace

Profile profile_of(const Algorithm& algorithm, const Topology& topology, const Domains& domains,
                   int width, Sampling sampling) {
  const RankInfo info{
      0, topology.ranks, 0, topology.hosts, &domains, algorithm.has_partials() ? width : 0};
  const bool by_tier = !algorithm.traits().is_flat || domains.outermost_tier();
  Profile profile{.width = std::max(info.partial_width, 1)};
  for (const auto build : {algorithm.build, algorithm.build_second}) {
    if (build == nullptr) continue;
    LaneProfiler profiler(
        build, info, topology,
        topology.spans_hosts() ? topology.networks.at(profile.lanes.size()) : Network{});
    for (const int host : sampled_hosts(domains)) {
      std::vector<SampledRank> samples;
      if (sampling == Sampling::some_ranks) {
        samples = sampled_ranks(domains, host, by_tier);
      } else {
        for (const int rank : domains.ranks(0, host)) samples.push_back({rank, 1});
      }
      profiler.add_host(host, samples);
    }
    profile.lanes.push_back(profiler.finish());
    profile.slices = profile.lanes.back().slices;
    profile.rounds = std::max(profile.rounds, profile.lanes.back().rounds);
  }
  return profile;
}

}  // namespace shoal::detail
