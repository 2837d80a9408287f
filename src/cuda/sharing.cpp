#include "cuda/sharing.hpp"

#include <algorithm>

#include "base/process.hpp"

namespace shoal::detail::gpu {
namespace {

// The driver tells nobody of a free, so each shared allocation is looked up this often.
constexpr std::chrono::milliseconds search_period(100);

bool overlap(const Allocation& a, const Allocation& b) {
  return std::max(a.base, b.base) < std::min(a.base + a.bytes, b.base + b.bytes);
}

}  // namespace

Exports::Exports(Device& device) : device_(device) {
  fill_random(std::as_writable_bytes(std::span(&freed_.origin, 1)));
}

std::optional<IpcHandle> Exports::share(const Allocation& allocation) {
  const std::lock_guard lock(mutex_);
  if (const auto known = shared_.find(allocation.id); known != shared_.end()) {
    return known->second.handle;
  }
  // A new allocation often takes the place of an old one.
  find_freed();
  const std::optional<IpcHandle> handle = device_.share(allocation.base);
  if (handle) shared_[allocation.id] = {allocation.base, *handle};
  return handle;
}

Freed Exports::freed() {
  const std::lock_guard lock(mutex_);
  if (Clock::now() >= next_search_) find_freed();
  return freed_;
}

void Exports::find_freed() {
  std::erase_if(shared_, [&](const auto& entry) {
    const std::optional<Allocation> present = device_.find(entry.second.base);
    if (present && present->id == entry.first) return false;
    freed_.ids[freed_.count++ % freed_.ids.size()] = entry.first;
    return true;
  });
  next_search_ = Clock::now() + search_period;
}

void Imports::forget(const Freed& freed) {
  const std::lock_guard lock(mutex_);
  const bool same_origin = freed.origin == seen_.origin;
  // Offers on different communicators may overtake each other.
  if (same_origin && freed.count <= seen_.count) return;
  if (!same_origin || freed.count - seen_.count > freed.ids.size()) {
    opened_.clear();
  } else {
    for (std::uint64_t number = seen_.count; number < freed.count; ++number) {
      opened_.erase(freed.ids[number % freed.ids.size()]);
    }
  }
  seen_ = freed;
}

std::shared_ptr<std::byte> Imports::open(const Buffer& buffer) {
  const Allocation& wanted = buffer.allocation;
  const std::lock_guard lock(mutex_);
  auto found = opened_.find(wanted.id);
  if (found == opened_.end()) {
    // The driver refuses an allocation while an older one at its address is open.
    std::erase_if(opened_, [&](const auto& old) { return overlap(old.second.theirs, wanted); });
    std::byte* base = device_.open(buffer.handle);
    if (base == nullptr) return nullptr;
    const auto close = [&device = device_](std::byte* memory) {
      device.drain();
      device.close(memory);
    };
    found = opened_.emplace(wanted.id, Opened{wanted, {base, close}}).first;
  }
  const std::shared_ptr<std::byte>& base = found->second.base;
  return {base, base.get() + (buffer.data - wanted.base)};
}

}  // namespace shoal::detail::gpu
