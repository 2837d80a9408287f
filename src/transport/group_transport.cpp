#include "transport/group_transport.hpp"

#include <fmt/core.h>

#include <thread>

#include "transport/net/status_snapshot.hpp"

namespace shoal::detail {

GroupTransport::GroupTransport(ShmAllocator& allocator, NetTransport* net, int network,
                               std::uint64_t id, std::span<const int> members, int rank,
                               std::string_view name)
    : allocator_(allocator), network_(network), rank_(rank), to_wake_(members.size()) {
  peers_.reserve(members.size());
  for (const int member : members) {
    RankRecord& record = segment().record(member);
    const bool here = net == nullptr || segment().is_here(member);
    peers_.push_back({here ? &record.doorbell : nullptr, nullptr, member, false});
    within_process_ &= !here || record.process == segment().record(allocator.rank()).process;
    if (!here) remote_.push_back(member);
  }
  if (!remote_.empty()) net_ = net;
  allocation_ = allocator.open(id, members, rank, name);
  if (net_ != nullptr) net_->open(control_block());
}

std::string GroupTransport::cause_of_death(int rank) const {
  if (is_remote(rank)) return net_->cause_of_death(world_rank(rank));
  return fmt::format("process {} was killed, crashed or skipped its exit handlers",
                     segment().record(world_rank(rank)).pid);
}

void GroupTransport::refresh_snapshots() {
  for (int rank = 0; net_ != nullptr && rank < size(); ++rank) {
    if (!is_remote(rank)) continue;
    if (const auto notice = net_->take_teardown(id(), world_rank(rank))) {
      remote_teardowns_.erase(rank);
      if (notice->kind != Teardown::Kind::none) remote_teardowns_.emplace(rank, *notice);
    }
    const auto snapshot = net_->take_snapshot(id(), world_rank(rank));
    if (!snapshot) continue;
    apply_snapshot(remote_blocks_[rank], *snapshot);
    peers_[rank].control_block = &remote_blocks_[rank];
  }
}

Teardown GroupTransport::teardown_of(int rank) const {
  if (!is_remote(rank)) return segment().record(world_rank(rank)).teardown.load();
  const auto found = remote_teardowns_.find(rank);
  return found != remote_teardowns_.end() ? found->second : Teardown{};
}

void GroupTransport::fail(const Error& error) {
  ControlBlock& own = control_block();
  own.failure_code = error.code();
  auto& text = own.failure_text;
  text.at(std::string_view(error.what()).copy(text.data(), text.size() - 1)) = '\0';
  own.has_failed = true;
  // Pairs with the fence in `ZeroCopyRead`: a reader sees the failure, or we see the reader.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (net_ != nullptr) {
    net_->messages().withdraw(id());
    net_->push_snapshot(own, remote_);
  }
  if (!within_process_) return;
  for (int rank = 0; rank < size(); ++rank) {
    const ControlBlock* theirs = control_block_of(rank);
    if (theirs == nullptr) continue;
    // This wait is short: the reader is copying one chunk, and waits for nothing itself.
    const std::uint64_t seen = theirs->direct_reads;
    while (seen % 2 == 1 && theirs->direct_reads == seen) std::this_thread::yield();
  }
}

void GroupTransport::close() {
  control_block().retired.store(true, std::memory_order_release);
  if (net_ != nullptr) net_->retire(control_block());
  allocator_.retire(std::move(allocation_));
}

}  // namespace shoal::detail
