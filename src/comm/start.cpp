#include "comm/start.hpp"

#include <numeric>

#include "base/fail.hpp"
#include "bootstrap/interfaces.hpp"
#include "comm/measure.hpp"
#include "comm/roster.hpp"
#include "transport/shm/heap.hpp"

namespace shoal::detail {
namespace {

constexpr std::uint64_t world_id = 1;

std::shared_ptr<ProgressThread> enter(std::shared_ptr<Segment> segment, int rank, int threads) {
  return std::make_shared<ProgressThread>(
      std::make_shared<Context>(std::move(segment), rank, threads));
}

Descriptor own_heap() { return duplicate(Heap::of_this_process().file()); }

void open_own_heap(Segment& segment) {
  std::vector<Descriptor> heaps;
  heaps.push_back(own_heap());
  segment.open_heaps(std::move(heaps));
}

std::shared_ptr<ProgressThread> enter_alone(int rank, int size, int threads) {
  auto progress_thread = enter(std::make_shared<Segment>(Segment::make_file(size)), rank, threads);
  open_own_heap(progress_thread->context()->allocator.segment());
  return progress_thread;
}

// Null if the meeting was in another host, and so had no memory to share.
std::shared_ptr<ProgressThread> enter_by(Meeting meeting, int rank, int size, int threads) {
  std::shared_ptr<ProgressThread> progress_thread;
  meeting.make_job_file = [&] { return Segment::make_file(size); };
  meeting.enter = [&](Descriptor job_file) {
    progress_thread = enter(Segment::open(std::move(job_file)), rank, threads);
    return own_heap();
  };
  std::vector<Descriptor> heaps = meet(meeting);
  if (progress_thread) progress_thread->context()->allocator.segment().open_heaps(std::move(heaps));
  return progress_thread;
}

}  // namespace

Start::Start(const Options& options, std::string way, const Settings& inherited)
    : settings_(inherited.with(options)),
      name_(options.name.empty() ? "world" : options.name),
      way_(std::move(way)) {
  check_interfaces(settings_);
}

std::vector<Communicator> Start::all_at_once(int size) const {
  std::vector<std::shared_ptr<ProgressThread>> helpers(size);
  if (forces_network() && size > 1) {
    std::vector<Roster> rosters;
    std::vector<std::string> cards(size);
    const Mac key = make_nonce();
    for (int rank = 0; rank < size; ++rank) {
      cards[rank] = rosters.emplace_back(settings_, rank).make_card(Endpoint::loopback(), true);
    }
    for (int rank = 0; rank < size; ++rank) {
      rosters[rank].read_cards(cards, key);
      helpers[rank] = enter_alone(rank, size, settings_.threads);
      rosters[rank].place(*helpers[rank]->context());
    }
  } else {
    const auto segment = std::make_shared<Segment>(Segment::make_file(size));
    for (int rank = 0; rank < size; ++rank) helpers[rank] = enter(segment, rank, settings_.threads);
    open_own_heap(*segment);
    for (const auto& progress_thread : helpers) progress_thread->context()->survey_job();
  }
  std::vector<Communicator> worlds;
  worlds.reserve(size);
  for (const auto& progress_thread : helpers) worlds.push_back(world_of(progress_thread));
  return worlds;
}

Communicator Start::join(Meeting meeting) const {
  const int rank = meeting.rank;
  const int size = meeting.size;
  if (size == 1) return all_at_once(1).front();
  Roster roster(settings_, rank);
  meeting.timeout = settings_.time_to_start();
  meeting.needs_cards = forces_network();
  meeting.make_card = [&](const Endpoint& proven, bool with_host) {
    return roster.make_card(proven, with_host);
  };
  meeting.read_cards = [&](const std::vector<std::string>& cards, const Mac& key) {
    roster.read_cards(cards, key);
  };
  std::shared_ptr<ProgressThread> progress_thread =
      enter_by(meeting, rank, size, settings_.threads);
  if (!roster.is_read()) {
    if (forces_network())
      fail(ErrorCode::mismatch, "init: SHOAL_TRANSPORT is not the same on every rank.");
    progress_thread->context()->survey_job();
    return world_of(progress_thread);
  }
  if (forces_network()) {
    progress_thread = enter_alone(rank, size, settings_.threads);
  } else if (!progress_thread) {
    progress_thread = enter_by(roster.meeting_of_neighbours(), rank, size, settings_.threads);
  }
  roster.place(*progress_thread->context());
  if (settings_.measure_rates) measure_networks(progress_thread, roster.networks(), settings_);
  return world_of(progress_thread);
}

Communicator Start::world_of(const std::shared_ptr<ProgressThread>& progress_thread) const {
  const ShmAllocator& allocator = progress_thread->context()->allocator;
  std::vector<int> everybody(allocator.segment().ranks());
  std::iota(everybody.begin(), everybody.end(), 0);
  Communicator world(std::make_shared<CommImpl>(progress_thread, world_id, std::move(everybody),
                                                allocator.rank(), name_, settings_));
  settings_.log(
      LogLevel::info,
      fmt::format("\"{}\": rank {} of {}, by a full start from {} in {:.1f} us", name_,
                  world.rank(), world.size(), way_, Seconds(Clock::now() - began_).count() * 1e6));
  return world;
}

}  // namespace shoal::detail
