// Correct programs that use the library in awkward ways.
#include <unistd.h>

#include <array>

#include "support/ranks.hpp"

namespace shoal::test {
namespace {

TEST(Corners, ACallThatAStreamSkipsIsNeverPairedWithALaterOne) {
  const auto ranks = init_all(2);
  std::array ours{1};
  std::array theirs{2};
  const Handle waiting = ranks[1].async().all_reduce(theirs, theirs);
  const Stream stream;
  stream.then([] { throw Error(ErrorCode::unsupported, "first"); });
  stream.on(ranks[0]).all_reduce(ours, ours);
  EXPECT_TRUE(throws([&] { ranks[0].all_reduce(ours, ours); }, ErrorCode::aborted, {"skipped"}));
  EXPECT_TRUE(throws([&] { waiting.wait(); }, ErrorCode::aborted, {"rank 0", "skipped"}));
}

TEST(Corners, ALongChainOfStreamsEnds) {
  const auto ranks = init_all(2);
  const Stream first;
  first.on(ranks[0]).barrier();
  Event last = first.record();
  for (int link = 0; link < 50'000; ++link) {
    const Stream next;
    next.wait(last);
    last = next.record();
  }
  EXPECT_FALSE(last.test());
  ranks[1].barrier();
  EXPECT_TRUE(last.wait_for(30s));
}

TEST(Corners, TrafficWithOneRankDoesNotHideThatAnotherLeft) {
  auto ranks = init_all(3);
  std::array never{0};
  const Handle waiting = ranks[0].async().recv(never, 2);
  ranks.pop_back();
  const auto chat = [&] {
    for (const auto end = std::chrono::steady_clock::now() + 2s;
         std::chrono::steady_clock::now() < end;) {
      std::array word{1};
      ranks[1].send(word, 0);
      ranks[0].recv(word, 1);
      waiting.test();
    }
  };
  EXPECT_TRUE(throws(chat, ErrorCode::peer_left, {"rank 2 left"}));
}

TEST(Corners, RanksMaySendManySmallMessagesBeforeTheyReceive) {
  on_threads(3, [](const Communicator& world) {
    constexpr int messages = 1000;
    for (int i = 0; i < messages; ++i)
      world.send(std::array{i, world.rank()}, (world.rank() + 1) % 3);
    for (int i = 0; i < messages; ++i) {
      std::array got{0, 0};
      const int from = (world.rank() + 2) % 3;
      world.recv(got, from);
      ASSERT_EQ(got, (std::array{i, from}));
    }
  });
}

TEST(Corners, OutputToAClosedStreamDoesNotLandInSharedMemory) {
  isolated([] {
    close(STDOUT_FILENO);
    const auto ranks = init_all(2);
    const std::string noise(8192, 'x');
    EXPECT_EQ(write(STDOUT_FILENO, noise.data(), noise.size()), -1);
  });
}

}  // namespace
}  // namespace shoal::test
