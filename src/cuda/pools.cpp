#include "cuda/pools.hpp"

#include <algorithm>

#include "shoal/error.hpp"

namespace shoal::detail::gpu {
namespace {

// The driver's own unit. Rounding up to it spares a slowly growing call most new blocks.
constexpr std::size_t block_unit = std::size_t{2} << 20;

}  // namespace

std::shared_ptr<Pools> Pools::of(const std::shared_ptr<Device>& device) {
  // Never destroyed, since communicators may outlive static objects.
  static auto& all = *new WeakCache<const Device*, Pools>;
  return all.get(device.get(), [&] { return std::make_shared<Pools>(device); });
}

Pools::Pools(std::shared_ptr<Device> device) : device_(std::move(device)), exports_(*device_) {}

Pools::~Pools() {
  release(idle_blocks_);
  for (Event event : idle_events_) device_->destroy(event);
}

std::shared_ptr<Imports> Pools::imports(std::uint64_t process, const Uuid& gpu) {
  return imports_.get({process, gpu}, [&] { return std::make_shared<Imports>(*device_); });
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
  const Block block = take_block(bytes, residence);
  std::shared_ptr<std::byte> memory(block.data, [self = shared_from_this(), stream, block](auto*) {
    try {
      self->device_->record(stream, block.last_use);
    } catch (const Error&) {
      return self->release({block});
    }
    const std::lock_guard lock(self->mutex_);
    self->idle_blocks_.push_back(block);
  });
  device_->wait(stream, block.last_use);
  return memory;
}

// The smallest idle block that will do. If none does, a new one replaces them all.
Pools::Block Pools::take_block(std::size_t bytes, Residence residence) {
  std::vector<Block> too_small;
  {
    const std::lock_guard lock(mutex_);
    std::sort(idle_blocks_.begin(), idle_blocks_.end(),
              [](const Block& a, const Block& b) { return a.bytes < b.bytes; });
    const auto fit = std::find_if(idle_blocks_.begin(), idle_blocks_.end(), [&](const Block& idle) {
      return idle.residence == residence && idle.bytes >= bytes;
    });
    if (fit != idle_blocks_.end()) {
      const Block block = *fit;
      idle_blocks_.erase(fit);
      return block;
    }
    std::erase_if(idle_blocks_, [&](const Block& idle) {
      if (idle.residence == residence) too_small.push_back(idle);
      return idle.residence == residence;
    });
  }
  release(too_small);
  bytes = (bytes + block_unit - 1) / block_unit * block_unit;
  Event event = device_->make_event();
  try {
    return {device_->allocate(bytes, residence), bytes, residence, event};
  } catch (const Error&) {
    device_->destroy(event);
    throw;
  }
}

void Pools::release(const std::vector<Block>& blocks) noexcept {
  if (!blocks.empty()) device_->drain();
  for (const Block& block : blocks) {
    device_->free(block.data, block.residence);
    device_->destroy(block.last_use);
  }
}

}  // namespace shoal::detail::gpu
