// One rank's transport state in one group: its control block, shared memory and view of its peers.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string_view>
#include <vector>

#include "transport/net/net_transport.hpp"
#include "transport/shm/allocator.hpp"
#include "transport/shm/control_block.hpp"
#include "transport/wait_timer.hpp"

namespace shoal::detail {

// Creating one needs nothing from the peers. Ranks are the group's. For one thread at a time.
class GroupTransport {
 public:
  // `net` reaches the members on other hosts, and `network` is the first network to use for that.
  GroupTransport(ShmAllocator& allocator, NetTransport* net, int network, std::uint64_t id,
                 std::span<const int> members, int rank, std::string_view name);

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(peers_.size()); }
  int world_rank(int rank) const { return peers_[rank].world_rank; }
  Segment& segment() const { return allocator_.segment(); }
  bool is_remote(int rank) const { return peers_[rank].doorbell == nullptr; }
  // Null if no member is remote.
  NetTransport* net() const { return net_; }
  int network() const { return network_; }
  // True if every member that is not remote is a thread of this process.
  bool within_process() const { return within_process_; }

  ControlBlock& control_block() const { return *allocation_.control_block; }
  WaitTimer& wait_timer() { return wait_timer_; }
  std::uint64_t id() const { return control_block().id; }
  const char* name() const { return control_block().name.data(); }
  // Null until that rank has created the group. A remote rank's is as of `refresh_snapshots`.
  const ControlBlock* control_block_of(int rank) {
    Peer& peer = peers_[rank];
    if (peer.control_block == nullptr && !is_remote(rank))
      peer.control_block = allocator_.find(peer.world_rank, id());
    return peer.control_block;
  }
  Liveness liveness_of(int rank) const {
    return is_remote(rank) ? net_->liveness_of(world_rank(rank))
                           : segment().liveness_of(world_rank(rank));
  }
  std::string cause_of_death(int rank) const;
  // Asks a remote rank for its status. A later `refresh_snapshots` picks up the answer.
  void ask(int rank) const {
    if (is_remote(rank)) net_->probe(id(), world_rank(rank));
  }
  void refresh_snapshots();
  // For a remote rank, the notice is as old as the last `refresh_snapshots`.
  Teardown teardown_of(int rank) const;
  Address allocate(std::size_t bytes) { return allocator_.allocate(allocation_, bytes); }

  // Queues a wake-up for a rank with something new to see, so that `wake_peers` needs one fence.
  void wake_later(int rank) {
    if (peers_[rank].wake_pending) return;
    peers_[rank].wake_pending = true;
    to_wake_[to_wake_count_++] = rank;
  }
  // Call this before any long wait, and before returning to the user.
  void wake_peers() {
    if (to_wake_count_ == 0) return;
    std::atomic_thread_fence(std::memory_order_seq_cst);
    do {
      Peer& peer = peers_[to_wake_[--to_wake_count_]];
      peer.wake_pending = false;
      peer.doorbell->ring();
    } while (to_wake_count_ != 0);
  }

  // Publishes the error, which also revokes every zero-copy send. On return no thread is reading
  // or writing this rank's buffers, and no process will use what it reads from them.
  void fail(const Error& error);
  // Nothing else may be called afterwards.
  void close();

 private:
  struct Peer {
    Doorbell* doorbell;  // Null for a remote rank.
    const ControlBlock* control_block;
    int world_rank;
    bool wake_pending;
  };

  ShmAllocator& allocator_;
  NetTransport* net_ = nullptr;
  int network_;
  int rank_;
  bool within_process_ = true;
  std::vector<Peer> peers_;
  std::vector<int> remote_;  // The remote members' world ranks.
  std::vector<int> to_wake_;
  std::size_t to_wake_count_ = 0;
  GroupAllocation allocation_;
  std::map<int, ControlBlock> remote_blocks_;
  std::map<int, Teardown> remote_teardowns_;
  WaitTimer wait_timer_;
};

}  // namespace shoal::detail
