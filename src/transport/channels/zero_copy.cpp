#include "transport/channels/zero_copy.hpp"

#include "transport/shm/heap.hpp"

namespace shoal::detail {

SendSlot zero_copy_slot(const GroupTransport& transport, const std::byte* data, std::size_t bytes) {
  // Below this, a copy costs less than waiting to hear that the buffer has been read.
  constexpr std::size_t min_bytes = 4097;
  if (data == nullptr || bytes < min_bytes) return {};
  if (transport.within_process())
    return {no_peer, Protocol::direct, reinterpret_cast<std::uintptr_t>(data)};
  const auto offset = Heap::of_this_process().region().offset_of(data);
  return offset ? SendSlot{no_peer, Protocol::direct_heap, *offset} : SendSlot{};
}

// A thread's buffer may be unmapped once its call has failed, so we announce that we are reading,
// and `GroupTransport::fail` waits for us. Another process's heap stays mapped, so there it is
// enough to check afterwards.
ZeroCopyRead::ZeroCopyRead(const ChannelTable& channels, std::span<const int> peers)
    : channels_(channels), peers_(peers) {
  toggle_reading();
  if (!channels.transport().within_process()) return;
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (is_revoked()) {
    toggle_reading();
    throw PeerFailed();
  }
}

void ZeroCopyRead::confirm() const {
  if (channels_.transport().within_process()) return;
  std::atomic_thread_fence(std::memory_order_acquire);
  if (is_revoked()) throw PeerFailed();
}

bool ZeroCopyRead::is_revoked() const {
  for (const int peer : peers_) {
    const Channel& channel = channels_[peer];
    if (channel.is_connected() && is_zero_copy(channel.next().protocol) &&
        channels_.transport().control_block_of(peer)->failed()) {
      return true;
    }
  }
  return false;
}

void ZeroCopyRead::toggle_reading() const {
  auto& counter = channels_.transport().control_block().direct_reads;
  counter.store(counter.load(std::memory_order_relaxed) + 1, std::memory_order_release);
}

}  // namespace shoal::detail
