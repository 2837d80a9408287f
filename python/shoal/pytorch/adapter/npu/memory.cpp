#include "memory.hpp"

#include <c10/core/CPUAllocator.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <map>
#include <mutex>

namespace shoal::pytorch::npu {
namespace {

// It has no lock, which a fork could leave held.
class UsageCounter {
 public:
  void add(std::int64_t amount) {
    (amount > 0 ? allocated_ : freed_).fetch_add(std::abs(amount), std::memory_order_relaxed);
    const std::int64_t now = current_.fetch_add(amount, std::memory_order_relaxed) + amount;
    for (std::int64_t peak = peak_; peak < now && !peak_.compare_exchange_weak(peak, now);) {
    }
  }
  void reset_peak() { peak_ = current_.load(); }
  void reset_totals() { allocated_ = freed_ = 0; }
  c10::CachingAllocator::Stat stat() const { return {current_, peak_, allocated_, freed_}; }

 private:
  std::atomic<std::int64_t> current_ = 0;
  std::atomic<std::int64_t> peak_ = 0;
  std::atomic<std::int64_t> allocated_ = 0;
  std::atomic<std::int64_t> freed_ = 0;
};

std::array<UsageCounter, max_devices> usage;

// The context of an npu storage's `DataPtr`.
class Allocation {
 public:
  static c10::DataPtr make(c10::Storage host, c10::Device device) {
    return (new Allocation(std::move(host), device))->pointer();
  }
  // Null for memory that came from elsewhere, as through DLPack.
  static Allocation* of(const c10::Storage& storage) {
    return storage.data_ptr().cast_context<Allocation>(destroy);
  }

  // The result owns this object.
  c10::DataPtr pointer() {
    // The chip's allocator hands out multiples of this.
    constexpr std::int64_t unit = 512;
    const auto bytes = (static_cast<std::int64_t>(host.nbytes()) + unit - 1) / unit * unit;
    count(bytes);
    return {host.data_ptr().get(), this, destroy, device_};
  }

  const c10::Storage host;
  int format = plain_format;

 private:
  Allocation(c10::Storage host, c10::Device device) : host(std::move(host)), device_(device) {}
  static void destroy(void* context) {
    const std::unique_ptr<Allocation> allocation(static_cast<Allocation*>(context));
    allocation->count(0);
  }
  void count(std::int64_t bytes) {
    if (bytes != counted_) usage[device_.index()].add(bytes - std::exchange(counted_, bytes));
  }

  const c10::Device device_;
  std::int64_t counted_ = 0;
};

class DeviceAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    return Allocation::make({c10::Storage::use_byte_size_t(), static_cast<std::int64_t>(bytes),
                             c10::GetCPUAllocator(), /*resizable=*/true},
                            {device_type, current_index});
  }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  bool initialized() override { return true; }
  // It keeps no freed memory, and no stream outlives an operator.
  void emptyCache(c10::MempoolId_t /*pool*/) override {}
  void recordStream(const c10::DataPtr& /*memory*/, c10::Stream /*stream*/) override {}

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = stats.reserved_bytes[0] = stats.active_bytes[0] =
        usage_at(index).stat();
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex index) override { usage_at(index).reset_totals(); }
  void resetPeakStats(c10::DeviceIndex index) override { usage_at(index).reset_peak(); }
  std::pair<std::size_t, std::size_t> getMemoryInfo(c10::DeviceIndex index) override {
    const std::int64_t total = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    return {std::max<std::int64_t>(total - usage_at(index).stat().current, 0), total};
  }

 private:
  static UsageCounter& usage_at(c10::DeviceIndex index) { return usage[device_at(index).index()]; }
};

// Ordinary memory, which it can recognise.
class PinnedAllocator final : public c10::Allocator {
 public:
  static PinnedAllocator& get() {
    static auto& allocator = *new PinnedAllocator;
    return allocator;
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    c10::DataPtr memory = c10::GetDefaultCPUAllocator()->allocate(bytes);
    auto* const start = static_cast<std::byte*>(memory.get());
    if (start == nullptr) return memory;
    const std::lock_guard lock(mutex_);
    by_start_.emplace(start, Block{std::move(memory), start + bytes});
    return {start, start, release, c10::kCPU};
  }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  bool contains(const void* address) {
    const std::lock_guard lock(mutex_);
    const auto found = by_start_.lower_bound(address);
    return found != by_start_.end() && address < found->second.end;
  }

 private:
  struct Block {
    c10::DataPtr memory;
    const void* end;
  };

  PinnedAllocator() {
    // A DataLoader forks its workers while another thread pins memory.
    const auto unlock = [] { get().mutex_.unlock(); };
    pthread_atfork([] { get().mutex_.lock(); }, unlock, unlock);
  }
  static void release(void* start) {
    const std::lock_guard lock(get().mutex_);
    get().by_start_.erase(start);
  }

  std::mutex mutex_;
  std::map<const void*, Block, std::greater<>> by_start_;
};

}  // namespace

c10::DeviceAllocator& device_allocator() {
  static auto& allocator = *new DeviceAllocator;
  return allocator;
}

c10::Allocator& pinned_allocator() { return PinnedAllocator::get(); }

bool is_pinned(const void* address) { return PinnedAllocator::get().contains(address); }

c10::Storage host_storage(const c10::Storage& storage) {
  if (const Allocation* allocation = Allocation::of(storage)) return allocation->host;
  return {c10::Storage::use_byte_size_t(), storage.nbytes(),
          c10::DataPtr(storage.data_ptr().get(), c10::kCPU)};
}

void follow_host_storage(const c10::Storage& storage) {
  Allocation* const allocation = Allocation::of(storage);
  if (allocation == nullptr) return;
  const c10::Storage& host = allocation->host;
  if (host.data_ptr().get() == storage.data_ptr().get() && host.nbytes() == storage.nbytes())
    return;
  storage.set_data_ptr(allocation->pointer()).release_context();
  storage.set_nbytes(host.nbytes());
}

c10::Storage adopt(c10::Storage host, c10::Device device) {
  const std::size_t bytes = host.nbytes();
  const bool is_resizable = host.resizable();
  return {c10::Storage::use_byte_size_t(), bytes, Allocation::make(std::move(host), device),
          &device_allocator(), is_resizable};
}

int format_of(const c10::Storage& storage) {
  const Allocation* const allocation = Allocation::of(storage);
  return allocation != nullptr ? allocation->format : plain_format;
}

void set_format(const c10::Storage& storage, int format) {
  Allocation* const allocation = Allocation::of(storage);
  TORCH_CHECK(allocation != nullptr, "only memory that an npu has allocated can take a format.");
  allocation->format = format;
}

}  // namespace shoal::pytorch::npu
