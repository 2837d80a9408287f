#include "engine/p2p/channels.hpp"

#include <algorithm>

#include "select/chunks.hpp"
#include "select/network_chunks.hpp"

namespace shoal::detail {
namespace {

constexpr std::size_t remote_fragment_bytes = fit_to_packets(std::size_t{256} << 10);
constexpr std::size_t local_fragment_bytes = 16 << 10;

static_assert(any_source == -1, "it takes the place before rank 0 in the tables");

}  // namespace

TransferChannels::TransferChannels(GroupTransport& transport, const Kernels& kernels)
    : transport_(transport),
      kernels_(kernels),
      data_(transport, point_to_point_set, local_fragment_bytes,
            local_fragment_bytes * (SendFifo::cell_count + 1) / 2),
      replies_(transport, reply_set, 0, 0),
      is_posted_(transport.size()),
      open_(transport.size() + 1),
      steps_(transport.size() + 1) {}

std::size_t TransferChannels::fragment_bytes(int peer, std::size_t left) const {
  return std::min(left, transport_.is_remote(peer) ? remote_fragment_bytes : local_fragment_bytes);
}

bool TransferChannels::send(ChannelSet& channels, int peer, Signature signature,
                            std::span<const std::byte> bytes, bool zero_copy) {
  const iovec piece{const_cast<std::byte*>(bytes.data()), bytes.size()};
  const bool was_sent = channels.with(peer, 0, [&](auto& channel) {
    return channel.send({signature, {&piece, 1}, zero_copy, transport_.network() * max_stripes});
  });
  if (was_sent) count_step(peer);
  return was_sent;
}

void TransferChannels::post(int peer, Signature signature, std::span<std::byte> to) {
  if (std::exchange(is_posted_[peer], 1) != 0) return;
  const iovec piece{to.data(), to.size()};
  data_.with(peer, to.size(), [&](auto& channel) { channel.post(signature, {&piece, 1}); });
}

void TransferChannels::take(int peer, std::span<std::byte> to) {
  data_.with(peer, to.size(), [&](auto& channel) {
    const ArrivedMessage* message = to.empty() ? nullptr : channel.peek(/*polls=*/false);
    if (message != nullptr && !message->has_landed) {
      if (message->bytes != to.size()) throw_wrong_length(transport_.world_rank(peer));
      std::optional<ShmChannels::DirectReadGuard> guard;
      if (message->is_revocable) guard.emplace(data_.shared(), std::span(&peer, 1));
      kernels_.copy(message->payload, to.data(), to.size(), Stores::cached);
      if (guard) guard->confirm();
      data_.count_copy(peer, to.size());
    }
    channel.take();
  });
  is_posted_[peer] = 0;
  count_step(peer);
}

std::optional<Signature> TransferChannels::take_reply(int peer) {
  const std::optional<Signature> signature = peek(replies_, peer);
  if (!signature) return std::nullopt;
  replies_.with(peer, 0, [](auto& channel) { channel.take(); });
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
  ControlBlock& block = transport_.control_block();
  block.awaited_transfer.peer.store(no_peer, std::memory_order_relaxed);
  if (--open_count_ == 0) block.pending_transfer.peer.store(no_peer, std::memory_order_relaxed);
}

void TransferChannels::complete(Request& request, CompletionList& completions) {
  close(request);
  if (request.call->source != nullptr) *request.call->source = request.peer;
  ControlBlock& block = transport_.control_block();
  block.last_transfer.set(header_of(request), request.peer);
  add_to(block.transfers, 1);
  add_to(block.bytes, message_bytes(header_of(request)));
  count_step(request.peer);
  completions.end(request);
}

void TransferChannels::fail(Request& request, const std::exception_ptr& error,
                            CompletionList& completions) {
  close(request);
  completions.fail(request, error);
}

}  // namespace shoal::detail
