#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string_view>
#include <vector>

#include "transport/net/net_transport.hpp"
#include "transport/shm/allocator.hpp"
#include "transport/shm/control_block.hpp"

namespace shoal::detail {

// One rank's presence in one group: its post, its peers' posts and its memory. Creating one needs
// nothing from the peers. Ranks are numbered as in the group. For one thread at a time.
class GroupTransport {
 public:
  // `exchange` reaches the members in other hosts, first of all over `network`.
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
  // Whether the members that are not remote are.
  bool within_process() const { return within_process_; }

  ControlBlock& control_block() const { return *allocation_.control_block; }
  // Null until that rank has created the group. A remote rank's is a copy, as of
  // `refresh_snapshots`.
  const ControlBlock* control_block_of(int rank) {
    Peer& peer = peers_[rank];
    if (peer.control_block == nullptr && !is_remote(rank))
      peer.control_block = allocator_.find(peer.world_rank, control_block().id);
    return peer.control_block;
  }
  Liveness liveness_of(int rank) const {
    return is_remote(rank) ? net_->liveness_of(world_rank(rank))
                           : segment().liveness_of(world_rank(rank));
  }
  std::string cause_of_death(int rank) const;
  // Asks a remote rank for its post. The answer is among later news.
  void ask(int rank) const {
    if (is_remote(rank)) net_->probe(control_block().id, world_rank(rank));
  }
  void refresh_snapshots();
  // A remote rank's is as of `refresh_snapshots`.
  Teardown teardown_of(int rank) const;
  Address allocate(std::size_t bytes) { return allocator_.allocate(allocation_, bytes); }

  // Notes that a rank has something new to see. One fence in `wake_peers` then serves for all.
  void alert(int rank) {
    if (peers_[rank].alerted) return;
    peers_[rank].alerted = true;
    alerted_[alerted_count_++] = rank;
  }
  // Call it before waiting for long, and before leaving the library.
  void wake_peers() {
    if (alerted_count_ == 0) return;
    std::atomic_thread_fence(std::memory_order_seq_cst);
    do {
      Peer& peer = peers_[alerted_[--alerted_count_]];
      peer.alerted = false;
      peer.doorbell->ring();
    } while (alerted_count_ != 0);
  }

  // Publishes the error, which also recalls every loan. On return no thread reads our buffers, and
  // no process will use what it reads from them.
  void fail(const Error& error);
  // Nothing else may be called afterwards.
  void close();

 private:
  struct Peer {
    Doorbell* doorbell;  // Null for a remote rank.
    const ControlBlock* control_block;
    int world_rank;
    bool alerted;
  };

  ShmAllocator& allocator_;
  NetTransport* net_ = nullptr;
  int network_;
  int rank_;
  bool within_process_ = true;
  std::vector<Peer> peers_;
  std::vector<int> remote_;  // As ranks of the job.
  std::vector<int> alerted_;
  std::size_t alerted_count_ = 0;
  GroupAllocation allocation_;
  std::map<int, ControlBlock> copies_;
  std::map<int, Teardown> remote_teardowns_;
};

}  // namespace shoal::detail
