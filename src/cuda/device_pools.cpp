#include "cuda/device_pools.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "cuda/weak_cache.hpp"
#include "shoal/error.hpp"

namespace shoal::detail::gpu {
namespace {

// The driver's allocation unit. Rounding up to it lets a slowly growing call reuse its block.
constexpr std::size_t block_unit = std::size_t{2} << 20;
// A larger block is freed after `max_idle_time`, so that the program can have the memory.
// Allocating it again takes a small part of that time.
constexpr std::size_t max_kept_bytes = std::size_t{32} << 20;
constexpr std::chrono::seconds max_idle_time(1);

}  // namespace

std::shared_ptr<DevicePools> DevicePools::of(const std::shared_ptr<DeviceApi>& device) {
  return find_or_make<DevicePools>(device.get(),
                                   [&] { return std::make_shared<DevicePools>(device); });
}

DevicePools::DevicePools(std::shared_ptr<DeviceApi> device)
    : device_(std::move(device)), ipc_(IpcMemory::of(device_)), trimmer_("shoal-trim", [this] {
        trim(Clock::now());
        return Seconds(0.25);
      }) {}

// No stream uses the pools by now, since every communicator has waited for its calls.
DevicePools::~DevicePools() {
  trimmer_.stop();
  for (const StagingBlock& block : idle_blocks_) release(block);
  for (Event event : idle_events_) device_->destroy(event);
}

void DevicePools::warn_of_host_path(std::string_view cause) {
  std::unique_lock lock(mutex_);
  if (warnings_.contains(cause)) return;
  warnings_.emplace(cause);
  lock.unlock();
  warn(fmt::format("{}, so such calls go through host memory, which is far slower.", cause));
}

SharedEvent DevicePools::record(Stream stream) {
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

std::shared_ptr<std::byte> DevicePools::stage(Stream stream, std::size_t bytes, MemoryKind kind) {
  if (bytes == 0) return nullptr;
  const StagingBlock taken = take_block(stream, bytes, kind);
  auto give_back = [self = shared_from_this(), stream, block = taken](auto*) mutable {
    try {
      self->device_->record(stream, block.last_use);
    } catch (const Error&) {
      return self->release(block);
    }
    block.last_stream = stream;
    block.expiry =
        block.bytes > max_kept_bytes ? Clock::now() + max_idle_time : Clock::time_point::max();
    const std::lock_guard lock(self->mutex_);
    self->idle_blocks_.push_back(block);
  };
  std::shared_ptr<std::byte> memory(taken.data, give_back);
  device_->wait(stream, taken.last_use);
  return memory;
}

// Takes the smallest idle block that fits. If none does, a new one replaces the smaller ones.
DevicePools::StagingBlock DevicePools::take_block(Stream stream, std::size_t bytes,
                                                  MemoryKind kind) {
  std::unique_lock lock(mutex_);
  std::ranges::sort(idle_blocks_, {}, &StagingBlock::bytes);
  // Waiting for another stream's use would tie together calls that the program has kept apart.
  const auto fit = std::ranges::find_if(idle_blocks_, [&](const StagingBlock& idle) {
    return idle.kind == kind && idle.bytes >= bytes &&
           (idle.last_stream == stream || device_->has_passed(idle.last_use));
  });
  if (fit != idle_blocks_.end()) {
    const StagingBlock block = *fit;
    idle_blocks_.erase(fit);
    return block;
  }
  bool needs_trimming = bytes > max_kept_bytes;
  for (StagingBlock& idle : idle_blocks_) {
    if (idle.kind != kind || idle.bytes >= bytes) continue;
    idle.expiry = Clock::now();
    needs_trimming = true;
  }
  lock.unlock();
  if (needs_trimming) trimmer_.wake();
  try {
    return make_block(bytes, kind);
  } catch (const Error&) {
    trim(Clock::time_point::max());
    return make_block(bytes, kind);
  }
}

DevicePools::StagingBlock DevicePools::make_block(std::size_t bytes, MemoryKind kind) {
  bytes = (bytes + block_unit - 1) / block_unit * block_unit;
  Event event = device_->make_event();
  try {
    return {kind == MemoryKind::device ? ipc_->allocate(bytes) : device_->allocate(bytes, kind),
            bytes, kind, event};
  } catch (const Error&) {
    device_->destroy(event);
    throw;
  }
}

void DevicePools::trim(Clock::time_point time) {
  std::vector<StagingBlock> expired;
  const std::lock_guard trimming(trimming_mutex_);
  std::unique_lock lock(mutex_);
  std::erase_if(idle_blocks_, [&](const StagingBlock& idle) {
    if (idle.expiry > time || !is_over(*device_, idle.last_use)) return false;
    expired.push_back(idle);
    return true;
  });
  lock.unlock();
  for (const StagingBlock& block : expired) release(block);
}

void DevicePools::release(const StagingBlock& block) noexcept {
  if (block.kind == MemoryKind::device) {
    ipc_->free(block.data);
  } else {
    device_->free(block.data, block.kind);
  }
  device_->destroy(block.last_use);
}

}  // namespace shoal::detail::gpu
