// Fetches other hosts' reports for `shoal status`, which itself uses only the job's shared memory.
// So it has no port of its own, and the reports travel over the ranks' authenticated connections.
//
// The command marks the `RemoteStatus` of the ranks that it wants asked, and raises the local
// ranks' `has_status_requests`. Whichever of those runs first asks. A rank answers for its whole
// host, and the asker leaves that answer in its own shared memory.
#pragma once

#include <map>
#include <mutex>
#include <span>

#include "transport/net/connection_manager.hpp"
#include "transport/shm/allocator.hpp"

namespace shoal::detail {

// Any thread may use it, with no peer's lock held. No failure here fails a call: it only leaves a
// request unanswered.
class StatusRelay {
 public:
  StatusRelay(ShmAllocator& allocator, ConnectionManager& connections)
      : allocator_(allocator),
        connections_(connections),
        has_requests_(allocator.segment().record(allocator.rank()).has_status_requests) {}

  void poll() {
    if (has_requests_.load(std::memory_order_relaxed)) [[unlikely]]
      send_requests();
  }
  void on_request(int peer);
  void on_answer(int peer, std::span<const std::byte> reports);

 private:
  void send_requests();

  ShmAllocator& allocator_;
  ConnectionManager& connections_;
  std::atomic<bool>& has_requests_;
  std::mutex mutex_;
  std::map<int, Arena::Block> answers_;  // The latest of each peer.
};

}  // namespace shoal::detail
