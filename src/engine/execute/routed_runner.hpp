// Runs a group's calls for a mixture of experts. Their steps depend on the data, so they have no
// `Plan`, but they use the channels of the group's other collectives.
#pragma once

#include <array>
#include <cstdint>

#include "engine/progress/backoff.hpp"
#include "moe/moe_runner.hpp"
#include "select/topology.hpp"
#include "transport/channel_set.hpp"

namespace shoal::detail {

// Thrown by a collective that all ranks have refused together. Its group can go on.
struct CallRefused {
  Error error;
};

class RoutedRunner final : private RowChannels {
 public:
  // There is a channel set for each `Hop`.
  RoutedRunner(std::array<ChannelSet*, 2> channels, const Kernels& kernels,
               const Topology& topology, bool reproducible);

  // `number` is the call's in its group.
  void start(const Call& call, Signature signature, std::uint64_t number);
  // These three are as in `PlanRunner`.
  bool advance(Backoff& backoff);
  std::uint64_t steps_taken() const { return steps_taken_; }
  int waits_for() const { return waits_for_; }
  // As in `MoeRunner`.
  const std::optional<Error>& refusal() const { return runner_.refusal(); }

 private:
  std::size_t largest_message() const override { return largest_message_; }
  bool is_remote(int peer) const override { return transport_.is_remote(peer); }
  int multicast(Hop hop, std::span<const int> peers, std::size_t bytes,
                PayloadWriter write) override;
  bool send(int peer, std::span<const std::byte> payload) override;
  const std::byte* peek(Hop hop, int peer, std::size_t bytes) override;
  void take(Hop hop, int peer, std::size_t bytes) override;

  ChannelSet& channels_of(Hop hop) const { return *channels_[static_cast<int>(hop)]; }
  bool stop(int peer);

  std::array<ChannelSet*, 2> channels_;
  GroupTransport& transport_;
  const Kernels& kernels_;
  std::size_t largest_message_;
  RelayTree tree_;
  MoeRunner runner_;
  Signature signature_{};
  std::uint64_t steps_taken_ = 0;
  int waits_for_ = no_peer;
};

}  // namespace shoal::detail
