#include "cuda/pools.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "cuda/weak_cache.hpp"
#include "shoal/error.hpp"

namespace shoal::detail::gpu {
namespace {

// The driver's own unit. Rounding up to it spares a slowly growing call most new blocks.
constexpr std::size_t block_unit = std::size_t{2} << 20;
// A larger block is freed when it has been idle for a while, so that the program can have the
// memory. Making it again takes a small part of that while.
constexpr std::size_t largest_kept_block = std::size_t{32} << 20;
constexpr std::chrono::seconds longest_idling(1);

}  // namespace

std::shared_ptr<Pools> Pools::of(const std::shared_ptr<Device>& device) {
  // Never destroyed, since communicators may outlive static objects.
  static auto& all = *new WeakCache<const Device*, Pools>;
  return all.get(device.get(), [&] { return std::make_shared<Pools>(device); });
}

Pools::Pools(std::shared_ptr<Device> device)
    : device_(std::move(device)), ipc_(IpcMemory::of(device_)), trimmer_("shoal-trim", [this] {
        trim(Clock::now());
        return Seconds(0.25);
      }) {}

// Every communicator has waited for its calls.
Pools::~Pools() {
  trimmer_.stop();
  for (const Block& block : idle_blocks_) release(block);
  for (Event event : idle_events_) device_->destroy(event);
}

void Pools::warn_of_host_path(std::string_view cause) {
  std::unique_lock lock(mutex_);
  if (warnings_.contains(cause)) return;
  warnings_.emplace(cause);
  lock.unlock();
  warn(fmt::format("{}, so such calls go through host memory, which is far slower.", cause));
}

SharedEvent Pools::record(Stream stream) {
  Event event = nullptr;
  if (const std::lock_guard lock(mutex_); !idle_events_.empty()) {
    event = idle_events_.back();
    idle_events_.pop_back();
  }
  SharedEvent shared(event != nullptr ? event : device_->make_event(),
                     [self = shared_from_this()](Event idle) {
                       const std::lock_guard lock(self->mutex_);
                       self->idle_events_.push_back(idle);
                     });
  device_->record(stream, shared.get());
  return shared;
}

std::shared_ptr<std::byte> Pools::stage(Stream stream, std::size_t bytes, Residence residence) {
  if (bytes == 0) return nullptr;
  const Block taken = take_block(stream, bytes, residence);
  auto give_back = [self = shared_from_this(), stream, block = taken](auto*) mutable {
    try {
      self->device_->record(stream, block.last_use);
    } catch (const Error&) {
      return self->release(block);
    }
    block.last_stream = stream;
    block.expiry =
        block.bytes > largest_kept_block ? Clock::now() + longest_idling : Clock::time_point::max();
    const std::lock_guard lock(self->mutex_);
    self->idle_blocks_.push_back(block);
  };
  std::shared_ptr<std::byte> memory(taken.data, give_back);
  device_->wait(stream, taken.last_use);
  return memory;
}

// The smallest idle block that will do. If none does, a new one replaces those that are too small.
Pools::Block Pools::take_block(Stream stream, std::size_t bytes, Residence residence) {
  std::unique_lock lock(mutex_);
  std::sort(idle_blocks_.begin(), idle_blocks_.end(),
            [](const Block& a, const Block& b) { return a.bytes < b.bytes; });
  // Waiting for another stream's use would tie together calls that the program has kept apart.
  const auto fit = std::find_if(idle_blocks_.begin(), idle_blocks_.end(), [&](const Block& idle) {
    return idle.residence == residence && idle.bytes >= bytes &&
           (idle.last_stream == stream || device_->has_passed(idle.last_use));
  });
  if (fit != idle_blocks_.end()) {
    const Block block = *fit;
    idle_blocks_.erase(fit);
    return block;
  }
  bool needs_trimming = bytes > largest_kept_block;
  for (Block& idle : idle_blocks_) {
    if (idle.residence != residence || idle.bytes >= bytes) continue;
    idle.expiry = Clock::now();
    needs_trimming = true;
  }
  lock.unlock();
  if (needs_trimming) trimmer_.wake();
  try {
    return make_block(bytes, residence);
  } catch (const Error&) {
    trim(Clock::time_point::max());
    return make_block(bytes, residence);
  }
}

Pools::Block Pools::make_block(std::size_t bytes, Residence residence) {
  bytes = (bytes + block_unit - 1) / block_unit * block_unit;
  Event event = device_->make_event();
  try {
    return {residence == Residence::device ? ipc_->allocate(bytes)
                                           : device_->allocate(bytes, residence),
            bytes, residence, event};
  } catch (const Error&) {
    device_->destroy(event);
    throw;
  }
}

void Pools::trim(Clock::time_point time) {
  std::vector<Block> expired;
  const std::lock_guard trimming(trimming_mutex_);
  std::unique_lock lock(mutex_);
  std::erase_if(idle_blocks_, [&](const Block& idle) {
    if (idle.expiry > time || !is_over(*device_, idle.last_use)) return false;
    expired.push_back(idle);
    return true;
  });
  lock.unlock();
  for (const Block& block : expired) release(block);
}

void Pools::release(const Block& block) noexcept {
  if (block.residence == Residence::device) {
    ipc_->free(block.data);
  } else {
    device_->free(block.data, block.residence);
  }
  device_->destroy(block.last_use);
}

}  // namespace shoal::detail::gpu
