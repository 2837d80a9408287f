#include "transport/shm/segment.hpp"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>

#include "base/bounds.hpp"
#include "base/fail.hpp"
#include "base/wire.hpp"
#include "support/clock.hpp"
#include "transport/shm/heap.hpp"

namespace shoal::detail {
namespace {

// The file has a header, the records, each region's table of windows, and then the windows.
struct alignas(RankRecord) SegmentHeader {
  std::uint32_t version;
  int ranks;
  std::atomic<std::uint64_t> file_end;
};
static_assert(max_ranks <= std::uint64_t{1} << (64 - Region::offset_bits));

std::size_t head_bytes(int ranks) { return sizeof(SegmentHeader) + ranks * sizeof(RankRecord); }

std::uint64_t table_start(int ranks, int rank) {
  return head_bytes(ranks) + rank * Region::table_bytes;
}

struct flock byte_of(int rank) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = rank, .l_len = 1, .l_pid = 0};
}

// A query that fails proves no death, so it counts as locked.
bool is_unlocked(int file, int rank) {
  struct flock lock = byte_of(rank);
  return fcntl(file, F_OFD_GETLK, &lock) == 0 && lock.l_type == F_UNLCK;
}

// The kernel searches all ranks' locks for each test, so peers share one test of a rank per period.
bool is_time_to_test(RankRecord& record) {
  constexpr std::uint64_t period = Clock::duration(std::chrono::milliseconds(5)).count();
  const std::uint64_t now = Clock::now().time_since_epoch().count();
  std::uint64_t last = record.lock_tested_at;
  // Unsigned, so that a timestamp from a time namespace whose clock is ahead delays no test.
  return now - last >= period && record.lock_tested_at.compare_exchange_strong(last, now);
}

bool lock_robust_mutex(pthread_mutex_t& mutex) {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  const bool made = pthread_mutex_init(&mutex, &attributes) == 0;
  pthread_mutexattr_destroy(&attributes);
  return made && pthread_mutex_lock(&mutex) == 0;
}

// The C library may make a robust mutex though the kernel will never mark it.
bool has_robust_list() {
  void* head = nullptr;
  std::size_t bytes = 0;
  return syscall(SYS_get_robust_list, 0, &head, &bytes) == 0 && head != nullptr;
}

}  // namespace

Descriptor Segment::make_file(int ranks) {
  Descriptor file = make_memory_file(file_name, 0);
  commit_file(file.get(), 0, head_bytes(ranks));
  SegmentHeader header{};
  header.version = wire_version;
  header.ranks = ranks;
  header.file_end = table_start(ranks, ranks);
  if (pwrite(file.get(), &header, sizeof header, 0) != sizeof header) {
    fail_system("write to shared memory");
  }
  return file;
}

std::shared_ptr<Segment> Segment::open(Descriptor file) {
  static std::mutex mutex;
  // Never destroyed: a job may start while the process exits.
  static auto& views = *new std::map<std::uint64_t, std::weak_ptr<Segment>>;
  const std::lock_guard lock(mutex);
  std::erase_if(views, [](const auto& each) { return each.second.expired(); });
  std::weak_ptr<Segment>& known = views[inode_of(file)];
  std::shared_ptr<Segment> view = known.lock();
  if (!view) known = view = std::make_shared<Segment>(std::move(file));
  return view;
}

Segment::Segment(Descriptor file) : file_(std::move(file)) {
  SegmentHeader header{};
  if (pread(file_.get(), &header, sizeof header, 0) != sizeof header ||
      header.version != wire_version || header.ranks < 1 || header.ranks > max_ranks) {
    fail(ErrorCode::unsupported, "the job runs another version of Shoal (protocol {}, not {}).",
         header.version, wire_version);
  }
  head_ = Mapping(file_.get(), 0, head_bytes(header.ranks));
  records_ = reinterpret_cast<RankRecord*>(head_.data() + sizeof header);
  for (int rank = 0; rank < header.ranks; ++rank) {
    regions_.push_back(std::make_unique<Region>(file_.get(), table_start(header.ranks, rank)));
  }
}

std::atomic<std::uint64_t>& Segment::file_end() const {
  return reinterpret_cast<SegmentHeader*>(head_.data())->file_end;
}

Segment::PeerHeap::PeerHeap(Descriptor heap_file)
    : file(std::move(heap_file)), region(file.get(), Heap::table_start) {}

void Segment::open_heaps(std::vector<Descriptor> files) {
  const std::lock_guard lock(mutex_);
  if (!heaps_.empty()) return;
  for (; !files.empty(); files.pop_back()) {
    const std::uint64_t inode = inode_of(files.back());
    heaps_by_inode_.try_emplace(inode, std::move(files.back()));
  }
  std::vector<PeerHeap*> heaps(ranks());
  for (int rank = 0; rank < ranks(); ++rank) {
    if (is_here(rank)) heaps[rank] = &heaps_by_inode_.at(record(rank).heap_inode);
  }
  for (PeerHeap* heap : heaps) {
    if (heap != nullptr) ++heap->ranks;
  }
  heaps_ = std::move(heaps);
}

void Segment::release_heap(int reader, int owner) {
  const std::lock_guard lock(mutex_);
  PeerHeap& heap = *heaps_[owner];
  if (++heap.releases < heap.ranks * heaps_[reader]->ranks) return;
  heap.region.detach();
  heap.file = {};
}

Liveness Segment::liveness_of(int rank) const {
  RankRecord& record = records_[rank];
  if (record.liveness != Liveness::alive) return record.liveness;
  const int result = record.has_mutex ? pthread_mutex_trylock(&record.liveness_lock) : EBUSY;
  if (result == EOWNERDEAD ||
      (record.has_file_lock && is_time_to_test(record) && is_unlocked(file_.get(), rank))) {
    Liveness alive = Liveness::alive;
    record.liveness.compare_exchange_strong(alive,
                                            record.exiting ? Liveness::left : Liveness::died);
  }
  if (result == EOWNERDEAD) pthread_mutex_consistent(&record.liveness_lock);
  if (result == 0 || result == EOWNERDEAD) pthread_mutex_unlock(&record.liveness_lock);
  return record.liveness;
}

// The lock belongs to an open file description, and lasts while any process has that. All ranks
// share the one in `file_`, so this process opens the file anew, and keeps that from its children.
bool Segment::lock_for(int rank) {
  const std::lock_guard guard(mutex_);
  if (!lock_file_) {
    const std::string path = fmt::format("/proc/self/fd/{}", file_.get());
    lock_file_.emplace([&] {
      Descriptor file(::open(path.c_str(), O_RDWR | O_CLOEXEC));
      if (!file && errno == EMFILE) fail_system("open the job's shared memory");
      return file;
    });
  }
  struct flock lock = byte_of(rank);
  return fcntl(lock_file_->get(), F_OFD_SETLK, &lock) == 0 && !is_unlocked(file_.get(), rank);
}

LivenessLock::LivenessLock(Segment& segment, int rank)
    : record_(segment.record(rank)), exit_hook_([this] { record_.exiting = true; }) {
  record_.heap_inode = inode_of(Heap::of_this_process().file());
  record_.process = process_id();
  record_.pid = getpid();
  record_.cores = Cores::of_this_thread();
  record_.has_file_lock = segment.lock_for(rank);
  record_.has_mutex =
      (record_.has_file_lock || has_robust_list()) && lock_robust_mutex(record_.liveness_lock);
  if (!record_.has_file_lock && !record_.has_mutex) {
    fail(ErrorCode::system,
         "init: peers could not notice this rank's death. That takes set_robust_list, or /proc and "
         "file locks (F_OFD_SETLK), and this system offers neither.");
  }
  record_.liveness = Liveness::alive;
}

LivenessLock::~LivenessLock() {
  record_.liveness = Liveness::left;
  if (record_.has_mutex) pthread_mutex_unlock(&record_.liveness_lock);
}

}  // namespace shoal::detail
