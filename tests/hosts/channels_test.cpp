// The TCP transport's channels, between ranks whose sockets the test can throttle or hold up.
#include <atomic>
#include <cstring>
#include <deque>
#include <random>
#include <thread>

#include "support/ranks.hpp"
#include "transport/net/net_transport.hpp"

namespace shoal::test {
namespace {

using detail::ArrivedMessage;
using detail::ByteStream;
using detail::Endpoint;
using detail::MessageChannel;
using detail::NetBackend;
using detail::NetTransport;
using detail::Signature;
using detail::StreamTag;
using Bytes = std::vector<std::byte>;

const Signature signature = Signature::of(Collective::broadcast, DataType::uint8, {}, 0, 1);
constexpr std::size_t large = 200'000;
constexpr std::int64_t unlimited = INT64_MAX;

// How the test interferes with one rank's streams.
struct Interference {
  std::atomic<std::int64_t> writable_bytes = unlimited;
  std::atomic<std::int64_t> read_bytes = 0;
  std::atomic<std::thread::id> held_thread;  // Its writes do not return.
  std::atomic<bool> is_holding = false;
  std::atomic<bool> reads_ahead = false;  // As TLS does.
};

class WrappedStream final : public ByteStream {
 public:
  WrappedStream(std::unique_ptr<ByteStream> inner, Interference& interference)
      : inner_(std::move(inner)), interference_(interference) {}

  std::size_t write(std::span<const iovec> pieces) override {
    while (interference_.held_thread == std::this_thread::get_id()) {
      interference_.is_holding = true;
      sleep_for(1ms);
    }
    std::vector<iovec> allowed;
    std::size_t room = std::max<std::int64_t>(interference_.writable_bytes, 0);
    for (const iovec& piece : pieces)
      room -= allowed.emplace_back(iovec{piece.iov_base, std::min(piece.iov_len, room)}).iov_len;
    const std::size_t bytes = inner_->write(allowed);
    interference_.writable_bytes -= static_cast<std::int64_t>(bytes);
    return bytes;
  }
  std::size_t read(std::span<const iovec> pieces) override {
    if (buffered_.empty()) {
      buffered_.resize(interference_.reads_ahead ? mib : detail::bytes_in_pieces(pieces));
      buffered_.resize(inner_->read(std::array{iovec{buffered_.data(), buffered_.size()}}));
      state = inner_->state;
    }
    std::size_t bytes = 0;
    for (const iovec& piece : pieces)
      bytes += buffered_.copy(static_cast<char*>(piece.iov_base), piece.iov_len, bytes);
    buffered_.erase(0, bytes);
    interference_.read_bytes += static_cast<std::int64_t>(bytes);
    return bytes;
  }
  bool has_buffered_input() const override { return !buffered_.empty(); }
  void report_as(StreamTag tag) override { inner_->report_as(tag); }
  void watch_writable(bool wanted) override { inner_->watch_writable(wanted); }
  std::uint64_t unacknowledged() override { return inner_->unacknowledged(); }
  void check_keepalive(Clock::time_point /*now*/) override {}

 private:
  std::unique_ptr<ByteStream> inner_;
  Interference& interference_;
  std::string buffered_;
};

class WrappedBackend final : public NetBackend {
 public:
  explicit WrappedBackend(Interference& interference) : interference_(interference) {}

  std::uint16_t listen(const Endpoint& address, double rate) override {
    return inner_->listen(address, rate);
  }
  void set_rate(int network, double rate) override { inner_->set_rate(network, rate); }
  std::unique_ptr<ByteStream> dial(int network, const Endpoint& peer) override {
    return std::make_unique<WrappedStream>(inner_->dial(network, peer), interference_);
  }
  std::size_t poll(std::span<StreamTag> ready) override { return inner_->poll(ready); }
  std::unique_ptr<ByteStream> accept(int network) override {
    std::unique_ptr<ByteStream> stream = inner_->accept(network);
    return stream ? std::make_unique<WrappedStream>(std::move(stream), interference_) : nullptr;
  }
  int descriptor() const override { return inner_->descriptor(); }

 private:
  std::unique_ptr<NetBackend> inner_ = detail::make_tcp_backend(10s);
  Interference& interference_;
};

Bytes random_bytes(std::size_t count, std::uint64_t seed = 0) {
  std::mt19937_64 random(seed);
  Bytes bytes(count);
  for (std::byte& each : bytes) each = static_cast<std::byte>(random());
  return bytes;
}

// Three ranks, of which 0 is connected to the others.
class TcpChannels : public testing::Test {
 protected:
  static constexpr int ranks = 3;

  TcpChannels() {
    std::vector<std::unique_ptr<NetBackend>> backends;
    detail::Addresses addresses;
    for (Interference& interference : interference_) {
      NetBackend& backend = *backends.emplace_back(std::make_unique<WrappedBackend>(interference));
      addresses.push_back(
          {Endpoint::loopback().with_port(backend.listen(Endpoint::loopback(), 0))});
    }
    for (int rank = 0; rank < ranks; ++rank) {
      std::vector others = {0, 1, 2};
      std::erase(others, rank);
      nets_.emplace_back(std::move(backends[rank]), rank, detail::Key{1, 2}, addresses, others,
                         records_.at(rank), detail::Settings{});
    }
    for (const int peer : {1, 2}) {
      pass_message(0, peer);
      pass_message(peer, 0);
    }
  }

  MessageChannel& channel(int rank, int peer, std::uint64_t group = 1) {
    return nets_[rank].messages().channel(group, peer, 0);
  }
  static void send(MessageChannel& channel, Bytes& payload, bool is_stable = true) {
    const iovec piece{payload.data(), payload.size()};
    await([&] { return channel.send({signature, {&piece, 1}, is_stable}); });
  }
  // In two pieces.
  static void post(MessageChannel& channel, Bytes& destination, Signature expected = signature) {
    const std::size_t cut = destination.size() / 3;
    channel.post(expected, std::array{iovec{destination.data(), cut},
                                      iovec{destination.data() + cut, destination.size() - cut}});
  }
  static const ArrivedMessage& next(MessageChannel& channel) {
    await([&] { return channel.peek(true) != nullptr; });
    return *channel.peek(false);
  }
  static Bytes payload_of(const ArrivedMessage& message) {
    return {message.payload, message.payload + message.bytes};
  }
  // Sends a small message in a group of its own, and waits for it.
  void pass_message(int from, int to) {
    Bytes payload = random_bytes(100, from);
    send(channel(from, to, 9), payload, false);
    EXPECT_TRUE(payload_of(next(channel(to, from, 9))) == payload);
    channel(to, from, 9).take();
  }
  // Rank 0 sends to rank 1, which reads half of it before the socket stalls.
  void send_half(Bytes& payload, bool is_stable = true) {
    const std::int64_t half = std::ssize(payload) / 2;
    const std::int64_t before = interference_[1].read_bytes;
    interference_[0].writable_bytes = half;
    send(channel(0, 1), payload, is_stable);
    await([&] { return interference_[1].read_bytes == before + half; });
  }
  void send_rest() { interference_[0].writable_bytes = unlimited; }

  std::array<Interference, ranks> interference_;
  std::array<detail::RankRecord, ranks> records_{};
  std::deque<NetTransport> nets_;
  Bytes sent_ = random_bytes(large);
  Bytes destination_ = Bytes(large);
};

TEST_F(TcpChannels, APostedPayloadLandsInItsPieces) {
  post(channel(1, 0), destination_);
  send(channel(0, 1), sent_);
  EXPECT_TRUE(next(channel(1, 0)).has_landed);
  EXPECT_TRUE(destination_ == sent_);
}

TEST_F(TcpChannels, APayloadThatHasBegunToArriveStillLands) {
  send_half(sent_);
  post(channel(1, 0), destination_);
  send_rest();
  EXPECT_TRUE(next(channel(1, 0)).has_landed);
  EXPECT_TRUE(destination_ == sent_);
}

TEST_F(TcpChannels, AnotherSignatureOrLengthNeverLands) {
  const std::array<std::pair<std::size_t, Signature>, 3> posts = {
      {{large, signature.with_tag(1)}, {large - 1, signature}, {large + 1, signature}}};
  for (const bool is_late : {false, true}) {
    for (const auto& [bytes, expected] : posts) {
      Bytes destination(bytes);
      if (is_late) send_half(sent_);
      post(channel(1, 0), destination, expected);
      is_late ? send_rest() : send(channel(0, 1), sent_);
      const ArrivedMessage& message = next(channel(1, 0));
      EXPECT_FALSE(message.has_landed);
      EXPECT_TRUE(payload_of(message) == sent_);
      EXPECT_TRUE(destination == Bytes(bytes));
      channel(1, 0).take();
    }
  }
}

TEST_F(TcpChannels, APostIsOnlyForTheNextMessage) {
  Bytes second = random_bytes(large, 1);
  post(channel(1, 0), destination_);
  send(channel(0, 1), sent_);
  send(channel(0, 1), second);
  pass_message(0, 1);
  EXPECT_TRUE(destination_ == sent_);
  channel(1, 0).take();
  EXPECT_TRUE(payload_of(next(channel(1, 0))) == second);
}

TEST_F(TcpChannels, PayloadsThatNobodyAsksForBlockNoOtherGroup) {
  for (int message = 0; message < 4; ++message) send(channel(0, 1), sent_);
  pass_message(0, 1);
  EXPECT_EQ(nets_[1].messages().unread(1, 0), signature);
}

TEST_F(TcpChannels, NothingLandsAfterAWithdrawalAndOtherGroupsGoOn) {
  post(channel(1, 0), destination_);
  send_half(sent_);
  nets_[1].messages().withdraw(1);
  std::ranges::fill(destination_, std::byte{0});
  send_rest();
  pass_message(0, 1);
  EXPECT_TRUE(destination_ == Bytes(large));
}

TEST_F(TcpChannels, AStableSendIsCopiedOnlyWhenItIsWithdrawn) {
  const std::uint64_t before = nets_[0].copied_bytes();
  send_half(sent_);
  EXPECT_TRUE(channel(0, 1).has_unread_send());
  EXPECT_EQ(nets_[0].copied_bytes(), before);
  // A control frame now queues behind the payload.
  nets_[0].probe(2, 1);
  nets_[0].messages().withdraw(1);
  std::ranges::fill(sent_, std::byte{0});
  send_rest();
  EXPECT_TRUE(payload_of(next(channel(1, 0))) == random_bytes(large));
  pass_message(0, 1);
}

TEST_F(TcpChannels, AnyOtherSendMayChangeAtOnce) {
  const std::uint64_t before = nets_[0].copied_bytes();
  send_half(sent_, /*is_stable=*/false);
  EXPECT_GE(nets_[0].copied_bytes() - before, large / 2);
  std::ranges::fill(sent_, std::byte{0});
  send_rest();
  EXPECT_TRUE(payload_of(next(channel(1, 0))) == random_bytes(large));
}

TEST_F(TcpChannels, ASystemCallForOnePeerHoldsUpNoOther) {
  std::thread held([&] {
    interference_[0].held_thread = std::this_thread::get_id();
    send(channel(0, 1), sent_);
  });
  await([&] { return interference_[0].is_holding.load(); });
  // This makes the held peer's socket readable, so that every poll comes across its lock.
  Bytes word(4);
  send(channel(1, 0), word, false);
  for (int message = 0; message < 20; ++message) {
    pass_message(0, 2);
    pass_message(2, 0);
    nets_[0].messages().poll();
  }
  interference_[0].held_thread = std::thread::id();
  held.join();
  EXPECT_TRUE(payload_of(next(channel(1, 0))) == sent_);
}

// No event announces such input, so the network's thread would leave it there.
TEST_F(TcpChannels, WhatAStreamHasBufferedIsReadWithNoPoll) {
  interference_[1].reads_ahead = true;
  for (int message = 0; message < 4; ++message) send(channel(0, 1), sent_);
  await([&] { return nets_[1].messages().messages_arrived(1, 0)[0] == 4; });
}

}  // namespace
}  // namespace shoal::test
