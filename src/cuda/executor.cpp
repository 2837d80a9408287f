#include "cuda/executor.hpp"

#include <algorithm>
#include <optional>
#include <vector>

namespace shoal::detail::gpu {
namespace {

// Claims the peers' exports, which keeps them from releasing their buffers while this lives.
class ClaimGuard {
 public:
  ClaimGuard(SyncState& sync, std::span<const PeerExport> peers) : sync_(sync), peers_(peers) {}
  ClaimGuard(const ClaimGuard&) = delete;
  ClaimGuard& operator=(const ClaimGuard&) = delete;
  ~ClaimGuard() {
    for (const PeerExport& peer : peers_.first(held_)) {
      sync_.slot(peer.info->handle).state = outcome;
    }
  }

  void take_all(SlotHandle kernel) {
    for (; held_ < peers_.size(); ++held_) {
      ExportState expected = ExportState::exported;
      Slot& slot = sync_.slot(peers_[held_].info->handle);
      slot.kernel = kernel;
      if (!slot.state.compare_exchange_strong(expected, ExportState::claimed))
        throw ExportRevoked();
    }
  }

  ExportState outcome = ExportState::declined;

 private:
  SyncState& sync_;
  std::span<const PeerExport> peers_;
  std::size_t held_ = 0;
};

// The slot through which a kernel can be cancelled. It has none if all peers are in this process.
class KernelSlot {
 public:
  KernelSlot(SyncState& sync, std::span<const PeerExport> peers) : sync_(sync) {
    const auto is_process = [](const PeerExport& each) { return each.info->events == nullptr; };
    if (std::ranges::any_of(peers, is_process)) handle = sync.allocate_slot();
  }
  KernelSlot(const KernelSlot&) = delete;
  KernelSlot& operator=(const KernelSlot&) = delete;
  ~KernelSlot() {
    if (!handle) return;
    if (!is_in_stream) sync_.slot(*handle).ready = sync_.slot(*handle).done = handle->epoch;
    sync_.free_slot(*handle);
  }

  std::optional<SlotHandle> handle;
  bool is_in_stream = false;

 private:
  SyncState& sync_;
};

// The peer's buffers at this process's addresses, or nothing if one is out of reach.
std::optional<FusedRankArgs> map_buffers(CommResources& comm, const BufferInfo& info,
                                         SlotHandle kernel) {
  const bool same_gpu = info.gpu == comm.uuid;
  const bool same_process = info.events != nullptr;
  if (info.needs_host) return std::nullopt;
  if (!same_gpu && !comm.device.enable_peer_access(info.gpu)) {
    comm.pools->warn_of_host_path(
        "another rank's GPU is hidden from this process, or this one has no peer access to it");
    return std::nullopt;
  }
  if (!same_process && !(comm.pin(info.handle) && comm.pin(kernel))) return std::nullopt;

  FusedRankArgs rank{{}, info.epsilon};
  for (int each = 0; each < role::count; ++each) {
    const DeviceBuffer& buffer = info.buffers[each];
    if (buffer.data == nullptr) continue;
    if (!same_gpu && !buffer.allocation.shareable) {
      comm.pools->warn_of_host_path(
          "peer access does not reach the pool, virtual or managed memory of another GPU");
      return std::nullopt;
    }
    rank.buffers[each] =
        same_process ? buffer.data
                     : comm.pools->ipc().import_from(comm.shared_sync, info.rank, buffer, kernel);
    if (rank.buffers[each] == nullptr) return std::nullopt;
  }
  return rank;
}

std::vector<KernelArgs> plain_launches(const DeviceCall& call, std::span<const Dataflow> flows,
                                       std::span<const PeerExport> peers,
                                       std::span<const FusedRankArgs> ranks) {
  std::vector<RankOperands> buffers;
  buffers.reserve(ranks.size());
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    buffers.push_back({ranks[i].buffers[role::in], ranks[i].buffers[role::out],
                       i == 0 ? call.extents : peers[i - 1].extents});
  }
  return make_kernel_args(flows, buffers, call.id.signature.type(), call.id.signature.op());
}

std::vector<FusedKernelArgs> fused_launches(const DeviceCall& call,
                                            std::span<const FusedRankArgs> ranks) {
  const std::size_t bytes = call.buffers[role::in].bytes;
  if (bytes == 0) return {};
  std::optional<std::size_t> row_bytes;
  if (call.norm() != nullptr) row_bytes = call.buffers[role::per_column].bytes;
  return {make_fused_args(ranks, call.id.signature.type(), bytes, row_bytes)};
}

// Every thread of a kernel reads the cancellation word, which would be far too slow in host memory.
// So a small kernel first copies it to the device.
Cancellation fetch_cancellation(CommResources& comm, Stream stream, SlotHandle kernel) {
  std::atomic<std::uint32_t>& word = comm.sync.slot(kernel).cancelled;
  std::byte* copy = comm.device_copy(word);
  const WorkItem item{sizeof word, WorkItem::Kind::copy, 0, 1, 1, false};
  comm.device.launch(stream, KernelArgs{{}, {}, 1, 2, {item}, {comm.flag(word, 0).address, copy}});
  return {reinterpret_cast<const std::uint32_t*>(copy), kernel.epoch};
}

template <class Args>
void enqueue(CommResources& comm, const DeviceCall& call, std::span<const PeerExport> peers,
             std::optional<SlotHandle> kernel, std::vector<Args> launches) {
  std::vector<Flag> ready;
  std::vector<Flag> done;
  for (const auto& [info, extents] : peers) {
    if (info->events != nullptr) {
      comm.device.wait(call.stream, info->events->ready.get());
      continue;
    }
    Slot& slot = comm.sync.slot(info->handle);
    ready.push_back(comm.flag(slot.ready, info->handle.epoch));
    done.push_back(comm.flag(slot.done, info->handle.epoch));
    comm.sync.watch_flag(slot.ready, info->handle.epoch, info->rank, kernel.value_or(SlotHandle{}),
                         call.id);
  }
  Cancellation cancellation;
  if (kernel) {
    Slot& slot = comm.sync.slot(*kernel);
    const Flag started = comm.flag(slot.ready, kernel->epoch);
    done.push_back(comm.flag(slot.done, kernel->epoch));
    comm.device.signal(call.stream, ready, {&started, 1});
    if (!launches.empty()) cancellation = fetch_cancellation(comm, call.stream, *kernel);
  }
  for (Args& args : launches) {
    args.cancellation = cancellation;
    comm.device.launch(call.stream, args);
  }
  if (kernel) comm.device.signal(call.stream, {}, done);
  if (ready.size() == peers.size()) return;
  const SharedEvent event = comm.pools->record(call.stream);
  for (const auto& [info, extents] : peers) {
    if (info->events != nullptr) info->events->done = event;
  }
}

// If enqueuing fails halfway, the peers' streams will not wait for the part that was enqueued. So
// it must end before their buffers are released.
template <class Args>
void enqueue_or_drain(CommResources& comm, const DeviceCall& call,
                      std::span<const PeerExport> peers, KernelSlot& kernel,
                      std::vector<Args> launches) {
  try {
    enqueue(comm, call, peers, kernel.handle, std::move(launches));
    kernel.is_in_stream = true;
  } catch (const std::exception&) {
    if (kernel.handle) comm.sync.cancel(*kernel.handle);
    comm.device.synchronize(call.stream);
    throw;
  }
}

}  // namespace

bool execute(CommResources& comm, const DeviceCall& call, std::span<const Dataflow> flows,
             std::span<const PeerExport> peers) {
  KernelSlot kernel(comm.sync, peers);
  const SlotHandle handle = kernel.handle.value_or(SlotHandle{});
  ClaimGuard claims(comm.sync, peers);
  claims.take_all(handle);
  if (comm.host_staging) return false;

  std::vector<FusedRankArgs> ranks;
  ranks.reserve(peers.size() + 1);
  ranks.push_back({{}, call.epsilon()});
  for (int each = 0; each < role::count; ++each) ranks[0].buffers[each] = call.buffers[each].data;
  for (const auto& [info, extents] : peers) {
    // The kernel has one row length for all ranks.
    if (info->buffers[role::per_column].bytes != call.buffers[role::per_column].bytes) return false;
    const auto rank = map_buffers(comm, *info, handle);
    if (!rank) return false;
    ranks.push_back(*rank);
  }
  if (call.fusion != nullptr) {
    enqueue_or_drain(comm, call, peers, kernel, fused_launches(call, ranks));
  } else {
    enqueue_or_drain(comm, call, peers, kernel, plain_launches(call, flows, peers, ranks));
  }
  claims.outcome = ExportState::launched;
  return true;
}

}  // namespace shoal::detail::gpu
