#include "transport/shm/heap.hpp"

#include <sys/mman.h>
#include <sys/sysinfo.h>

#include <memory>

#include "base/fail.hpp"

namespace shoal::detail {
namespace {

constexpr std::size_t kept_heap_bytes = std::size_t{8} << 20;
// MADV_COLLAPSE, which Linux has had since 6.1 but C libraries took longer to name.
constexpr int collapse_into_huge_pages = 25;

// The kernel would not refuse: it would fill the memory, and then kill a process.
void check_fits_machine(std::size_t bytes) {
  struct sysinfo machine {};
  if (sysinfo(&machine) != 0) return;
  const std::uint64_t total = (machine.totalram + machine.totalswap) * machine.mem_unit;
  if (bytes > total) {
    fail(ErrorCode::system, "cannot allocate {} bytes: this machine has only {}.", bytes, total);
  }
}

}  // namespace

Heap::Heap(const Heap* inherited)
    : inherited_(inherited),
      file_(make_memory_file("shoal-heap", Region::bytes)),
      region_(file_.get(), 0),
      arena_(region_, kept_heap_bytes) {}

Heap& Heap::of_this_process() {
  // Never destroyed, since static objects may hold its memory. No lock, which a fork could copy.
  static std::atomic<Heap*> current{nullptr};
  Heap* heap = current.load();
  if (heap != nullptr && !heap->fork_.forked()) return *heap;
  std::unique_ptr<Heap> made(new Heap(heap));
  return current.compare_exchange_strong(heap, made.get()) ? *made.release() : *heap;
}

void* Heap::allocate(std::size_t bytes) {
  if (bytes >= huge_page_bytes) check_fits_machine(bytes);
  std::unique_lock lock(mutex_);
  const Arena::Block block = arena_.allocate(bytes);
  void* memory = region_.at(block.offset);
  live_.emplace(memory, block);
  lock.unlock();
  if (block.bytes >= huge_page_bytes) madvise(memory, block.bytes, collapse_into_huge_pages);
  return memory;
}

void Heap::deallocate(void* memory) {
  if (memory == nullptr) return;
  const std::lock_guard lock(mutex_);
  if (const auto entry = live_.extract(memory)) return arena_.free(entry.mapped());
  for (const Heap* heap = inherited_; heap != nullptr; heap = heap->inherited_) {
    // The parent process still uses it.
    if (heap->region_.offset_of(memory)) return;
  }
  fail(ErrorCode::invalid_argument,
       "deallocate: {:#x} did not come from shoal::allocate, or was already freed.",
       reinterpret_cast<std::uintptr_t>(memory));
}

}  // namespace shoal::detail
