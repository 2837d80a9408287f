#include "transport/channel_set.hpp"

#include <bit>
#include <new>

#include "base/processor.hpp"
#include "transport/shm/heap.hpp"

namespace shoal::detail {
namespace {

// Below this, a copy costs less than waiting to hear that the loan has been read.
constexpr std::size_t smallest_loan = 4097;
constexpr std::size_t smallest_ring = std::size_t{32} << 10;

}  // namespace

void ChannelSet::open(int peer) {
  const Address address = transport_.allocate(sizeof(Port));
  links_[peer].channel.open(*new (transport_.segment().at(address)) Port);
  transport_.control_block().members()[peer].ports.at(number_).store(address,
                                                                     std::memory_order_release);
}

bool ChannelSet::connect(int peer) {
  const ControlBlock* theirs = transport_.control_block_of(peer);
  if (theirs == nullptr) return false;
  if (theirs->order != transport_.control_block().order) throw PeerFailed();
  Channel& channel = links_[peer].channel;
  if (!channel.is_open()) open(peer);
  const Address address =
      theirs->members()[transport_.rank()].ports.at(number_).load(std::memory_order_acquire);
  if (address == 0) return false;
  channel.connect(*reinterpret_cast<const Port*>(transport_.segment().at(address)));
  return true;
}

bool ChannelSet::delivered(int peer, std::uint64_t count) {
  Channel& channel = links_[peer].channel;
  return channel.delivered(count) ||
         (!channel.is_connected() && connect(peer) && channel.delivered(count));
}

NetTransport::Channel& ChannelSet::remote(int peer) {
  NetTransport::Channel*& channel = links_[peer].remote;
  if (channel == nullptr)
    channel = &transport_.net()->channel(transport_.control_block().id, transport_.world_rank(peer),
                                         number_);
  return *channel;
}

const Cell* ChannelSet::peek_unconnected(int peer) {
  // Transfers look at every peer, so they poll the network once for all.
  if (transport_.is_remote(peer))
    return transport_.net()->peek(remote(peer), number_ < point_to_point_set);
  return connect(peer) ? peek(peer) : nullptr;
}

int ChannelSet::send_remote(int peer, int path, Signature signature, std::span<iovec> pieces) {
  has_loans_ = true;
  return transport_.net()->send(remote(peer), path, signature, pieces) ? no_peer : peer;
}

bool ChannelSet::has_unread_send(int peer) {
  const Link& link = links_[peer];
  if (link.remote != nullptr) return !transport_.net()->has_flushed(*link.remote);
  return !delivered(peer, link.last_loan);
}

int ChannelSet::find_pending_reader() {
  for (int peer = 0; peer < transport_.size(); ++peer) {
    if (has_unread_send(peer)) return peer;
  }
  has_loans_ = false;
  return no_peer;
}

ChannelSet::Berth ChannelSet::find_berth(std::span<const int> peers, const Message& message) {
  if (const Berth loan = loan_of(message); is_zero_copy(loan.protocol)) {
    for (const int peer : peers) links_[peer].last_loan = links_[peer].channel.sent() + 1;
    has_loans_ = true;
    return loan;
  }
  if (message.is_sendrecv && message.bytes <= chunk_bytes_) {
    if (const Address address = shuttle(peers.front(), message.bytes)) {
      return {no_peer, Protocol::shuttled, address, transport_.segment().at(address)};
    }
  }
  const Berth berth = stage(peers, message.bytes, class_of(message.bytes));
  // A send is promised room for as many pieces as there are cells, which the small ring lacks.
  const bool overflows = berth.obstacle != no_peer && number_ == point_to_point_set;
  return overflows ? stage(peers, message.bytes, 1) : berth;
}

ChannelSet::Berth ChannelSet::loan_of(const Message& message) const {
  if (message.zero_copy == nullptr || message.bytes < smallest_loan) return {};
  if (transport_.within_process()) {
    return {no_peer, Protocol::direct, reinterpret_cast<std::uintptr_t>(message.zero_copy)};
  }
  const auto offset = Heap::of_this_process().region().offset_of(message.zero_copy);
  return offset ? Berth{no_peer, Protocol::direct_heap, *offset} : Berth{};
}

std::byte* ChannelSet::block_for(int peer, const Message& answer) const {
  const Link& link = links_[peer];
  if (!link.channel.is_connected() || answer.bytes <= Cell::inline_bytes ||
      answer.bytes > chunk_bytes_ || is_zero_copy(loan_of(answer).protocol)) {
    return nullptr;
  }
  const Cell& cell = link.channel.next();
  if (cell.protocol == Protocol::shuttled) return transport_.segment().at(cell.location);
  const Shuttles& shuttles = link.shuttles[class_of(answer.bytes)];
  return shuttles.count > 0 ? transport_.segment().at(shuttles.held[shuttles.count - 1]) : nullptr;
}

// We have just read the block, so its lines are in our cache. Those of a ring would be in the
// reader's, and each store would have to fetch one back.
Address ChannelSet::shuttle(int peer, std::size_t bytes) {
  Shuttles& shuttles = links_[peer].shuttles[class_of(bytes)];
  if (shuttles.count > 0) return shuttles.held[--shuttles.count];
  if (shuttles.made) return 0;
  shuttles.made = true;
  return transport_.allocate(bytes <= small_bytes ? small_bytes : chunk_bytes_);
}

ChannelSet::Berth ChannelSet::stage(std::span<const int> peers, std::size_t bytes, int size_class) {
  const bool shared = number_ != point_to_point_set;
  Staging& ring = rings_[shared ? 0 : peers.front()][size_class];
  if (!ring.is_open()) {
    // Twice a round: a rank must never wait for room that its own round has taken.
    const std::size_t readers = shared ? std::bit_ceil(links_.size()) : 1;
    const std::size_t round = size_class == 0 ? readers * small_bytes : round_bytes_;
    const std::size_t size = std::max(2 * std::bit_ceil(round), smallest_ring);
    ring.open(transport_.allocate(size), size, readers * (Port::cell_count + 1));
  }
  while (const Staging::Lease* oldest = ring.obstacle(bytes, peers.size())) {
    if (!delivered(oldest->peer, oldest->count)) return {.obstacle = oldest->peer};
    ring.drop_oldest();
  }
  const Address address = ring.take(bytes);
  for (const int peer : peers) ring.lease(peer, links_[peer].channel.sent() + 1);
  return {no_peer, peers.size() == 1 && has_cache_domains() ? Protocol::claimed : Protocol::staged,
          address, transport_.segment().at(address)};
}

// While the readers are busy with this message, we take back the lines for the next one.
void ChannelSet::prepare(std::span<const int> peers, std::size_t bytes) {
  const Staging& ring = rings_[number_ != point_to_point_set ? 0 : peers.front()][class_of(bytes)];
  const std::byte* next = transport_.segment().at(ring.next(bytes));
  for (std::size_t at = 0; at < bytes; at += 64) prefetch_to_write(next + at);
}

const std::byte* ChannelSet::locate(int peer, const Cell& cell) const {
  const Segment& segment = transport_.segment();
  switch (cell.protocol) {
    case Protocol::received:
    case Protocol::direct: return reinterpret_cast<const std::byte*>(cell.location);
    case Protocol::direct_heap: return segment.heap(transport_.world_rank(peer)).at(cell.location);
    default: return segment.at(cell.location);
  }
}

void ChannelSet::take_payload(int peer, std::size_t bytes) {
  Link& link = links_[peer];
  const Cell& cell = link.channel.next();
  if (cell.protocol == Protocol::shuttled) {
    Shuttles& shuttles = link.shuttles[class_of(bytes)];
    shuttles.held.at(shuttles.count++) = cell.location;
  } else if (cell.protocol == Protocol::claimed) {
    // Between cache domains, a store to a line that both cores hold is several times slower than
    // one to a line that only the other holds.
    volatile std::byte* lines = transport_.segment().at(cell.location);
    for (std::size_t at = 0; at < bytes; at += 64) lines[at] = std::byte{};
  }
}

// A thread's buffer may be unmapped once its call has failed, so we announce that we are reading,
// and `GroupTransport::fail` waits for us. A heap stays mapped, so there it is enough to check
// afterwards.
ChannelSet::DirectReadGuard::DirectReadGuard(ChannelSet& lane, std::span<const int> peers)
    : channels_(lane), peers_(peers) {
  count();
  if (!lane.transport_.within_process()) return;
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (recalled()) {
    count();
    throw PeerFailed();
  }
}

void ChannelSet::DirectReadGuard::confirm() const {
  if (channels_.transport_.within_process()) return;
  std::atomic_thread_fence(std::memory_order_acquire);
  if (recalled()) throw PeerFailed();
}

bool ChannelSet::DirectReadGuard::recalled() const {
  for (const int peer : peers_) {
    const Channel& channel = channels_.links_[peer].channel;
    if (channel.is_connected() && is_zero_copy(channel.next().protocol) &&
        channels_.transport_.control_block_of(peer)->failed()) {
      return true;
    }
  }
  return false;
}

void ChannelSet::DirectReadGuard::count() const {
  auto& counter = channels_.transport_.control_block().borrowing;
  counter.store(counter.load(std::memory_order_relaxed) + 1, std::memory_order_release);
}

}  // namespace shoal::detail
