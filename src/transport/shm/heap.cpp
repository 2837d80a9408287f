#include "transport/shm/heap.hpp"

#include <pthread.h>
#include <sys/mman.h>

#include <cerrno>
#include <chrono>
#include <mutex>
#include <optional>
#include <thread>

#include "base/fail.hpp"
#include "base/limits.hpp"
#include "support/clock.hpp"
#include "support/thread.hpp"

namespace shoal::detail {
namespace {

constexpr std::size_t heap_cache_bytes = std::size_t{8} << 20;
// MADV_COLLAPSE, which Linux has had since 6.1 but C libraries took longer to name.
constexpr int collapse_into_huge_pages = 25;
constexpr std::chrono::milliseconds snapshot_lifetime(500);

// Heaps are never destroyed, since static objects may hold their memory.
struct Heaps {
  std::mutex mutex;  // Guards every heap, and is held across a fork.
  std::atomic<Heap*> own{nullptr};
  Heap* inherited = nullptr;
  std::atomic<int> snapshot_caches{0};
  std::optional<Clock::time_point> snapshot_expiry;
};
constinit Heaps heaps;

// A signal handler that calls exit() may run destructors while this thread holds the lock.
thread_local bool is_in_heap = false;

class HeapLock {
 public:
  HeapLock() {
    is_in_heap = true;
    heaps.mutex.lock();
  }
  HeapLock(const HeapLock&) = delete;
  HeapLock& operator=(const HeapLock&) = delete;
  ~HeapLock() {
    heaps.mutex.unlock();
    is_in_heap = false;
  }
};

}  // namespace

// Registered at load time, before the program's own fork handlers. So those run before the snapshot
// is made, and in the child after it is installed.
const int Heap::fork_handlers_error =
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);

Heap::Heap()
    : file_(make_memory_file("shoal-heap", 0)),
      region_(file_.get(), table_start),
      // A child that is made without fork's handlers must not share the buffers either.
      arena_(region_, file_end_, Region::Inheritance::none, heap_cache_bytes),
      snapshot_(region_, live_) {}

Heap& Heap::of_this_process() {
  if (Heap* heap = heaps.own.load(std::memory_order_acquire)) [[likely]]
    return *heap;
  if (fork_handlers_error != 0) {
    errno = fork_handlers_error;
    fail_system("prepare for forks");
  }
  const HeapLock lock;
  if (heaps.own == nullptr) heaps.own = new Heap;
  return *heaps.own;
}

void* Heap::allocate(std::size_t bytes) {
  std::optional<HeapLock> lock(std::in_place);
  // A cached snapshot must not be the reason that a memory limit refuses this allocation.
  if (bytes >= huge_page_bytes) snapshot_.release();
  const Arena::Block block = arena_.allocate(bytes);
  void* memory = region_.at(block.offset);
  try {
    live_.emplace(memory, block);
  } catch (const std::bad_alloc&) {
    arena_.free(block);
    throw;
  }
  lock.reset();
  if (block.bytes >= huge_page_bytes) madvise(memory, block.bytes, collapse_into_huge_pages);
  return memory;
}

void Heap::deallocate(void* memory) {
  if (memory == nullptr || is_in_heap) return;
  const HeapLock lock;
  if (Heap* heap = heaps.own) {
    if (const auto entry = heap->live_.extract(memory)) return heap->arena_.free(entry.mapped());
  }
  for (Heap* heap = heaps.inherited; heap != nullptr; heap = heap->older_) {
    if (const auto entry = heap->live_.extract(memory)) {
      // The block is a private copy. Only whole pages can go: madvise refuses a start within one.
      madvise(memory, entry.mapped().bytes / system_page_bytes() * system_page_bytes(),
              MADV_DONTNEED);
      return;
    }
  }
  fail(ErrorCode::invalid_argument,
       "deallocate: {:#x} did not come from shoal::allocate, or was already freed.",
       reinterpret_cast<std::uintptr_t>(memory));
}

void Heap::before_fork() {
  const NoCancellation no_cancellation;
  heaps.mutex.lock();
  if (Heap* heap = heaps.own) heap->snapshot_.before_fork();
}

void Heap::after_fork_in_parent() {
  const NoCancellation no_cancellation;
  const int fork_error = errno;
  if (Heap* heap = heaps.own) {
    heap->snapshot_.after_fork_in_parent();
    if (heaps.snapshot_caches > 0 && !has_address_limit()) {
      heaps.snapshot_expiry = Clock::now() + snapshot_lifetime;
    } else {
      heap->snapshot_.release();
    }
  }
  heaps.mutex.unlock();
  errno = fork_error;
}

void Heap::after_fork_in_child() {
  const NoCancellation no_cancellation;
  if (Heap* heap = heaps.own.exchange(nullptr)) {
    heap->snapshot_.after_fork_in_child();
    heap->file_ = {};
    heap->older_ = std::exchange(heaps.inherited, heap);
  }
  heaps.snapshot_caches = 0;
  heaps.snapshot_expiry.reset();
  heaps.mutex.unlock();
}

Heap::SnapshotCache::SnapshotCache() { ++heaps.snapshot_caches; }

Heap::SnapshotCache::~SnapshotCache() {
  // The holder of the lock may be waiting for this thread, if it is exiting from a signal handler.
  for (int tries = --heaps.snapshot_caches == 0 ? 100 : 0; tries > 0; --tries) {
    if (const std::unique_lock lock{heaps.mutex, std::try_to_lock}) {
      if (Heap* heap = heaps.own) heap->snapshot_.release();
      return;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void Heap::SnapshotCache::sweep() {
  // The caller has calls to drive, and a large allocation may hold the lock for long.
  const std::unique_lock lock(heaps.mutex, std::try_to_lock);
  if (!lock || !heaps.snapshot_expiry || Clock::now() < *heaps.snapshot_expiry) return;
  heaps.snapshot_expiry.reset();
  heaps.own.load()->snapshot_.release();
}

}  // namespace shoal::detail
