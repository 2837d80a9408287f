#include "cuda/ipc_memory.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "cuda/weak_cache.hpp"

namespace shoal::detail::gpu {
namespace {

// An export's shared word holds the allocation's id above these two bits, so that an importer
// cannot open an allocation whose word has been reused for another.
constexpr std::uint64_t open_bit = 1;     // Set by the importer.
constexpr std::uint64_t revoked_bit = 2;  // Set by the owner.
constexpr std::uint64_t closed_state(const DeviceAllocation& allocation) {
  return allocation.id << 2;
}

constexpr Seconds revocation_period(0.025);
// How long a caller waits for importers, before it leaves the rest to the thread.
constexpr Seconds max_wait_for_importers(1);

}  // namespace

std::shared_ptr<IpcMemory> IpcMemory::of(const std::shared_ptr<DeviceApi>& device) {
  return find_or_make<IpcMemory>(device.get(), [&] { return std::make_shared<IpcMemory>(device); });
}

IpcMemory::IpcMemory(std::shared_ptr<DeviceApi> device)
    : device_(std::move(device)), thread_("shoal-ipc", [this] { return poll(); }) {}

std::byte* IpcMemory::allocate(std::size_t bytes) {
  std::byte* memory = nullptr;
  try {
    memory = device_->allocate(bytes, MemoryKind::device);
  } catch (const Error&) {
    poll_for(max_wait_for_importers, [&] { return free_closed(); });
    memory = device_->allocate(bytes, MemoryKind::device);
  }
  const std::uint64_t id = device_->find(memory).value_or(DeviceAllocation{}).id;
  const std::lock_guard lock(mutex_);
  owned_[memory] = {id};
  return memory;
}

void IpcMemory::free(std::byte* memory) noexcept {
  std::unique_lock lock(mutex_);
  owned_.erase(memory);
  while (auto node = exports_.extract(memory)) {
    node.mapped().sync->word(node.mapped().state) |= revoked_bit;
    revoked_.insert(std::move(node));
  }
  if (!revoked_.contains(memory)) {
    lock.unlock();
    return device_->free(memory, MemoryKind::device);
  }
  to_free_.insert(memory);
  lock.unlock();
  await_importers([&] { return !to_free_.contains(memory); });
}

bool IpcMemory::owns(const DeviceAllocation& allocation) {
  const std::lock_guard lock(mutex_);
  const auto found = owned_.find(allocation.base);
  return found != owned_.end() && found->second.id == allocation.id;
}

bool IpcMemory::export_to(const SharedSync& sync, int importer, DeviceBuffer& buffer) {
  const std::lock_guard lock(mutex_);
  const auto found = owned_.find(buffer.allocation.base);
  if (found == owned_.end()) return false;
  std::optional<IpcHandle>& handle = found->second.handle;
  if (!handle) handle = device_->share(found->first);
  if (!handle) return false;
  const auto [first, end] = exports_.equal_range(found->first);
  auto known = std::find_if(first, end, [&](const auto& each) {
    return each.second.sync == sync && each.second.importer == importer;
  });
  if (known == end) {
    known = exports_.emplace(found->first, IpcExport{sync, importer, sync->allocate_word()});
    sync->word(known->second.state) = closed_state(buffer.allocation);
  }
  buffer.handle = *handle;
  buffer.ipc_state = known->second.state;
  return true;
}

std::byte* IpcMemory::import_from(const SharedSync& sync, int owner, const DeviceBuffer& buffer,
                                  SlotHandle kernel) {
  const std::tuple key(sync.get(), owner, buffer.allocation.id);
  const std::lock_guard lock(mutex_);
  auto found = imports_.find(key);
  if (found == imports_.end()) {
    thread_.wake();
    std::atomic<std::uint64_t>& state = sync->word(buffer.ipc_state);
    std::uint64_t closed = closed_state(buffer.allocation);
    if (!state.compare_exchange_strong(closed, closed | open_bit)) return nullptr;
    std::byte* base = nullptr;
    try {
      base = device_->open(buffer.handle);
    } catch (const Error&) {
      state &= ~open_bit;
      throw;
    }
    if (base == nullptr) {
      state &= ~open_bit;
      return nullptr;
    }
    found = imports_.emplace(key, IpcImport{sync, owner, buffer.ipc_state, base}).first;
  }
  std::deque<SlotHandle>& kernels = found->second.kernels;
  while (!kernels.empty() && sync->has_ended(kernels.front())) kernels.pop_front();
  kernels.push_back(kernel);
  return found->second.base + (buffer.data - buffer.allocation.base);
}

void IpcMemory::leave(const SyncState& sync) noexcept {
  if (sync.within_process()) return;
  close_imports(&sync);
  const auto is_its = [&](const auto& each) { return each.second.sync.get() == &sync; };
  std::unique_lock lock(mutex_);
  for (auto next = exports_.begin(); next != exports_.end();) {
    const auto each = next++;
    if (!is_its(*each)) continue;
    sync.word(each->second.state) |= revoked_bit;
    revoked_.insert(exports_.extract(each));
  }
  lock.unlock();
  await_importers([&] { return std::ranges::none_of(revoked_, is_its); });
}

// `have_closed` runs under the mutex.
void IpcMemory::await_importers(const std::function<bool()>& have_closed) noexcept {
  const bool is_done = poll_for(max_wait_for_importers, [&] {
    free_closed();
    const std::scoped_lock lock(freeing_mutex_, mutex_);
    return have_closed();
  });
  if (is_done) return;
  try {
    const std::lock_guard lock(mutex_);
    self_ = shared_from_this();
    thread_.wake();
  } catch (const Error& error) {
    warn("GPU memory that another process has open is freed late: ", error.what());
  }
}

bool IpcMemory::free_closed() {
  // These may hold the last reference to a `SyncState`, so they must outlive the locks.
  std::multimap<std::byte*, IpcExport> closed;
  std::vector<std::byte*> unused;
  const std::lock_guard freeing(freeing_mutex_);
  std::unique_lock lock(mutex_);
  for (auto next = revoked_.begin(); next != revoked_.end();) {
    const auto each = next++;
    const auto& [sync, importer, state] = each->second;
    if ((sync->word(state) & open_bit) != 0 && sync->is_alive(importer)) continue;
    sync->free_word(state);
    closed.insert(revoked_.extract(each));
  }
  std::erase_if(to_free_, [&](std::byte* memory) {
    if (revoked_.contains(memory)) return false;
    unused.push_back(memory);
    return true;
  });
  const bool is_done = revoked_.empty();
  lock.unlock();
  for (std::byte* memory : unused) device_->free(memory, MemoryKind::device);
  return is_done;
}

bool IpcMemory::close_imports(const SyncState* leaving) {
  std::vector<IpcImport> unused;
  const std::lock_guard closing(closing_mutex_);
  std::unique_lock lock(mutex_);
  std::erase_if(imports_, [&](const auto& entry) {
    const IpcImport& each = entry.second;
    SyncState& sync = *each.sync;
    if (&sync != leaving) {
      if ((sync.word(each.state) & revoked_bit) == 0 && sync.is_alive(each.owner)) return false;
      const auto has_ended = [&](SlotHandle kernel) { return sync.has_ended(kernel); };
      if (!std::ranges::all_of(each.kernels, has_ended)) return false;
    }
    unused.push_back(each);
    return true;
  });
  lock.unlock();
  for (const IpcImport& each : unused) {
    device_->close(each.base);
    each.sync->word(each.state) &= ~open_bit;
  }
  return !unused.empty();
}

std::optional<Seconds> IpcMemory::poll() {
  if (close_imports(nullptr)) last_close_ = Clock::now();
  free_closed();
  // This may be the last reference, so it must outlive the lock.
  std::shared_ptr<IpcMemory> self;
  const std::lock_guard lock(mutex_);
  if (revoked_.empty()) self = std::move(self_);
  if (revoked_.empty() && imports_.empty()) return std::nullopt;
  // Poll faster after a close: programs free many buffers in a row, and wait for us each time.
  return std::clamp<Seconds>((Clock::now() - last_close_) / 4, Seconds(1e-4), revocation_period);
}

}  // namespace shoal::detail::gpu
