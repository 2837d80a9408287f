// One rank, the executor, runs a call's kernel for all. The others export their buffers to it:
//
//   exporter                            executor
//   stream: signal "ready"
//   host:   send a BufferInfo     ->    host:   claim the exports, open their buffers
//                                       stream: wait for "ready", run the kernel, signal "done"
//   host:   receive the reply     <-    host:   reply
//   stream: wait for "done"
//
// A signal is an event within a process, and a flag between processes. No stream is ever made to
// wait for a signal that is not already in another stream. So nothing spins, the driver may order
// streams as it likes, and only a rank that has gone can leave one stuck.
//
// Another process may open only memory that `IpcMemory` owns, so other buffers are staged in that.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "cuda/comm_resources.hpp"

namespace shoal::detail::gpu {

using CallBuffers = std::array<DeviceBuffer, role::count>;
// Staging memory for some of a call's buffers, by role.
using StagingBuffers = std::array<std::shared_ptr<std::byte>, role::count>;

// One rank's checked call, with its buffers on the device.
struct DeviceCall {
  const AddRmsNormArguments* norm() const { return std::get_if<AddRmsNormArguments>(fusion); }
  float epsilon() const { return norm() != nullptr ? norm()->epsilon : 0; }

  CallId id;
  CallBuffers buffers;
  const Fusion* fusion;  // Null for a plain call.
  std::vector<Extent> extents;
  Stream stream;
};

// Enqueue the copies to and from staging memory. Gaps between the output's parts are not written.
void copy_inputs(DeviceApi& device, const DeviceCall& call, const StagingBuffers& to);
void copy_outputs(DeviceApi& device, const DeviceCall& call, const StagingBuffers& from);

// The signals within a process. The exporter owns them, and the executor uses them in its claim.
struct ExportEvents {
  SharedEvent ready;
  SharedEvent done;
};

// What an exporter sends to the executor, as raw bytes.
struct BufferInfo {
  Signature signature;
  int rank;
  int reply_tag;
  bool needs_host;
  Uuid gpu;
  SlotHandle handle;
  ExportEvents* events;  // Null unless the executor is in the same process.
  CallBuffers buffers;
  float epsilon;
};

// The exporter's side of one call.
class BufferExport {
 public:
  BufferExport(CommResources& comm, const DeviceCall& call, int executor);
  BufferExport(const BufferExport&) = delete;
  BufferExport& operator=(const BufferExport&) = delete;

  const BufferInfo& info() const { return info_; }
  // Whether no executor has claimed it yet.
  bool is_unclaimed() const { return comm_.sync.slot(info_.handle).state == ExportState::exported; }
  // Ends the export. Call it before destruction, whatever has happened. If a kernel uses the
  // buffers, the stream is made to wait for it.
  void release();

 private:
  bool export_buffers();
  bool stage(int role);
  ExportState revoke();

  CommResources& comm_;
  const DeviceCall& call_;
  int executor_;
  BufferInfo info_{};
  ExportEvents events_;
  StagingBuffers staging_;
  bool uses_flags_ = false;
};

}  // namespace shoal::detail::gpu
