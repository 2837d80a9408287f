#include "engine/execute/routed_runner.hpp"

#include <algorithm>
#include <atomic>
#include <numeric>

#include "select/chunks.hpp"

namespace shoal::detail {
namespace {

// A relay's sum makes the bits depend on the hosts, so the reproducible mode has no relays.
std::vector<int> hosts_of_tree(const Topology& topology, bool reproducible) {
  if (!topology.spans_hosts()) return std::vector(topology.ranks, 0);
  std::vector<int> hosts = topology.hosts;
  if (reproducible) std::iota(hosts.begin(), hosts.end(), 0);
  return hosts;
}

// A staging ring has room for two such rounds.
std::size_t round_bytes(const Topology& topology) {
  return topology.ranks * chunk_bytes(Collective::all_reduce, topology);
}

// Among many ranks a chunk is short, so that a round has room for one to each. Here a message may
// take the whole round.
std::size_t best_message_bytes(const Topology& topology) {
  return std::clamp(std::size_t{64} << 10, chunk_bytes(Collective::all_reduce, topology),
                    round_bytes(topology));
}

// A group's id will not do, since each job of a process numbers its groups alike.
std::uint64_t new_owner() {
  static std::atomic<std::uint64_t> made = 0;
  return ++made;
}

}  // namespace

RoutedRunner::RoutedRunner(std::array<ChannelSet*, 2> channels, const Kernels& kernels,
                           const Topology& topology, bool reproducible)
    : channels_(channels),
      transport_(channels[0]->shared().transport()),
      kernels_(kernels),
      largest_message_(round_bytes(topology)),
      tree_(transport_.rank(), hosts_of_tree(topology, reproducible)),
      runner_({*this, tree_, kernels, new_owner(), best_message_bytes(topology)}) {}

void RoutedRunner::start(const Call& call, Signature signature, std::uint64_t number) {
  signature_ = signature;
  waits_for_ = no_peer;
  runner_.start(call, number);
}

int RoutedRunner::multicast(Hop hop, std::span<const int> peers, std::size_t bytes,
                            PayloadWriter write) {
  const iovec length{nullptr, bytes};
  const int blocker = channels_of(hop).shared().multicast(peers, {signature_, {&length, 1}}, write);
  if (blocker != no_peer) return blocker;
  ++steps_taken_;
  return sent;
}

bool RoutedRunner::send(int peer, std::span<const std::byte> payload) {
  const iovec piece{const_cast<std::byte*>(payload.data()), payload.size()};
  const OutgoingMessage message{signature_, {&piece, 1}, false, transport_.network() * max_stripes};
  if (!channels_of(Hop::first).remote(peer).send(message)) return false;
  ++steps_taken_;
  return true;
}

const std::byte* RoutedRunner::peek(Hop hop, int peer, std::size_t bytes) {
  return channels_of(hop).with(peer, bytes, [&](auto& channel) -> const std::byte* {
    const ArrivedMessage* const message = channel.peek(/*polls=*/true);
    if (message == nullptr) return nullptr;
    if (message->signature != signature_)
      throw SignatureMismatch{peer, message->signature, signature_};
    if (message->bytes != bytes) throw_wrong_length(transport_.world_rank(peer));
    return message->payload;
  });
}

void RoutedRunner::take(Hop hop, int peer, std::size_t bytes) {
  channels_of(hop).with(peer, bytes, [](auto& channel) { channel.take(); });
  ++steps_taken_;
}

bool RoutedRunner::stop(int peer) {
  waits_for_ = peer;
  kernels_.finish_streaming();  // Another thread may resume the call.
  return false;
}

bool RoutedRunner::advance(Backoff& backoff) {
  while (!runner_.is_finished()) {
    const std::uint64_t before = steps_taken_;
    if (runner_.advance()) ++steps_taken_;
    if (steps_taken_ == before) {
      if (const int peer = runner_.waits_for(); !backoff.wait(peer)) return stop(peer);
      continue;
    }
    backoff.note_progress();
    transport_.wake_peers();
    if (!runner_.is_finished() && !backoff.allows_another_pass()) return stop(no_peer);
  }
  // The process may end on return, so the network must have taken what this rank has sent.
  for (int reader = 0; (reader = channels_of(Hop::first).pending_reader<false>()) != no_peer;) {
    if (!backoff.wait(reader)) return stop(reader);
  }
  kernels_.finish_streaming();
  return true;
}

}  // namespace shoal::detail
