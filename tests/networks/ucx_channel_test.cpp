// What a channel over UCX promises, at moments that only a test beneath the engine can arrange.
#include <sys/socket.h>

#include <algorithm>
#include <deque>
#include <random>

#include "networks/ucx_pair.hpp"

namespace shoal::test {
namespace {

using namespace std::chrono_literals;
using detail::ArrivedMessage;
using detail::MessageChannel;
using detail::Signature;

constexpr std::size_t threshold = 32 * kib;
// How long a test looks for something that must never happen.
constexpr auto a_while = 150ms;

Signature call(std::uint64_t number) {
  return Signature::of(Collective::broadcast, DataType::uint8, Reduce::sum, 0, number);
}

bool send(MessageChannel& channel, const Pages& pages, bool is_stable, std::uint64_t number = 1) {
  const iovec piece = pages.whole();
  return channel.send({call(number), {&piece, 1}, is_stable});
}

void post(MessageChannel& channel, const Pages& pages, std::uint64_t number = 1) {
  const iovec piece = pages.whole();
  channel.post(call(number), {&piece, 1});
}

class UcxChannel : public UcxPair {
 protected:
  ArrivedMessage arrival(MessageChannel& in) {
    if (!comes_true([&] { return in.peek(true) != nullptr; }))
      throw std::runtime_error("no message came");
    return *in.peek(false);
  }
  void expect_message(MessageChannel& in, std::size_t bytes, unsigned seed) {
    const ArrivedMessage message = arrival(in);
    ASSERT_EQ(message.bytes, bytes);
    EXPECT_TRUE(Pages::matches(message.payload, bytes, seed));
    in.take();
  }
  void expect_read(MessageChannel& out) {
    EXPECT_TRUE(comes_true([&] { return !out.has_unread_send(); }));
  }
  void await_header(int rank, std::uint64_t group) {
    ASSERT_TRUE(comes_true([&] { return transport(rank).unread(group, 1 - rank).has_value(); }));
  }
  std::uint64_t copied() { return transport(0).copied_bytes() + transport(1).copied_bytes(); }
  void check_withdrawn_send(const std::function<void(const Pages&)>& reuse);
};

TEST_F(UcxChannel, CopiesNothingFromAStableSendToAPostedReceiveHoweverLateThatIs) {
  for (const std::size_t bytes : {threshold, mib + 1, 4 * mib}) {
    const Pages source(bytes, 1);
    const Pages target(bytes);
    ASSERT_TRUE(send(channel(0), source, /*is_stable=*/true));
    await_header(1, 1);
    EXPECT_TRUE(channel(0).has_unread_send());
    post(channel(1), target);
    const ArrivedMessage message = arrival(channel(1));
    EXPECT_TRUE(message.has_landed);
    EXPECT_EQ(message.payload, target.data());
    EXPECT_TRUE(target.holds(1));
    channel(1).take();
    expect_read(channel(0));
  }
  EXPECT_EQ(copied(), 0U);
}

TEST_F(UcxChannel, CopiesNothingBetweenPiecesThatAreCutDifferently) {
  const Pages source(600 * kib, 2);
  const Pages target(600 * kib);
  const Pages spare(500 * kib);
  const std::array from{source.piece(400 * kib, 600 * kib), source.piece(0, 400 * kib)};
  // The first of the sender's pieces spans two of these.
  const std::array to{target.piece(400 * kib, 450 * kib), spare.piece(0, 150 * kib),
                      target.piece(0, 400 * kib)};
  channel(1).post(call(1), to);
  ASSERT_TRUE(channel(0).send({call(1), from, /*is_stable=*/true}));
  EXPECT_TRUE(arrival(channel(1)).has_landed);
  EXPECT_TRUE(Pages::matches(target.data(), 450 * kib, 2));
  EXPECT_EQ(std::memcmp(spare.data(), source.piece(450 * kib, 600 * kib).iov_base, 150 * kib), 0);
  EXPECT_EQ(copied(), 0U);
  expect_read(channel(0));
}

TEST_F(UcxChannel, CopiesAnUnstableSendOnceAndASmallOneAtEachEnd) {
  const Pages large(threshold, 3);
  ASSERT_TRUE(send(channel(0), large, /*is_stable=*/false));
  large.revoke();
  expect_read(channel(0));
  expect_message(channel(1), threshold, 3);
  EXPECT_EQ(copied(), threshold);
  ASSERT_TRUE(send(channel(0), Pages(threshold - 1, 4), /*is_stable=*/false));
  expect_message(channel(1), threshold - 1, 4);
  EXPECT_EQ(copied(), threshold + 2 * (threshold - 1));
}

TEST_F(UcxChannel, LandsNoMessageOfAnotherSignatureOrLength) {
  for (const std::size_t bytes : {std::size_t{100}, mib}) {
    for (const auto& [number, length] : {std::pair{2, bytes}, {1, bytes - 1}, {1, bytes + 1}}) {
      const Pages target(bytes);
      target.revoke();
      post(channel(1), target);
      const Pages source(length, 5);
      ASSERT_TRUE(send(channel(0), source, /*is_stable=*/true, number));
      EXPECT_FALSE(arrival(channel(1)).has_landed);
      EXPECT_TRUE(arrival(channel(1)).signature == call(number));
      expect_message(channel(1), length, 5);
      expect_read(channel(0));
    }
  }
}

TEST_F(UcxChannel, BoundsWhatAStalledGroupHoldsAndLetsOthersPass) {
  std::uint64_t stalled = 10;
  for (const std::size_t bytes : {std::size_t{0}, 20 * kib, 256 * kib}) {
    unsigned sent = 0;
    while (sent < 1000 && send(channel(0, stalled), Pages(bytes, sent), false)) ++sent;
    EXPECT_LE(sent * std::max(bytes, 4 * kib), mib + bytes);
    expect_read(channel(0, stalled));
    ASSERT_TRUE(send(channel(0), Pages(mib, 6), false));
    expect_message(channel(1), mib, 6);
    EXPECT_FALSE(send(channel(0, stalled), Pages(bytes), false));
    for (unsigned seed = 0; seed < sent; ++seed) expect_message(channel(1, stalled), bytes, seed);
    EXPECT_TRUE(comes_true([&] { return send(channel(0, stalled), Pages(bytes), false); }));
    ++stalled;
  }
}

TEST_F(UcxChannel, CompletesASendToAGroupThatThePeerHasDestroyed) {
  const Pages source(mib);
  ASSERT_TRUE(send(channel(0, retired_group), Pages(8), false));
  ASSERT_TRUE(send(channel(0, retired_group), source, true));
  expect_read(channel(0, retired_group));
  EXPECT_FALSE(transport(1).unread(retired_group, 0));
}

TEST_F(UcxChannel, DropsMessagesThatLackTheReceiversCookie) {
  // The cookie is the third word of an offer.
  alter_blobs([](Blob& offer) { offer.at(16) ^= std::byte{1}; });
  ASSERT_TRUE(send(channel(0), Pages(8), false));
  EXPECT_FALSE(comes_true([&] { return channel(1).peek(true) != nullptr; }, a_while));
  EXPECT_TRUE(channel(0).has_unread_send());
}

// The receiver fetches the message before it can have heard of the withdrawal.
void UcxChannel::check_withdrawn_send(const std::function<void(const Pages&)>& reuse) {
  const Pages source(mib, 7);
  const Pages target(mib);
  const Pages other(mib, 8);
  ASSERT_TRUE(send(channel(0, 1), source, true));
  ASSERT_TRUE(send(channel(0, 2), other, true));
  await_header(1, 1);
  await_header(1, 2);
  hold_blobs();
  transport(0).withdraw(1);
  reuse(source);
  post(channel(1, 1), target);
  EXPECT_FALSE(comes_true([&] { return channel(1, 1).peek(true) != nullptr; }, a_while));
  release_blobs();
  expect_message(channel(1, 2), mib, 8);
  expect_read(channel(0, 2));
  EXPECT_EQ(channel(1, 1).peek(true), nullptr);
  transport(1).withdraw(1);
}

TEST_F(UcxChannel, AcceptsNothingFromAWithdrawnBufferThatIsOverwritten) {
  check_withdrawn_send([](const Pages& pages) { pages.fill(9); });
}

TEST_F(UcxChannel, SurvivesAWithdrawnBufferThatIsFreed) {
  check_withdrawn_send([](const Pages& pages) { pages.revoke(); });
}

TEST_F(UcxChannel, RegainsCreditThatWasReturnedToAParkedWorker) {
  unsigned sent = 0;
  while (send(channel(0), Pages(8, sent), false)) ++sent;
  expect_read(channel(0));
  const Pages source(mib);
  ASSERT_TRUE(send(channel(0, 2), source, true));
  hold_blobs();
  transport(0).withdraw(2);
  for (unsigned seed = 0; seed < sent; ++seed) expect_message(channel(1), 8, seed);
  release_blobs();
  EXPECT_TRUE(comes_true([&] { return send(channel(0), Pages(8), false); }));
}

// Otherwise the sender would find that its peer has finished the call, and report a mismatch.
TEST_F(UcxChannel, BelievesNoStatusThatHasOvertakenAnAcknowledgement) {
  const auto is_covered = [&](std::uint64_t group, const detail::MessageCounts& sent) {
    return std::ranges::equal(transport(0).messages_arrived(group, 1), sent, std::greater_equal());
  };
  const Pages source(mib);
  ASSERT_TRUE(send(channel(0, 3), source, true));
  await_header(1, 3);
  hold_blobs();
  for (const std::uint64_t group : {1, 2}) ASSERT_TRUE(send(channel(0, group), Pages(8), false));
  // The acknowledgements go to the worker that this parks.
  transport(0).withdraw(3);
  for (const std::uint64_t group : {1, 2}) expect_message(channel(1, group), 8, 0);
  const std::array sent{transport(1).messages_sent(1, 0), transport(1).messages_sent(2, 0)};
  EXPECT_EQ(is_covered(1, sent[0]), !channel(0, 1).has_unread_send());
  // A failed group awaits nothing, and needs its peers' status to shrink.
  transport(0).withdraw(2);
  EXPECT_TRUE(is_covered(2, sent[1]));
  release_blobs();
  expect_read(channel(0, 1));
  EXPECT_TRUE(is_covered(1, sent[0]));
}

// Returns how many it has cut. This process has none but UCX's.
int cut_tcp_connections() {
  int cut = 0;
  for (int descriptor = STDERR_FILENO + 1; descriptor < 256; ++descriptor) {
    sockaddr_storage peer{};
    socklen_t size = sizeof peer;
    if (getpeername(descriptor, reinterpret_cast<sockaddr*>(&peer), &size) == 0 &&
        peer.ss_family == AF_INET && shutdown(descriptor, SHUT_RDWR) == 0) {
      ++cut;
    }
  }
  return cut;
}

TEST_F(UcxChannel, ReplacesAnEndpointThatFailsButGivesUpIfThatFailsToo) {
  if (std::getenv("UCX_TLS") != std::string("tcp")) GTEST_SKIP() << "this needs UCX's TCP";
  const Pages source(mib, 10);
  ASSERT_TRUE(send(channel(0), source, true));
  await_header(1, 1);
  ASSERT_GT(cut_tcp_connections(), 0);
  expect_message(channel(1), mib, 10);
  expect_read(channel(0));
  EXPECT_FALSE(has_given_up(0) || has_given_up(1));
  // Each end may have one repair left.
  EXPECT_TRUE(comes_true([&] {
    if (!channel(0).has_unread_send()) {
      cut_tcp_connections();
      send(channel(0), Pages(8), false);
    }
    return has_given_up(0) || has_given_up(1);
  }));
}

// One group streams both ways. Others are withdrawn by either end, at any stage of a rendezvous.
TEST_F(UcxChannel, KeepsAStreamExactAndDescriptorsFlatWhileOtherGroupsAreWithdrawn) {
  struct Stream {
    std::deque<Pages> sources;
    std::unique_ptr<Pages> target;
    unsigned taken = 0;
  };
  std::array<Stream, 2> streams;
  std::mt19937 random(1);
  const auto size_of = [](unsigned number) { return std::size_t{3} << number * 7 % 19; };
  const auto advance = [&](int from) {
    Stream& stream = streams.at(from);
    if (const auto next = static_cast<unsigned>(stream.sources.size()); next < stream.taken + 4) {
      const Pages& source = stream.sources.emplace_back(size_of(next), next);
      if (!send(channel(from), source, next % 3 != 0, next)) stream.sources.pop_back();
    }
    MessageChannel& in = channel(1 - from);
    if (!stream.target && stream.taken % 4 != 0) {
      stream.target = std::make_unique<Pages>(size_of(stream.taken));
      post(in, *stream.target, stream.taken);
    }
    if (in.peek(true) == nullptr) return;
    EXPECT_TRUE(in.peek(false)->signature == call(stream.taken));
    expect_message(in, size_of(stream.taken), stream.taken);
    stream.target.reset();
    ++stream.taken;
  };
  const auto stream_on = [&](unsigned messages) {
    const std::array goal{streams[0].taken + messages, streams[1].taken + messages};
    return comes_true([&] {
      for (const int from : {0, 1}) advance(from);
      return streams[0].taken >= goal[0] && streams[1].taken >= goal[1];
    });
  };
  ASSERT_TRUE(stream_on(20));
  const std::size_t descriptors_before = descriptors(getpid()).size();
  std::deque<Pages> revoked;
  for (std::uint64_t group = 2; group < 62; ++group) {
    const int from = static_cast<int>(random() % 2);
    std::array<const Pages*, 2> buffers{&revoked.emplace_back(mib), &revoked.emplace_back(mib)};
    post(channel(1 - from, group), *buffers.at(1 - from));
    ASSERT_TRUE(send(channel(from, group), *buffers.at(from), true));
    const int first = static_cast<int>(random() % 2);
    for (const int rank : {first, 1 - first}) {
      for (auto steps = random() % 6; steps != 0; --steps) advance(static_cast<int>(random() % 2));
      transport(rank).withdraw(group);
      buffers.at(rank)->revoke();
    }
    if (random() % 2 == 0) {
      ASSERT_TRUE(stream_on(2)) << group;
    }
  }
  ASSERT_TRUE(stream_on(20));
  EXPECT_TRUE(comes_true([&] { return descriptors(getpid()).size() <= descriptors_before + 4; }));
  for (const int rank : {0, 1}) {
    EXPECT_FALSE(has_given_up(rank));
    transport(rank).withdraw(1);
  }
}

}  // namespace
}  // namespace shoal::test
