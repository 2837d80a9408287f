#include "engine/p2p/channels.hpp"

#include <algorithm>

#include "select/chunks.hpp"

namespace shoal::detail {
namespace {

constexpr std::size_t local_fragment_bytes = chunk_bytes(Collective::send, 2);
constexpr std::size_t remote_fragment_bytes = std::size_t{128} << 10;

static_assert(any_source == -1, "it takes the place before rank 0 in the tables");

}  // namespace

TransferChannels::TransferChannels(GroupTransport& transport, const Kernels& kernels)
    : transport_(transport),
      kernels_(kernels),
      data_(transport, point_to_point_set, local_fragment_bytes,
            local_fragment_bytes * (SendFifo::cell_count + 1) / 2),
      replies_(transport, reply_set, 0, 0),
      open_(transport.size() + 1),
      steps_(transport.size() + 1) {}

std::size_t TransferChannels::fragment_bytes(int peer, std::size_t left) const {
  return std::min(left, transport_.is_remote(peer) ? remote_fragment_bytes : local_fragment_bytes);
}

bool TransferChannels::post(ChannelSet& channels, int peer, Signature signature,
                            std::span<const std::byte> bytes, bool zero_copy) {
  int blocker = no_peer;
  if (transport_.is_remote(peer)) {
    std::array<iovec, 2> iovecs{{{}, {const_cast<std::byte*>(bytes.data()), bytes.size()}}};
    blocker = channels.send_remote(peer, transport_.network() * max_stripes, signature, iovecs);
  } else {
    const Message message{signature, bytes.size(), zero_copy ? bytes.data() : nullptr, false};
    blocker = channels.send({&peer, 1}, message, [&](std::byte* to) {
      if (!bytes.empty()) kernels_.copy(bytes.data(), to, bytes.size(), Stores::cached);
    });
  }
  if (blocker == no_peer) count_step(peer);
  return blocker == no_peer;
}

void TransferChannels::take(int peer, std::span<std::byte> to) {
  if (!to.empty()) {
    const Cell& cell = *data_.peek(peer);
    std::optional<ChannelSet::DirectReadGuard> guard;
    if (is_zero_copy(cell.protocol)) guard.emplace(data_, std::span(&peer, 1));
    kernels_.copy(data_.payload(peer, cell), to.data(), to.size(), Stores::cached);
    if (guard) guard->confirm();
  }
  data_.take(peer, to.size());
  count_step(peer);
}

std::optional<Signature> TransferChannels::take_reply(int peer) {
  const Cell* cell = replies_.peek(peer);
  if (cell == nullptr) return std::nullopt;
  const Signature signature = cell->signature;
  replies_.take(peer, 0);
  count_step(peer);
  return signature;
}

void TransferChannels::open(Request& request, int peer) {
  request.state = Request::State::queued;
  request.peer = peer;
  open_[peer + 1].push(request);
  ++open_count_;
}

void TransferChannels::move(Request& request, int peer) {
  if (peer == request.peer) return;
  open_[peer + 1].push(open_[request.peer + 1].remove(request));
  request.peer = peer;
}

void TransferChannels::close(Request& request) {
  request.state = Request::State::none;
  open_[request.peer + 1].remove(request);
  if (--open_count_ == 0)
    transport_.control_block().pending_transfer.peer.store(no_peer, std::memory_order_relaxed);
}

void TransferChannels::complete(Request& request, CompletionList& completions) {
  close(request);
  if (request.call->source != nullptr) *request.call->source = request.peer;
  transport_.control_block().last_transfer.set(header_of(request), request.peer);
  count_step(request.peer);
  completions.end(request);
}

void TransferChannels::fail(Request& request, const std::exception_ptr& error,
                            CompletionList& completions) {
  close(request);
  completions.fail(request, error);
}

}  // namespace shoal::detail
