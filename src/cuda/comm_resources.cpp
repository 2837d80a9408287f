#include "cuda/comm_resources.hpp"

#include <algorithm>
#include <numeric>

#include "base/fail.hpp"
#include "base/hash.hpp"

namespace shoal::detail::gpu {
namespace {

bool has_remote_member(const Communicator& host) {
  const Segment& segment = CommImpl::of(host)->context.allocator.segment();
  return !std::ranges::all_of(host.world_ranks(), [&](int rank) { return segment.is_here(rank); });
}

Communicator private_group(const Communicator& host, std::string_view purpose, bool spans_hosts) {
  if (!spans_hosts && host.size() > max_kernel_ranks) {
    fail(ErrorCode::unsupported,
         "\"{}\" has {} ranks, but a GPU communicator in one host has at most {}.", host.name(),
         host.size(), max_kernel_ranks);
  }
  std::vector<int> everyone(host.size());
  std::iota(everyone.begin(), everyone.end(), 0);
  // Within a host, force mesh, so that calls through host memory get the same bits as the kernel.
  return host.subgroup(everyone, {.name = host.name(),
                                  .id = Hash().add(purpose).value(),
                                  .algorithm = spans_hosts ? "" : "mesh"});
}

std::size_t offset_in_slab(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) % SyncState::slab_bytes();
}

std::byte* slab_of(void* address) {
  return static_cast<std::byte*>(address) - offset_in_slab(address);
}

}  // namespace

CommResources::CommResources(const Communicator& host, const std::shared_ptr<DeviceApi>& gpu,
                             const cuda::Options& options)
    : spans_hosts(has_remote_member(host)),
      control(private_group(host, "cuda control", spans_hosts)),
      replies(private_group(host, "cuda replies", spans_hosts)),
      rank(host.rank()),
      size(host.size()),
      host_staging(options.host_staging),
      pools(DevicePools::of(gpu)),
      device(*gpu),
      uuid(gpu->uuid()),
      shared_sync(std::make_shared<SyncState>(*CommImpl::of(control), spans_hosts)),
      sync(*shared_sync) {}

std::span<const Dataflow> CommResources::flows(Signature signature) {
  const std::lock_guard lock(mutex_);
  std::vector<Dataflow>& flows = flows_[{signature.collective(), signature.root()}];
  if (flows.empty()) flows = flatten_schedules(signature.collective(), size, signature.root());
  return flows;
}

bool CommResources::pin(SlotHandle handle) {
  std::byte* slab = slab_of(&sync.slot(handle));
  const std::lock_guard lock(mutex_);
  if (slabs_.contains(slab)) return true;
  std::byte* pinned = device.supports_flags() ? device.pin(slab, SyncState::slab_bytes()) : nullptr;
  if (pinned == nullptr) {
    pools->warn_of_host_path(
        "CUDA streams cannot signal to other processes here, for want of cuMemHostRegister or "
        "stream memory operations");
    return false;
  }
  slabs_[slab] = {pinned};
  return true;
}

Flag CommResources::flag(std::atomic<std::uint32_t>& word, std::uint32_t epoch) {
  const std::lock_guard lock(mutex_);
  return {slabs_.at(slab_of(&word)).pinned + offset_in_slab(&word), epoch};
}

std::byte* CommResources::device_copy(std::atomic<std::uint32_t>& word) {
  const std::lock_guard lock(mutex_);
  std::byte*& copy = slabs_.at(slab_of(&word)).device_copy;
  if (copy == nullptr) copy = device.allocate(SyncState::slab_bytes(), MemoryKind::device);
  return copy + offset_in_slab(&word);
}

std::exception_ptr CommResources::fail(const Error& error) {
  sync.fail(error);
  if (device.is_broken()) sync.retire();
  if (spans_hosts && error.code() != ErrorCode::aborted) {
    // Other hosts cannot read our shared memory.
    CommImpl::of(control)->group->abort(fmt::format(", after this error: {}", error.what()));
  }
  return this->error();
}

std::exception_ptr CommResources::error() {
  std::exception_ptr error = sync.error();
  if (error) {
    control.abort();
    replies.abort();
  }
  return error;
}

void CommResources::track_stream(Stream stream) noexcept {
  try {
    SharedEvent end = pools->record(stream);
    const std::lock_guard lock(mutex_);
    if (!last_calls_.insert_or_assign(stream, std::move(end)).second) return;
    // Forget idle streams, since a program may make a new one for each call.
    std::erase_if(last_calls_, [&](const auto& each) {
      return each.first != stream && is_over(device, each.second.get());
    });
  } catch (const Error&) {
    // A fault has ended all work on the device.
  }
}

void CommResources::await_streams() noexcept {
  try {
    for (const auto& [stream, end] : std::exchange(last_calls_, {})) device.synchronize(end.get());
  } catch (const Error&) {
    // A fault has ended all work on the device.
  }
}

void CommResources::close() {
  sync.retire();
  pools->ipc().leave(sync);
  for (const auto& [address, slab] : slabs_) {
    device.unpin(address);
    if (slab.device_copy != nullptr) device.free(slab.device_copy, MemoryKind::device);
  }
}

}  // namespace shoal::detail::gpu
