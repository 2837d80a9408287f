// Sends and receives: matching, what is buffered, open requests, and cancellation.
#include <malloc.h>

#include <array>
#include <deque>
#include <numeric>
#include <random>

#include "support/ranks.hpp"

namespace shoal::test {
namespace {

using Ints = std::vector<int>;
constexpr std::size_t large_message = 300'000;

// Two ranks that one thread drives.
class Messages : public testing::Test {
 protected:
  Ints receive(std::size_t count, int tag = 0, int from = 0) const {
    Ints data(count, -1);
    ranks[1].recv(data, from, tag);
    return data;
  }

  std::vector<Communicator> ranks = init_all(2);
};

TEST_F(Messages, SmallSendsCompleteBeforeTheirRecvAndArriveInOrder) {
  const std::array counts = {0, 1, 58, 59, 200, 1};
  for (const int count : counts) ranks[0].send(std::vector<int>(count, count), 1);
  for (const int count : counts) {
    std::vector<int> data(count, -1);
    ranks[1].recv(data, 0);
    EXPECT_TRUE(data == std::vector<int>(count, count));
  }
}

TEST_F(Messages, AreMatchedByTagAndInOrderWithinATag) {
  // More than a channel holds, received against the order of their tags.
  for (const std::size_t count : {std::size_t{3}, std::size_t{500}, std::size_t{20'000}}) {
    std::vector<std::vector<int>> sent(60);
    std::vector<Handle> handles(sent.size());
    for (int index = 0; index < 60; ++index) {
      sent[index].assign(count + index, index);
      handles[index] = ranks[0].async().send(sent[index], 1, index % 3);
    }
    for (const int tag : {2, 1, 0}) {
      for (int index = tag; index < 60; index += 3) {
        std::vector<int> data(count + index, -1);
        ranks[1].recv(data, 0, tag);
        ASSERT_TRUE(data == sent[index]) << count << " " << index;
      }
    }
    for (const Handle& handle : handles) handle.wait();
  }
}

TEST_F(Messages, DoNotHoldUpCollectives) {
  const std::vector<int> sent(large_message, 5);
  std::vector<int> received(large_message);
  const Handle send = ranks[0].async().send(sent, 1, 9);
  const Handle recv = ranks[0].async().recv(received, 1, 9);
  in_parallel(2, [&](int rank) { check_works(ranks[rank]); });
  EXPECT_FALSE(recv.test());

  std::vector<int> relayed(large_message);
  ranks[1].recv(relayed, 0, 9);
  ranks[1].send(relayed, 0, 9);
  send.wait();
  recv.wait();
  EXPECT_TRUE(received == sent);
}

TEST_F(Messages, ARankMaySendToItself) {
  for (const std::size_t count : {std::size_t{0}, std::size_t{5}, large_message}) {
    run_case(ranks[1], {.collective = Collective::send, .count = count, .root = 0});
  }
  ranks[1].send(std::array{42}, 1);
  std::array data = {0};
  int source = -1;
  ranks[1].recv(data, any_source, 0, &source);
  EXPECT_TRUE(data[0] == 42 && source == 1);
  ranks[1].run(Batch());
  EXPECT_TRUE(ranks[1].async().run(Batch()).test());
}

TEST(Message, AnySourceTakesEachMessageOnceAndNamesItsSender) {
  on_threads(5, [](auto& world) {
    for (const int count : {2, 30'000}) {
      if (world.rank() != 2) {
        for (int iteration = 0; iteration < 20; ++iteration) {
          world.send(std::vector<int>(count, world.rank() * 100 + iteration), 2, count);
        }
        continue;
      }
      std::array<int, 5> turns{};
      std::vector<int> data(count);
      for (int message = 0; message < 80; ++message) {
        int source = -1;
        world.recv(data, any_source, count, &source);
        ASSERT_TRUE(data == std::vector<int>(count, source * 100 + turns.at(source)++));
      }
    }
  });
}

TEST(Message, ABatchExchangesLargeMessagesWithEveryRank) {
  on_threads(4, [](auto& world) {
    std::array<std::vector<int>, 4> out;
    std::array<std::vector<int>, 4> in;
    Batch batch;
    for (int peer = 0; peer < 4; ++peer) {
      out[peer].assign(large_message, world.rank() * 10 + peer);
      batch.send(out[peer], peer);
    }
    for (int peer = 0; peer < 4; ++peer) {
      in[peer].resize(large_message);
      batch.recv(in[peer], peer);
    }
    world.run(batch);
    for (int peer = 0; peer < 4; ++peer) {
      EXPECT_TRUE(in[peer] == std::vector<int>(large_message, peer * 10 + world.rank()));
    }
  });
}

TEST_F(Messages, FifteenFragmentsOfAnySizeNeedNoReceive) {
  for (const std::size_t bytes : {0, 224, 228, 2052, 4096, 4100, 12'000, 16'384, 65'536}) {
    const Communicator sender = ranks[0].subgroup({0, 1}, {.timeout = 2s});
    const Communicator receiver = ranks[1].subgroup({0, 1});
    const int count = bytes <= 16 * kib ? 15 : 3;
    // Again and again, so that the rings wrap at different places.
    for (int lap = 0; lap < 4; ++lap) {
      for (int tag = 0; tag < count; ++tag) sender.send(Ints(bytes / 4, tag + lap), 1, tag);
      for (int tag = count; tag-- > 0;) {
        Ints data(bytes / 4, -1);
        receiver.recv(data, 0, tag);
        ASSERT_TRUE(data == Ints(bytes / 4, tag + lap)) << bytes;
      }
    }
  }
}

std::size_t heap_in_use() { return mallinfo2().uordblks + mallinfo2().hblkhd; }

TEST_F(Messages, AnOpenReceiveBuffersLittleOfWhatOtherTagsSend) {
  if (sanitized) GTEST_SKIP() << "The sanitizers have their own heap.";
  for (const std::size_t bytes : {16 * kib, 64 * kib, 4 * mib}) {
    const Ints sent(bytes / 4, 7);
    std::array stop{0};
    const std::size_t before = heap_in_use();
    const Handle open = ranks[1].async().recv(stop, 0, 99);
    std::vector<Handle> sends(96 * mib / bytes);
    for (Handle& each : sends) each = ranks[0].async().send(sent, 1);
    // This message overtakes all the others.
    ranks[0].send(std::array{1}, 1, 99);
    open.wait();
    // UCX adds a pool of its own buffers, of some 20 MiB.
    EXPECT_LT(heap_in_use(), before + (over_ucx() ? 48 : 24) * mib) << bytes;
    EXPECT_FALSE(sends.back().test()) << bytes;
    for (const Handle& each : sends) {
      ASSERT_TRUE(receive(sent.size()) == sent);
      each.wait();
    }
  }
}

// Quadratic matching would take minutes, and set off the watchdog.
TEST_F(Messages, AHundredThousandMayBeOpenInAnyOrder) {
  const int count = sanitized || over_network() ? 3000 : 100'000;
  Ints sent(count);
  std::iota(sent.begin(), sent.end(), 0);
  for (const bool sends_first : {true, false}) {
    Ints order = sent;
    std::shuffle(order.begin(), order.end(), std::mt19937(count));
    if (sends_first) order.assign(sent.rbegin(), sent.rend());
    Ints received(count, -1);
    std::vector<Handle> handles;
    const auto send_all = [&] {
      for (const int& tag : sent)
        handles.push_back(ranks[0].async().send(std::span(&tag, 1), 1, tag));
    };
    if (sends_first) send_all();
    for (const int tag : order) {
      handles.push_back(
          ranks[1].async().recv(std::span(&received[tag], 1), tag % 3 == 0 ? any_source : 0, tag));
    }
    if (!sends_first) send_all();
    for (const Handle& handle : handles) handle.wait();
    EXPECT_TRUE(received == sent);
  }
}

TEST_F(Messages, GoToTheOldestReceiveWhetherOrNotItNamesTheSource) {
  std::array<std::array<int, 1>, 4> received{};
  std::vector<Handle> handles;
  for (const int from : {0, any_source, any_source, 0}) {
    handles.push_back(ranks[1].async().recv(received.at(handles.size()), from));
  }
  for (int value = 1; value <= 4; ++value) ranks[0].send(std::array{value}, 1);
  for (int index = 0; index < 4; ++index) {
    handles[index].wait();
    EXPECT_EQ(received.at(index)[0], index + 1);
  }
}

TEST_F(Messages, TimeOutOnlyWhileAThreadWaits) {
  for (const Communicator& rank : ranks) rank.set_timeout(300ms);
  Ints stop(1);
  const Ints sent(large_message, 3);
  const Handle recv = ranks[1].async().recv(stop, 0, 9);
  const Handle send = ranks[0].async().send(sent, 1, 8);
  const Stream stream;
  stream.on(ranks[0]).recv(stop, 1, 7);
  for (int polls = 0; polls < 10; ++polls) {
    ASSERT_FALSE(recv.test() || send.wait_for(60ms) || stream.record().test());
  }
  for (const Communicator& rank : ranks) rank.set_timeout(20s);
  EXPECT_TRUE(receive(large_message, 8) == sent);
  ranks[1].send(Ints{5}, 0, 7);
  stream.synchronize();

  ranks[1].set_timeout(300ms);
  EXPECT_TRUE(throws([&] { recv.wait(); }, ErrorCode::timeout, {"recv from rank 0"}));
}

TEST_F(Messages, OnAStreamTimeOutThoughTheWaitIsCutIntoSlices) {
  ranks[1].set_timeout(300ms);
  Ints data(1);
  const Stream stream;
  stream.on(ranks[1]).recv(data, 0);
  const auto wait_in_slices = [&] {
    while (!stream.record().wait_for(10ms)) continue;
  };
  EXPECT_TRUE(throws(wait_in_slices, ErrorCode::timeout));
}

TEST_F(Messages, ACancelledReceiveTakesNothing) {
  Ints data{-1};
  const Handle cancelled = ranks[1].async().recv(data, any_source);
  EXPECT_TRUE(cancelled.cancel());
  EXPECT_TRUE(throws([&] { cancelled.wait(); }, ErrorCode::cancelled, {"cancelled"}));
  EXPECT_FALSE(cancelled.cancel());
  ranks[0].send(Ints{4}, 1);
  EXPECT_TRUE(receive(1) == Ints{4} && data == Ints{-1});

  const Handle barrier = ranks[0].async().barrier();
  EXPECT_FALSE(barrier.cancel());
  ranks[1].barrier();
  barrier.wait();
}

TEST_F(Messages, ACancelledSendGivesWayToOneOfAnotherSize) {
  const Ints doomed(large_message, 1);
  const Handle send = ranks[0].async().send(doomed, 1);
  EXPECT_TRUE(send.cancel());
  EXPECT_TRUE(throws([&] { send.wait(); }, ErrorCode::cancelled));
  ranks[0].send(Ints{2, 3}, 1);
  EXPECT_TRUE(receive(2) == Ints({2, 3}));
}

// The sender cancels at random, so its messages are queued, half sent, offered or matched by then.
TEST(Message, ExactlyThoseThatWereNotCancelledArriveInOrder) {
  constexpr int tags = 3;
  constexpr int messages = 400;
  constexpr std::array<std::size_t, tags> counts{1, 12'000, 40'000};
  on_threads(2, [&](auto& world) {
    std::mt19937 random(world.rank());
    std::array<Ints, tags> arrived;
    if (world.rank() == 0) {
      std::deque<Ints> buffers;
      std::vector<Handle> sends;
      for (int number = 0; number < messages + tags; ++number) {
        const int value = number < messages ? number : -1;
        const Ints& data = buffers.emplace_back(counts.at(number % tags), value);
        sends.push_back(world.async().send(data, 1, number % tags));
        if (number < messages && random() % 2 == 0)
          sends[number - random() % std::min(number + 1, 9)].cancel();
        if (random() % 16 == 0) sleep_for(300us);
      }
      for (int number = 0; number < messages + tags; ++number) {
        try {
          sends[number].wait();
          arrived.at(number % tags).push_back(buffers[number][0]);
        } catch (const Error& error) {
          EXPECT_TRUE(error.code() == ErrorCode::cancelled) << error.what();
        }
      }
      for (const Ints& each : arrived) world.send(Ints{static_cast<int>(each.size())}, 1, tags);
      for (const Ints& each : arrived) world.send(each, 1, tags);
      return;
    }
    for (int open = tags; open > 0;) {
      const int tag = static_cast<int>(random() % tags);
      if (!arrived.at(tag).empty() && arrived.at(tag).back() < 0) continue;
      Ints data(counts.at(tag));
      world.recv(data, random() % 2 == 0 ? 0 : any_source, tag);
      ASSERT_TRUE(data == Ints(data.size(), data[0]));
      arrived.at(tag).push_back(data[0]);
      if (data[0] < 0) --open;
      if (random() % 16 == 0) sleep_for(1ms);
    }
    std::array<Ints, tags> sent;
    for (Ints& each : sent) {
      Ints size(1);
      world.recv(size, 0, tags);
      each.resize(size[0]);
    }
    for (Ints& each : sent) world.recv(each, 0, tags);
    EXPECT_TRUE(arrived == sent);
    EXPECT_LT(sent[2].size(), messages / tags);
  });
}

TEST_F(Messages, SmallOnesAreTakenInWhileARankWaitsForAnotherPeerOrInALargeSend) {
  constexpr int count = 400;
  on_threads(3, [&](auto& world) {
    const auto exchange_small = [&](const std::function<void()>& first_on_rank_1) {
      std::array value{0};
      if (world.rank() == 1) first_on_rank_1();
      for (int index = 0; index < count && world.rank() < 2; ++index) {
        if (world.rank() == 0) world.send(std::array{index}, 1);
        if (world.rank() == 0) continue;
        world.recv(value, 0);
        ASSERT_EQ(value[0], index);
      }
    };
    std::vector<int> large(1 << 18, world.rank());
    exchange_small([&] { world.send(large, 0, 1); });
    if (world.rank() == 0) world.recv(large, 1, 1);
    exchange_small([&] { world.recv(large, 2, 1); });
    if (world.rank() == 2) world.recv(large, 0, 1);
    if (world.rank() != 1) world.send(large, (world.rank() + 2) % 3, 1);
    EXPECT_EQ(large, std::vector<int>(1 << 18, 1));
  });
}

}  // namespace
}  // namespace shoal::test
