// The executor's side of the protocol in buffer_export.hpp: it launches one kernel for all ranks.
#pragma once

#include <span>

#include "cuda/buffer_export.hpp"

namespace shoal::detail::gpu {

// Thrown when an exporter has failed, and revoked its export.
struct ExportRevoked {};

struct PeerExport {
  const BufferInfo* info;
  std::span<const Extent> extents;
};

// Enqueues the call's kernel. In `flows` the executor is rank 0, and `peers` follow. Returns false,
// with nothing enqueued, if a buffer is out of reach or no kernel fits. Throws `ExportRevoked` and
// `UnequalParts`.
bool execute(CommResources& comm, const DeviceCall& call, std::span<const Dataflow> flows,
             std::span<const PeerExport> peers);

}  // namespace shoal::detail::gpu
