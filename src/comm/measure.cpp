#include "comm/measure.hpp"

#include <fmt/core.h>

#include <array>

#include "comm/comm_impl.hpp"

namespace shoal::detail {
namespace {

// Long enough to outlast a traffic shaper's burst allowance.
constexpr double min_seconds = 0.25;
constexpr std::size_t max_bytes = std::size_t{64} << 20;
// The cost model expects rates that include packet headers.
constexpr double header_overhead = 1.045;

// Returns bytes per second, as the hosts' first ranks send to each other in a ring.
double measure(const Communicator& job, const std::vector<int>& hosts) {
  std::vector<int> first_ranks;
  for (int rank = 0; rank < job.size(); ++rank) {
    if (hosts[rank] == std::ssize(first_ranks)) first_ranks.push_back(rank);
  }
  const std::size_t host = hosts[job.rank()];
  for (std::size_t bytes = std::size_t{256} << 10;; bytes *= 2) {
    Batch batch;
    std::vector<std::byte> out(first_ranks[host] == job.rank() ? bytes : 0);
    std::vector<std::byte> in(out.size());
    if (!out.empty()) {
      batch.send(out, first_ranks[(host + 1) % first_ranks.size()])
          .recv(in, first_ranks[(host + first_ranks.size() - 1) % first_ranks.size()]);
    }
    job.barrier();
    const Clock::time_point start = Clock::now();
    job.run(batch);
    std::array seconds{Seconds(Clock::now() - start).count()};
    job.all_reduce(seconds, seconds, Reduce::max);
    if (seconds[0] >= min_seconds || bytes >= max_bytes)
      return header_overhead * static_cast<double>(bytes) / seconds[0];
  }
}

}  // namespace

void measure_networks(const std::shared_ptr<ProgressThread>& progress_thread, int networks,
                      const Settings& settings) {
  Context& context = *progress_thread->context();
  std::vector<Network> measured;
  for (int network = 0; network < networks; ++network) {
    Settings own = settings;
    own.first_network = network;
    // A concurrent algorithm would also use the next network, which the last one does not have.
    own.preference.forced = Family::mesh;
    const Communicator job = make_world(progress_thread, 2 + network, "measuring", own);
    const double rate = measure(job, context.hosts());
    settings.log(LogLevel::info,
                 fmt::format("network {} carries {:.1f} Mbit/s", network, rate * 8e-6));
    context.net()->set_rate(network, rate);
    measured.push_back(Network::tcp(rate));
    measured.back().has_rendezvous = settings.transport == Transport::ucx;
  }
  context.set_networks(std::move(measured));
}

}  // namespace shoal::detail
