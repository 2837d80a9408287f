#include "transport/channels/channel_table.hpp"

#include <new>

namespace shoal::detail {

void ChannelTable::open(int peer) {
  const Address address = transport_.allocate(sizeof(SendFifo));
  entries_[peer].open(*new (transport_.segment().at(address)) SendFifo);
  auto& fifos = transport_.control_block().members()[peer].fifos;
  fifos.at(number_).store(address, std::memory_order_release);
}

bool ChannelTable::connect(int peer) {
  const ControlBlock* theirs = transport_.control_block_of(peer);
  if (theirs == nullptr) return false;
  if (theirs->order != transport_.control_block().order) throw PeerFailed();
  Channel& channel = entries_[peer];
  if (!channel.is_open()) open(peer);
  const Address address =
      theirs->members()[transport_.rank()].fifos.at(number_).load(std::memory_order_acquire);
  if (address == 0) return false;
  channel.connect(*reinterpret_cast<const SendFifo*>(transport_.segment().at(address)));
  return true;
}

}  // namespace shoal::detail
