#include "cuda/buffer_export.hpp"

namespace shoal::detail::gpu {

void copy_inputs(DeviceApi& device, const DeviceCall& call, const StagingBuffers& to) {
  for (int each = 0; !role::is_written(each); ++each) {
    const DeviceBuffer& buffer = call.buffers[each];
    if (to[each]) device.copy(call.stream, buffer.data, to[each].get(), buffer.bytes);
  }
}

void copy_outputs(DeviceApi& device, const DeviceCall& call, const StagingBuffers& from) {
  if (const std::byte* stage = from[role::intermediate].get()) {
    const DeviceBuffer& buffer = call.buffers[role::intermediate];
    device.copy(call.stream, stage, buffer.data, buffer.bytes);
  }
  if (!from[role::out]) return;
  Extent run;
  const auto flush = [&] {
    if (run.bytes == 0) return;
    device.copy(call.stream, from[role::out].get() + run.offset,
                call.buffers[role::out].data + run.offset, run.bytes);
  };
  for (const Extent& next : std::span(call.extents).last(call.extents.size() / 2)) {
    if (next.offset == run.offset + run.bytes) {
      run.bytes += next.bytes;
    } else {
      flush();
      run = next;
    }
  }
  flush();
}

BufferExport::BufferExport(CommResources& comm, const DeviceCall& call, int executor)
    : comm_(comm), call_(call), executor_(executor) {
  info_.signature = call.id.signature;
  info_.rank = comm.rank;
  info_.reply_tag = comm.next_tag();
  info_.needs_host = comm.host_staging;
  info_.gpu = comm.uuid;
  info_.handle = comm.sync.allocate_slot();
  info_.buffers = call.buffers;
  info_.epsilon = call.epsilon();
  if (comm.sync.shares_process(executor)) {
    info_.events = &events_;
    events_.ready = comm.pools->record(call.stream);
    return;
  }
  info_.needs_host = comm.host_staging || !comm.pin(info_.handle) || !export_buffers();
  if (info_.needs_host) return;
  copy_inputs(comm.device, call, staging_);
  const Flag ready = comm.flag(comm.sync.slot(info_.handle).ready, info_.handle.epoch);
  comm.device.signal(call.stream, {}, {&ready, 1});
  uses_flags_ = true;
}

bool BufferExport::export_buffers() {
  IpcMemory& ipc = comm_.pools->ipc();
  for (int each = 0; each < role::count; ++each) {
    DeviceBuffer& buffer = info_.buffers[each];
    if (buffer.bytes == 0) continue;
    if (!ipc.owns(buffer.allocation) && !stage(each)) return false;
    if (!ipc.export_to(comm_.shared_sync, executor_, buffer)) return false;
  }
  return true;
}

bool BufferExport::stage(int role) {
  DeviceBuffer& buffer = info_.buffers[role];
  const DeviceBuffer& in = call_.buffers[role::in];
  if (role == role::out && buffer.data == in.data && buffer.bytes == in.bytes) {
    staging_[role] = staging_[role::in];
    buffer = info_.buffers[role::in];
    return true;
  }
  try {
    staging_[role] = comm_.pools->stage(call_.stream, buffer.bytes, MemoryKind::device);
  } catch (const Error&) {
    if (comm_.device.is_broken()) throw;
    comm_.pools->warn_of_host_path("the GPU has no room to stage a buffer for another process");
    return false;
  }
  buffer = {staging_[role].get(), buffer.bytes, comm_.device.find(staging_[role].get()).value()};
  return true;
}

// Returns `claimed` if the executor may yet launch a kernel, which is then cancelled.
ExportState BufferExport::revoke() {
  Slot& slot = comm_.sync.slot(info_.handle);
  ExportState state = ExportState::exported;
  if (slot.state.compare_exchange_strong(state, ExportState::revoked)) return ExportState::revoked;
  if (state != ExportState::claimed) return state;
  // This rank has failed while the executor is enqueuing. That waits for no rank, so it ends soon,
  // unless the executor is another process that has been stopped or killed.
  const Seconds limit = info_.events != nullptr ? Seconds::max() : Seconds(0.25);
  if (poll_for(limit, [&] { return (state = slot.state) != ExportState::claimed; })) return state;
  comm_.fail(comm_.sync.error(call_.id, ErrorCode::aborted,
                              comm_.sync.name_of(comm_.rank) + " took back its buffers."));
  return !uses_flags_ || comm_.sync.cancel(slot.kernel) ? ExportState::claimed
                                                        : ExportState::launched;
}

void BufferExport::release() {
  const ExportState outcome = revoke();
  const SlotHandle handle = info_.handle;
  Slot& slot = comm_.sync.slot(handle);
  if (outcome == ExportState::launched && uses_flags_) {
    const Flag done = comm_.flag(slot.done, handle.epoch);
    comm_.sync.watch_flag(slot.done, handle.epoch, executor_, slot.kernel, call_.id);
    comm_.device.signal(call_.stream, {&done, 1}, {});
    copy_outputs(comm_.device, call_, staging_);
  } else if (outcome == ExportState::launched || outcome == ExportState::declined) {
    if (outcome == ExportState::launched) comm_.device.wait(call_.stream, events_.done.get());
    // No stream will set these flags, and the slot is reused only once they are set.
    if (!uses_flags_) slot.ready = handle.epoch;
    slot.done = handle.epoch;
  }
  comm_.sync.free_slot(handle);
}

}  // namespace shoal::detail::gpu
