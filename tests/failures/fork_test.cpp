// Buffers from `allocate` behave across a fork as malloc's memory does.
#include <pthread.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>
#include <thread>

#include "failures/cgroup.hpp"

namespace shoal::test {
namespace {

using Words32 = Vector<std::uint32_t>;

void write_pattern(Words32& words, std::uint32_t seed) {
  for (std::size_t index = 0; index < words.size(); ++index) words[index] = seed + index * 7;
}

Words32 pattern(std::size_t bytes, std::uint32_t seed) {
  Words32 words(bytes / 4);
  write_pattern(words, seed);
  return words;
}

bool has_pattern(const Words32& words, std::uint32_t seed) {
  for (std::size_t index = 0; index < words.size(); ++index) {
    if (words[index] != static_cast<std::uint32_t>(seed + index * 7)) return false;
  }
  return true;
}

int status_of(pid_t child) {
  int status = -1;
  checked(waitpid(child, &status, 0), "waitpid");
  return status;
}

void check_independent(
    std::size_t bytes, const std::function<void()>& before_fork = [] {}) {
  SCOPED_TRACE(bytes);
  Words32 childs = pattern(bytes, 1);
  Words32 written = pattern(bytes, 2);
  std::optional<Words32> freed = pattern(bytes, 3);
  std::optional<Words32> reused = pattern(bytes, 4);
  std::optional<Words32> freed_by_child = pattern(bytes, 5);
  const Latch changed;
  before_fork();
  Job child(1, [&](auto& /*self*/) {
    write_pattern(childs, 11);
    freed_by_child.reset();
    changed.wait();
    EXPECT_TRUE(has_pattern(childs, 11));
    EXPECT_TRUE(has_pattern(written, 2));
    EXPECT_TRUE(has_pattern(*freed, 3));
    EXPECT_TRUE(has_pattern(*reused, 4));
  });
  write_pattern(written, 12);
  reused.reset();
  reused = pattern(bytes, 14);
  freed.reset();
  changed.arrive();
  child.finish();
  EXPECT_TRUE(has_pattern(childs, 1));
  EXPECT_TRUE(has_pattern(*freed_by_child, 5));
}

TEST(Fork, NeitherParentNorChildChangesWhatTheOtherSees) {
  isolated([] {
    for (const std::size_t bytes : {std::size_t{40}, 3 * kib, 100 * kib, 9 * mib + 4})
      check_independent(bytes);
  });
}

TEST(Fork, AChildsOwnAndInheritedBuffersAreCopiedForItsChildren) {
  isolated([] {
    Words32 oldest = pattern(3 * mib, 1);
    isolated([&] {
      Words32 newer = pattern(3 * mib, 2);
      isolated([&] {
        EXPECT_TRUE(has_pattern(oldest, 1) && has_pattern(newer, 2));
        write_pattern(oldest, 3);
        write_pattern(newer, 4);
        void* const memory = oldest.data();
        oldest = Words32();
        EXPECT_TRUE(throws([&] { deallocate(memory); }, ErrorCode::invalid_argument, {"freed"}));
      });
      EXPECT_TRUE(has_pattern(oldest, 1) && has_pattern(newer, 2));
    });
  });
}

TEST(Fork, RanksMayUseBuffersThatTheyInherited) {
  isolated([] {
    Words32 data = pattern(mib, 0);
    on_processes(2, [&](auto& world) {
      if (world.rank() == 1) write_pattern(data, 9);
      world.barrier();
      EXPECT_TRUE(has_pattern(data, world.rank() == 1 ? 9 : 0));
      world.broadcast(data, 1);
      EXPECT_TRUE(has_pattern(data, 9));
    });
  });
}

TEST(Fork, PeersGoOnReadingTheParentsBytes) {
  on_processes(2, [](auto& world) {
    Words32 data = pattern(4 * mib, 0);
    for (std::uint32_t round = 1; round <= 4; ++round) {
      if (world.rank() == 0) write_pattern(data, round);
      const Handle sending = world.async().broadcast(data, 0);
      if (world.rank() == 0) {
        isolated([&] {
          EXPECT_TRUE(has_pattern(data, round));
          write_pattern(data, 100);
        });
      }
      sending.wait();
      EXPECT_TRUE(has_pattern(data, round));
    }
  });
}

std::uint32_t* handlers_word = nullptr;

TEST(Fork, TheProgramsOwnHandlersSeeTheSame) {
  isolated([] {
    pthread_atfork([] { *handlers_word += 1; }, [] { *handlers_word += 10; },
                   [] { *handlers_word += 100; });
    Words32 word(1);
    handlers_word = word.data();
    isolated([&] { EXPECT_EQ(word[0], 101); });
    EXPECT_EQ(word[0], 11);
  });
}

TEST(Fork, IsSafeWhileOtherThreadsAllocate) {
  isolated([] {
    const Words32 steady = pattern(100 * kib, 1);
    const std::jthread other([](const std::stop_token& stop) {
      for (std::size_t iteration = 0; !stop.stop_requested(); ++iteration) {
        deallocate(allocate(mix(iteration) % (3 * mib)));
        std::this_thread::yield();
      }
    });
    for (int iteration = 0; iteration < 20; ++iteration)
      isolated([&] { EXPECT_TRUE(has_pattern(steady, 1) && has_pattern(pattern(mib, 2), 2)); });
  });
}

TEST(Fork, ADataLoadersWorkersShareOneCopyWhichTheParentThenFrees) {
  isolated([] {
    const auto world = init_all(1);
    const Words32 data = pattern(32 * mib, 1);
    const auto resident = [] { return proc_field("/proc/self/status", "RssAnon") * kib; };
    void* const unwritten = allocate(32 * mib);
    const std::size_t before = resident();
    const Latch measured;
    Job workers(4, [&](auto& /*self*/) {
      EXPECT_TRUE(has_pattern(data, 1));
      measured.arrive();
      measured.wait(5);
    });
    measured.wait(4);
    std::size_t total = 0;
    for (const pid_t pid : workers.pids())
      total += proc_field("/proc/" + std::to_string(pid) + "/smaps_rollup", "Pss_Anon") * kib;
    measured.arrive();
    workers.finish();
    EXPECT_GT(total, 16 * mib);
    EXPECT_LT(total, 3 * (32 * mib));
    EXPECT_TRUE(eventually([&] { return resident() < before + 8 * mib; }, 5s));
    deallocate(unwritten);
  });
}

TEST(Fork, NeedsNoSpareAddresses) {
  isolated([] {
    check_independent(16 * mib, [] {
      set_limit(RLIMIT_AS, proc_field("/proc/self/status", "VmSize") * kib + 4 * mib);
    });
  });
}

TEST(Fork, WithNoMemoryForACopyTheChildRunsButCannotTouchTheBuffers) {
  under_memory_limit(96 * mib, [] {
    Words32 data = pattern(60 * mib, 1);
    set_limit(RLIMIT_CORE, 0);
    for (const bool touches : {false, true}) {
      const pid_t child = checked(fork(), "fork");
      if (child == 0) {
        if (touches) *static_cast<volatile std::uint32_t*>(data.data()) = 0;
        _exit(0);
      }
      EXPECT_EQ(WTERMSIG(status_of(child)), touches ? SIGSEGV : 0);
    }
    EXPECT_TRUE(has_pattern(data, 1));
    EXPECT_TRUE(contains(read_file("/proc/self/fd/2"), {"forked child", "cgroup"}));
  });
}

TEST(Fork, AChildThatSkipsTheHandlersCannotChangeItsParentsBuffers) {
  isolated([] {
    Words32 data = pattern(mib, 1);
    set_limit(RLIMIT_CORE, 0);
    const pid_t child = checked(syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0), "clone");
    if (child == 0) {
      *static_cast<volatile std::uint32_t*>(data.data()) = 0;
      _exit(0);
    }
    status_of(child);
    EXPECT_TRUE(has_pattern(data, 1));
  });
}

}  // namespace
}  // namespace shoal::test
