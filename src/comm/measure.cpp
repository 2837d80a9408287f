#include "comm/measure.hpp"

#include <fmt/core.h>

#include <array>
#include <numeric>

#include "comm/comm_impl.hpp"

namespace shoal::detail {
namespace {

// Long enough to outlast a shaper's burst.
constexpr double enough_seconds = 0.25;
constexpr std::size_t max_bytes = std::size_t{64} << 20;
// Rates count packet headers, as the cost model expects.
constexpr double headers = 1.045;

// The first rank of each host sends to the next host while it receives from the last.
double measure(const Communicator& job, const std::vector<int>& hosts) {
  std::vector<int> firsts;
  for (int rank = 0; rank < job.size(); ++rank) {
    if (hosts[rank] == std::ssize(firsts)) firsts.push_back(rank);
  }
  const std::size_t host = hosts[job.rank()];
  for (std::size_t bytes = std::size_t{256} << 10;; bytes *= 2) {
    Batch batch;
    std::vector<std::byte> out(firsts[host] == job.rank() ? bytes : 0);
    std::vector<std::byte> in(out.size());
    if (!out.empty()) {
      batch.send(out, firsts[(host + 1) % firsts.size()])
          .recv(in, firsts[(host + firsts.size() - 1) % firsts.size()]);
    }
    job.barrier();
    const Clock::time_point start = Clock::now();
    job.run(batch);
    std::array seconds{Seconds(Clock::now() - start).count()};
    job.all_reduce(seconds, seconds, Reduce::max);
    if (seconds[0] >= enough_seconds || bytes >= max_bytes)
      return headers * static_cast<double>(bytes) / seconds[0];
  }
}

}  // namespace

void measure_networks(const std::shared_ptr<ProgressThread>& progress_thread, int networks,
                      const Settings& settings) {
  Context& context = *progress_thread->context();
  std::vector<int> everybody(context.hosts().size());
  std::iota(everybody.begin(), everybody.end(), 0);
  std::vector<Network> measured;
  for (int network = 0; network < networks; ++network) {
    Settings own = settings;
    own.first_network = network;
    // A concurrent algorithm would look for a network after the last.
    own.preference.forced = Family::mesh;
    const Communicator job(std::make_shared<CommImpl>(progress_thread, 2 + network, everybody,
                                                      context.allocator.rank(), "measuring", own));
    const double rate = measure(job, context.hosts());
    settings.log(LogLevel::info,
                 fmt::format("network {} carries {:.1f} Mbit/s", network, rate * 8e-6));
    context.net()->set_rate(network, rate);
    measured.push_back(Network::tcp(rate));
  }
  context.set_networks(std::move(measured));
}

}  // namespace shoal::detail
