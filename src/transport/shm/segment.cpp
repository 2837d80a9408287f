#include "transport/shm/segment.hpp"

#include <unistd.h>

#include <cerrno>

#include "base/collective.hpp"
#include "base/fail.hpp"
#include "base/wire.hpp"
#include "transport/shm/heap.hpp"

namespace shoal::detail {
namespace {

struct alignas(RankRecord) Header {
  std::uint32_t version;
  int ranks;
};

std::size_t head_bytes(int ranks) { return sizeof(Header) + ranks * sizeof(RankRecord); }

}  // namespace

Descriptor Segment::make_file(int ranks) {
  Descriptor file = make_memory_file(file_name, (ranks + 1) * Region::bytes);
  Region(file.get(), 0).commit(0, head_bytes(ranks));
  Header header{};
  header.version = wire_version;
  header.ranks = ranks;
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
  std::weak_ptr<Segment>& known = views[file.inode()];
  std::shared_ptr<Segment> view = known.lock();
  if (!view) known = view = std::make_shared<Segment>(std::move(file));
  return view;
}

Segment::Segment(Descriptor file) : file_(std::move(file)) {
  Header header{};
  if (pread(file_.get(), &header, sizeof header, 0) != sizeof header ||
      header.version != wire_version || header.ranks < 1 || header.ranks > most_ranks) {
    fail(ErrorCode::unsupported, "the job runs another version of Shoal (protocol {}, not {}).",
         header.version, wire_version);
  }
  head_ = Mapping(file_.get(), 0, head_bytes(header.ranks));
  records_ = reinterpret_cast<RankRecord*>(head_.data() + sizeof header);
  for (int rank = 0; rank < header.ranks; ++rank) {
    regions_.push_back(std::make_unique<Region>(file_.get(), (rank + 1) * Region::bytes));
  }
}

void Segment::open_heaps(std::vector<Descriptor> files) {
  std::call_once(heaps_opened_, [&] {
    heap_files_ = std::move(files);
    for (const Descriptor& file : heap_files_)
      heaps_by_inode_.try_emplace(file.inode(), file.get(), 0);
    for (int rank = 0; rank < ranks(); ++rank) {
      heaps_.push_back(is_here(rank) ? &heaps_by_inode_.at(record(rank).heap_inode) : nullptr);
    }
  });
}

Life Segment::life_of(int rank) const {
  RankRecord& record = records_[rank];
  if (record.life != Life::alive) return record.life;
  const int result = pthread_mutex_trylock(&record.lifeline);
  if (result == EOWNERDEAD) {
    Life alive = Life::alive;
    record.life.compare_exchange_strong(alive, record.exiting ? Life::left : Life::died);
    pthread_mutex_consistent(&record.lifeline);
  }
  if (result == 0 || result == EOWNERDEAD) pthread_mutex_unlock(&record.lifeline);
  return record.life;
}

Lifeline::Lifeline(RankRecord& record)
    : record_(record), exit_hook_([&record] { record.exiting = true; }) {
  record.heap_inode = Heap::of_this_process().file().inode();
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  errno = pthread_mutex_init(&record.lifeline, &attributes);
  pthread_mutexattr_destroy(&attributes);
  if (errno != 0) fail_system("create the mutex by which peers notice this rank's death");
  pthread_mutex_lock(&record.lifeline);
  record.process = process_id();
  record.pid = getpid();
  record.cores = Cores::of_this_thread();
  record.life = Life::alive;
}

Lifeline::~Lifeline() {
  record_.life = Life::left;
  pthread_mutex_unlock(&record_.lifeline);
}

}  // namespace shoal::detail
