#include "comm/startup.hpp"

#include <algorithm>
#include <functional>

#include "base/fail.hpp"
#include "base/hash.hpp"
#include "base/process.hpp"
#include "bootstrap/interfaces.hpp"
#include "bootstrap/user_secret.hpp"
#include "comm/measure.hpp"
#include "comm/peer_table.hpp"
#include "support/printable.hpp"
#include "transport/shm/heap.hpp"

namespace shoal::detail {
namespace {

constexpr std::uint64_t world_id = 1;

// Makes the rank's engine state in the job's shared segment. The progress thread owns that state.
std::shared_ptr<ProgressThread> attach(std::shared_ptr<Segment> segment, int rank, int threads) {
  return std::make_shared<ProgressThread>(
      std::make_shared<Context>(std::move(segment), rank, threads));
}

Descriptor own_heap() { return duplicate(Heap::of_this_process().file()); }

void open_own_heap(Segment& segment) {
  std::vector<Descriptor> heaps;
  heaps.push_back(own_heap());
  segment.open_heaps(std::move(heaps));
}

// For a rank that shares memory with no other.
std::shared_ptr<ProgressThread> attach_alone(int rank, int size, int threads) {
  auto progress_thread = attach(std::make_shared<Segment>(Segment::make_file(size)), rank, threads);
  open_own_heap(progress_thread->context()->allocator.segment());
  return progress_thread;
}

// Null if the server is in another host, and so has no memory to share with this rank.
// Otherwise it sets any `inode` to that of the shared segment.
std::shared_ptr<ProgressThread> attach_by_bootstrap(Bootstrap bootstrap, int rank, int size,
                                                    int threads, std::uint64_t* inode = nullptr) {
  std::shared_ptr<ProgressThread> progress_thread;
  bootstrap.make_job_file = [&] { return Segment::make_file(size); };
  bootstrap.attach = [&](Descriptor job_file) {
    if (inode != nullptr) *inode = inode_of(job_file);
    progress_thread = attach(Segment::open(std::move(job_file)), rank, threads);
    return own_heap();
  };
  std::vector<Descriptor> heaps = run_bootstrap(bootstrap);
  if (progress_thread) progress_thread->context()->allocator.segment().open_heaps(std::move(heaps));
  return progress_thread;
}

// As "2 sockets, 8 cache domains".
std::string describe_levels(const Context& context) {
  const std::vector<Location>& locations = context.locations();
  const Domains domains(static_cast<int>(locations.size()), context.hosts(), locations);
  std::string text;
  for (int tier = 0; tier <= domains.last_tier(); ++tier) {
    if (!domains.is_physical(tier) || domains.count(tier) == 1) continue;
    text += fmt::format("{}{} {}s", text.empty() ? "" : ", ", domains.count(tier),
                        to_string(domains.level(tier)));
  }
  if (text.empty()) text = "none";
  if (const auto free = std::ranges::count(locations, Location::none, &Location::cache)) {
    text += fmt::format("; {} of {} ranks are not known to be pinned within one cache domain", free,
                        locations.size());
  }
  return text;
}

}  // namespace

Startup::Startup(const Options& options, std::string method, const Settings& inherited)
    : settings_(inherited.with(options)),
      name_(options.name.empty() ? "world" : options.name),
      method_(std::move(method)) {
  check_interfaces(settings_);
}

std::vector<Communicator> Startup::make_all_ranks(int size) const {
  std::vector<std::shared_ptr<ProgressThread>> progress_threads(size);
  if (forces_network() && size > 1) {
    std::vector<PeerTable> tables;
    std::vector<std::string> infos(size);
    const Mac key = make_nonce();
    for (int rank = 0; rank < size; ++rank) {
      infos[rank] = tables.emplace_back(settings_, rank).make_peer_info(Endpoint::loopback(), true);
    }
    for (int rank = 0; rank < size; ++rank) {
      tables[rank].set_peer_table(infos, key);
      progress_threads[rank] = attach_alone(rank, size, settings_.threads);
      tables[rank].configure(*progress_threads[rank]->context());
    }
  } else {
    const auto segment = std::make_shared<Segment>(Segment::make_file(size));
    for (int rank = 0; rank < size; ++rank)
      progress_threads[rank] = attach(segment, rank, settings_.threads);
    open_own_heap(*segment);
    for (const auto& progress_thread : progress_threads)
      progress_thread->context()->place_on_one_host();
  }
  std::vector<Communicator> worlds;
  worlds.reserve(size);
  const std::uint64_t job = random_word();
  for (const auto& progress_thread : progress_threads)
    worlds.push_back(finish(progress_thread, job));
  return worlds;
}

Communicator Startup::join(Bootstrap bootstrap) const {
  const int rank = bootstrap.rank;
  const int size = bootstrap.size;
  if (size == 1) return make_all_ranks(1).front();
  PeerTable table(settings_, rank);
  bootstrap.timeout = settings_.time_to_start();
  bootstrap.encrypts = settings_.encrypts;
  // Refuses a short token now: if it also differs from the others', this rank never joins.
  if (settings_.encrypts && environment("SHOAL_TOKEN")) encryption_secret();
  bootstrap.needs_peer_table = forces_network();
  bootstrap.make_peer_info = std::bind_front(&PeerTable::make_peer_info, &table);
  bootstrap.set_peer_table = std::bind_front(&PeerTable::set_peer_table, &table);
  std::uint64_t inode = 0;
  std::shared_ptr<ProgressThread> progress_thread =
      attach_by_bootstrap(bootstrap, rank, size, settings_.threads, &inode);
  if (!table.is_set()) {  // All ranks share one host.
    if (forces_network())
      fail(ErrorCode::mismatch, "init: SHOAL_TRANSPORT is not the same on every rank.");
    progress_thread->context()->place_on_one_host();
    const RankRecord& first = progress_thread->context()->allocator.segment().record(0);
    return finish(progress_thread, Hash().add(first.process).add(inode).value());
  }
  if (forces_network()) {
    progress_thread = attach_alone(rank, size, settings_.threads);
  } else if (!progress_thread) {
    progress_thread = attach_by_bootstrap(table.local_bootstrap(), rank, size, settings_.threads);
  }
  table.configure(*progress_thread->context());
  if (settings_.measure_rates) measure_networks(progress_thread, table.networks(), settings_);
  return finish(progress_thread, table.job_id());
}

Communicator Startup::finish(const std::shared_ptr<ProgressThread>& progress_thread,
                             std::uint64_t job) const {
  if (const auto folder = environment("SHOAL_TRACE")) {
    Context& context = *progress_thread->context();
    context.trace_file = TraceFile::create(
        *folder, {job, kernel_id(), context.allocator.rank(), context.allocator.segment().ranks()});
  }
  Communicator world = make_world(progress_thread, world_id, name_, settings_);
  settings_.log(LogLevel::info,
                fmt::format("\"{}\": rank {} of {}, by a full start from {} in {:.1f} us",
                            printable(name_), world.rank(), world.size(), method_,
                            Seconds(Clock::now() - start_time_).count() * 1e6));
  if (world.rank() == 0 && world.size() > 1 && settings_.logs(LogLevel::info)) {
    settings_.log(LogLevel::info,
                  "levels that divide the ranks: " + describe_levels(*progress_thread->context()));
  }
  return world;
}

}  // namespace shoal::detail
