#include "cuda/stand_in/host_device.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <condition_variable>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "shoal/error.hpp"

// How far a stream has got.
struct Progress {
  void await(std::uint64_t point) {
    std::unique_lock lock(mutex);
    changed.wait(lock, [&] { return ended >= point; });
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> items;
  std::uint64_t added = 0;
  std::uint64_t ended = 0;
};

struct CUevent_st {
  void await() const {
    if (progress) progress->await(point);
  }

  std::shared_ptr<Progress> progress;
  std::uint64_t point = 0;
};

struct CUstream_st {
  CUstream_st() : thread([this] { serve(); }) {}
  ~CUstream_st() { add(nullptr); }

  void add(std::function<void()> item) const {
    const std::lock_guard lock(progress->mutex);
    progress->items.push_back(std::move(item));
    ++progress->added;
    progress->changed.notify_all();
  }
  CUevent_st end() const {
    const std::lock_guard lock(progress->mutex);
    return {progress, progress->added};
  }
  void serve() const {
    std::unique_lock lock(progress->mutex);
    for (bool goes_on = true; goes_on; ++progress->ended, progress->changed.notify_all()) {
      progress->changed.wait(lock, [&] { return !progress->items.empty(); });
      const std::function<void()> item = std::move(progress->items.front());
      progress->items.pop_front();
      lock.unlock();
      goes_on = item != nullptr;
      if (goes_on) item();
      lock.lock();
    }
  }

  std::shared_ptr<Progress> progress = std::make_shared<Progress>();
  std::jthread thread;
};

namespace shoal::test {
namespace {

using namespace detail::gpu;

struct Block {
  DeviceAllocation allocation;
  int gpu;
  int file;  // Negative if it is another process's.
};

// The process's device memory, by address.
struct AddressSpace {
  std::optional<Block> find(const void* address) {
    const auto* at = static_cast<const std::byte*>(address);
    const std::lock_guard lock(mutex);
    const auto next = blocks.upper_bound(at);
    if (next == blocks.begin()) return std::nullopt;
    const Block& block = std::prev(next)->second;
    if (at >= block.allocation.base + block.allocation.bytes) return std::nullopt;
    return block;
  }
  std::byte* map(int file, std::size_t bytes, int gpu, bool shareable, bool own) {
    auto* base =
        static_cast<std::byte*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
    if (base == MAP_FAILED) throw std::bad_alloc();
    const std::lock_guard lock(mutex);
    blocks[base] = {{base, bytes, ++last_id, shareable}, gpu, own ? file : -1};
    return base;
  }
  void unmap(std::byte* base) {
    const std::lock_guard lock(mutex);
    const Block block = blocks.extract(base).mapped();
    munmap(base, block.allocation.bytes);
    if (block.file >= 0) close(block.file);
  }

  std::mutex mutex;
  std::map<const std::byte*, Block> blocks;
  std::uint64_t last_id = 0;
} address_space;

struct Shared {
  int process;
  int file;
  int gpu;
  std::size_t bytes;
};

std::atomic<std::uint32_t>& word_of(Flag flag) {
  return *reinterpret_cast<std::atomic<std::uint32_t>*>(flag.address);
}

Kernel kernel_for(const char* family, DataType type) {
  return find_kernel(family + std::string(to_string(type)));
}

class Implementation final : public HostDevice {
 public:
  explicit Implementation(const Traits& traits) : traits_(traits) {}

  Uuid uuid() const override { return {static_cast<std::byte>(traits_.number)}; }
  bool enable_peer_access(const Uuid& other) override {
    const std::lock_guard lock(mutex_);
    if (traits_.has_peer_access) reached_.insert(static_cast<int>(other[0]));
    return traits_.has_peer_access;
  }
  bool is_broken() noexcept override { return broken_; }

  std::optional<DeviceAllocation> find(const void* address) override {
    const std::optional<Block> block = address_space.find(address);
    if (!block || block->gpu != traits_.number) return std::nullopt;
    return block->allocation;
  }
  cuda::Device::Capacity capacity() override {
    const std::size_t page = getpagesize();
    return {sysconf(_SC_AVPHYS_PAGES) * page, sysconf(_SC_PHYS_PAGES) * page};
  }
  std::byte* allocate(std::size_t bytes, MemoryKind kind) override {
    return allocate(bytes, kind == MemoryKind::device ? traits_.number : -1, true);
  }
  std::byte* allocate_unshareable(std::size_t bytes) override {
    return allocate(bytes, traits_.number, false);
  }
  void free(std::byte* memory, MemoryKind /*kind*/) noexcept override {
    const Block block = address_space.find(memory).value_or(Block{});
    if (flock(block.file, LOCK_EX | LOCK_NB) != 0) {
      ++undefined_frees;
    } else if (block.gpu >= 0) {
      bytes_in_use -= block.allocation.bytes;
    }
    address_space.unmap(memory);
  }

  std::optional<IpcHandle> share(std::byte* base) override {
    const Block block = address_space.find(base).value();
    if (!block.allocation.shareable) throw Error(ErrorCode::system, "it cannot be shared.");
    const Shared shared{getpid(), block.file, block.gpu, block.allocation.bytes};
    IpcHandle handle{};
    std::memcpy(handle.data(), &shared, sizeof shared);
    return handle;
  }
  std::byte* open(const IpcHandle& handle) override {
    Shared shared{};
    std::memcpy(&shared, handle.data(), sizeof shared);
    const std::string path =
        "/proc/" + std::to_string(shared.process) + "/fd/" + std::to_string(shared.file);
    const int file = traits_.has_ipc ? ::open(path.c_str(), O_RDWR) : -1;
    if (file < 0) return nullptr;
    // The lock lasts as long as the mapping.
    flock(file, LOCK_SH);
    std::byte* base = address_space.map(file, shared.bytes, shared.gpu, true, false);
    ::close(file);
    ++opens;
    return base;
  }
  void close(std::byte* base) noexcept override {
    address_space.unmap(base);
    ++closes;
  }
  bool supports_flags() override { return traits_.has_flags; }
  std::byte* pin(std::byte* pages, std::size_t bytes) override {
    if (!traits_.has_flags) throw Error(ErrorCode::unsupported, "it cannot pin.");
    const std::lock_guard lock(mutex_);
    pinned_.emplace(pages, bytes);
    return pages;
  }
  void unpin(std::byte* pages) noexcept override {
    const std::lock_guard lock(mutex_);
    pinned_.erase(pinned_.find(pages));
  }

  Stream make_stream() override {
    const std::lock_guard lock(mutex_);
    return streams_.emplace_back(std::make_unique<CUstream_st>()).get();
  }
  // Its work goes on, and it ends with the device.
  void destroy(Stream /*stream*/) noexcept override {}
  bool is_capturing(Stream /*stream*/) override { return check(), false; }
  Event make_event() override { return new CUevent_st; }
  void destroy(Event event) noexcept override { delete event; }
  bool has_passed(Event event) override {
    check();
    if (!event->progress) return true;
    const std::lock_guard lock(event->progress->mutex);
    return event->progress->ended >= event->point;
  }

  void record(Stream stream, Event event) override { check(), *event = stream->end(); }
  void wait(Stream stream, Event event) override {
    add(stream, [point = *event] { point.await(); });
  }
  void signal(Stream stream, std::span<const Flag> awaited,
              std::span<const Flag> written) override {
    for (const Flag flag : awaited) {
      add(stream, [this, flag] {
        while (may_use(flag) && static_cast<std::int32_t>(word_of(flag) - flag.value) < 0) {
          std::this_thread::sleep_for(std::chrono::microseconds(20));
        }
      });
    }
    for (const Flag flag : written) {
      add(stream, [this, flag] {
        if (may_use(flag)) word_of(flag) = flag.value;
      });
    }
  }
  void copy(Stream stream, const std::byte* from, std::byte* to, std::size_t bytes) override {
    add(stream, [=] { std::memcpy(to, from, bytes); });
  }
  void fill(Stream stream, std::byte* to, std::byte value, std::size_t bytes) override {
    add(stream, [=] { std::memset(to, static_cast<int>(value), bytes); });
  }
  void launch(Stream stream, const KernelArgs& args) override {
    const bool reduces = args.items[0].kind == WorkItem::Kind::reduce;
    run(stream, reduces ? kernel_for("shoal_reduce_", args.type) : find_kernel("shoal_move"),
        grid_of(args), args);
  }
  void launch(Stream stream, const FusedKernelArgs& args) override {
    const char* family = args.normalizes ? "shoal_normalize_" : "shoal_gather_add_";
    run(stream, kernel_for(family, args.type), grid_of(args), args);
  }

  void add(Stream stream, const std::function<void()>& item) override {
    check();
    stream->add([this, item] {
      if (!broken_) item();
    });
  }
  void run(Stream stream, Kernel kernel, LaunchGrid grid, const KernelArgs& args) override {
    if (is_pinned(args.pointers[0])) return copy_from_host(stream, kernel, grid, args);
    if (before_launch) before_launch();
    ++launches;
    add(stream, [=, this] {
      const int count = starts(args.cancellation) ? args.item_count : 0;
      for (const WorkItem& item : std::span(args.items, count)) {
        for (int i = 0; i < item.sources + item.destinations; ++i)
          touch(args.pointers[item.first + i], item.bytes, item.aligned);
      }
      if (!broken_) run_kernel(kernel, grid, &args, false);
    });
  }
  void run(Stream stream, Kernel kernel, LaunchGrid grid, const FusedKernelArgs& args) override {
    if (before_launch) before_launch();
    ++launches;
    add(stream, [=, this] {
      const int ranks = starts(args.cancellation) ? args.rank_count : 0;
      for (int i = 0; i < ranks * role::count; ++i) {
        const int each = i % role::count;
        const std::byte* data = args.ranks[i / role::count].buffers[each];
        const bool is_row = each == (args.normalizes ? role::per_column : role::in);
        if (data != nullptr) touch(data, args.row_bytes * (is_row ? 1 : args.rows), args.aligned);
      }
      if (!broken_) run_kernel(kernel, grid, &args, args.normalizes);
    });
  }

  void synchronize(Stream stream) override { stream->end().await(), check(); }
  void synchronize(Event event) override { event->await(), check(); }
  void drain() noexcept override {
    std::unique_lock lock(mutex_);
    std::vector<CUevent_st> ends;
    ends.reserve(streams_.size());
    for (const auto& stream : streams_) ends.push_back(stream->end());
    lock.unlock();
    for (const CUevent_st& end : ends) end.await();
  }

 private:
  void check() const {
    if (broken_) throw Error(ErrorCode::system, "an illegal memory access was encountered.");
  }

  std::byte* allocate(std::size_t bytes, int gpu, bool shareable) {
    if (bytes > (gpu >= 0 ? largest_allocation : largest_pinned_allocation)) {
      throw Error(ErrorCode::system, "out of memory.");
    }
    if (gpu >= 0) bytes_in_use += bytes;
    const int file = memfd_create("device-memory", MFD_CLOEXEC);
    if (file < 0 || ftruncate(file, static_cast<off_t>(bytes)) != 0) throw std::bad_alloc();
    return address_space.map(file, bytes, gpu, shareable, true);
  }

  bool is_pinned(std::byte* address) {
    const std::lock_guard lock(mutex_);
    const auto next = pinned_.upper_bound(address);
    return next != pinned_.begin() && address < std::prev(next)->first + std::prev(next)->second;
  }

  bool may_use(Flag flag) {
    if (!is_pinned(flag.address)) broken_ = true;
    return !broken_;
  }

  // The host may write the word meanwhile, so the kernel gets an atomic reading of it.
  void copy_from_host(Stream stream, Kernel kernel, LaunchGrid grid, KernelArgs args) {
    add(stream, [=, this]() mutable {
      const Flag source{args.pointers[0], 0};
      std::uint32_t value = 0;
      if (args.items[0].bytes != sizeof value ||
          !may_touch(args.pointers[1], sizeof value, false)) {
        broken_ = true;
      }
      if (!may_use(source)) return;
      value = word_of(source);
      args.pointers[0] = reinterpret_cast<std::byte*>(&value);
      run_kernel(kernel, grid, &args, false);
    });
  }

  // Whether a kernel may use its buffers. It is run either way, and must see that for itself.
  bool starts(Cancellation cancellation) {
    if (before_kernel) before_kernel();
    return cancellation.word == nullptr || *cancellation.word != cancellation.value;
  }

  bool may_touch(const std::byte* data, std::size_t bytes, bool as_aligned) {
    const std::optional<Block> block = address_space.find(data);
    if (!block || data + bytes > block->allocation.base + block->allocation.bytes) return false;
    if (as_aligned && reinterpret_cast<std::uintptr_t>(data) % pack_bytes != 0) return false;
    const std::lock_guard lock(mutex_);
    return block->gpu == traits_.number ||
           (block->allocation.shareable && reached_.contains(block->gpu));
  }

  void touch(const std::byte* data, std::size_t bytes, bool as_aligned) {
    kernel_bytes += bytes;
    if (!may_touch(data, bytes, as_aligned)) broken_ = true;
  }

  Traits traits_;
  std::atomic<bool> broken_{false};
  std::mutex mutex_;
  std::set<int> reached_;
  std::multimap<std::byte*, std::size_t> pinned_;
  std::vector<std::unique_ptr<CUstream_st>> streams_;
};

}  // namespace

std::shared_ptr<HostDevice> HostDevice::make(const Traits& traits) {
  return std::make_shared<Implementation>(traits);
}

}  // namespace shoal::test
