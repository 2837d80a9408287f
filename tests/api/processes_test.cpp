// Calls between processes, and what they cost in memory, allocations and system calls.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>

#include "support/ranks.hpp"

namespace {
thread_local std::size_t allocations = 0;
}

// Every form of `new` ends in one of these.
extern "C" {
void* __libc_malloc(std::size_t size);
void* __libc_memalign(std::size_t alignment, std::size_t size);

SHOAL_API void* malloc(std::size_t size) noexcept {
  ++allocations;
  return __libc_malloc(size);
}

SHOAL_API void* aligned_alloc(std::size_t alignment, std::size_t size) noexcept {
  ++allocations;
  return __libc_memalign(alignment, size);
}
}

namespace shoal::test {
namespace {

using C = Collective;

// Runs `body` on a new thread, each of whose system calls adds to `calls`. False if the kernel
// does not allow that.
bool counting_system_calls(std::atomic<long>& calls, const std::function<void()>& body) {
  constexpr int unknown = -2;
  std::atomic<int> listener = unknown;
  in_parallel(2, [&](int thread) {
    if (thread == 0) {
      sock_filter notify = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF);
      const sock_fprog program{1, &notify};
      prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
      listener = static_cast<int>(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER,
                                          SECCOMP_FILTER_FLAG_NEW_LISTENER, &program));
      if (listener >= 0) body();
      return;
    }
    await([&] { return listener != unknown; });
    pollfd watch{listener, POLLIN, 0};
    while (listener >= 0 && poll(&watch, 1, -1) > 0) {
      seccomp_notif call{};
      if (ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &call) != 0) break;
      ++calls;
      seccomp_notif_resp answer{call.id, 0, 0, SECCOMP_USER_NOTIF_FLAG_CONTINUE};
      ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &answer);
      if (call.data.nr == SYS_exit) break;
    }
  });
  return listener >= 0;
}

TEST(Processes, GetExactResultsAroundEveryThresholdForOneToNineRanks) {
  for (int size = 1; size <= 9; ++size) {
    on_processes(size, [&](auto& world) {
      sweep(world, threshold_sizes(size <= 3 ? mib : size <= 5 ? 64 * kib : 16 * kib));
    });
  }
}

TEST(Processes, GetExactResultsWithManyRanks) {
  for (const int size : {16, 33}) on_processes(size, [](auto& world) { sweep(world, {9, 5000}); });
}

TEST(Processes, MayUseTheAllocatorOrMixItWithTheHeap) {
  for (const int size : {2, 3, 5}) {
    on_processes(size, [](auto& world) {
      sweep(world, threshold_sizes(64 * kib), {.memory = Memory::allocator});
      sweep(world, threshold_sizes(64 * kib), {.memory = Memory::mixed, .unaligned = true});
    });
  }
}

TEST(Processes, MayUseMemoryThatWasAllocatedBeforeTheJobStarted) {
  // One block comes from the parent, and so is the same memory in both ranks.
  const Vector<int> inherited(100'000, 7);
  Job(2, [&](auto& self) {
    Vector<int> own(100'000, self.rank + 1);
    const Communicator world = self.join();
    world.all_reduce(own, own);
    EXPECT_EQ(std::count(own.begin(), own.end(), 3), 100'000);
    world.all_reduce(inherited, own);
    EXPECT_EQ(std::count(own.begin(), own.end(), 14), 100'000);
  }).finish();
}

TEST(Processes, GetExactResultsWithEveryForcedAlgorithm) {
  const auto body = [](const Communicator& world) {
    for (const Memory memory : {Memory::heap, Memory::mixed}) {
      const Case like{.memory = memory, .floats = Floats::exact};
      sweep(world, {3, 1000, 70'001}, like);
      for (const C collective : {C::all_reduce, C::reduce, C::broadcast}) {
        run_case(world, {.collective = collective,
                         .count = 500'001,
                         .root = 1,
                         .in_place = true,
                         .memory = memory,
                         .floats = Floats::exact});
      }
    }
  };
  for (const char* algorithm : {"mesh", "mesh star", "ring", "rhd", "nhr"}) {
    for (const int size : {2, 3, 4, 7}) on_processes(size, body, {.algorithm = algorithm});
  }
}

// A receive also copies the next pass's input only if that is not sent zero-copy, as between
// threads.
TEST(Processes, GetExactResultsFromCallsOfSeveralChunks) {
  for (const int size : {2, 3}) {
    on_processes(size, [](auto& world) {
      sweep(world, {384 * kib, 448 * kib + 8}, {.memory = Memory::heap});
      sweep(world, {384 * kib + 1}, {.memory = Memory::mixed, .unaligned = true});
    });
  }
}

TEST(Processes, GetExactResultsFromOutputsLargerThanTheCache) {
  const auto body = [](const Communicator& world) {
    sweep(world, {9 * mib + 1}, {.memory = Memory::mixed, .unaligned = true});
    for (const Memory memory : {Memory::heap, Memory::allocator}) {
      run_case(world, {.count = 3 * mib + 5, .op = Reduce::avg, .memory = memory});
    }
  };
  on_processes(2, body);
  on_processes(3, [](auto& world) { run_case(world, {.count = 10 * mib + 3, .unaligned = true}); });
}

TEST(Processes, MayShareAJobWithThreads) {
  Job(2, [](auto& self) {
    const RootInfo root = self.root_info();
    in_parallel(2, [&](int thread) {
      sweep(init(root, thread * 2 + self.rank, 4), threshold_sizes(64 * kib),
            {.memory = Memory::mixed});
    });
  }).finish();
}

TEST(Processes, ReduceMoreThanTwoToThe31Elements) {
  constexpr std::size_t count = (std::size_t{1} << 31) + 12'345;
  if (available_memory() < 3 * count) GTEST_SKIP() << "needs 6 GiB of free memory";
  on_processes(2, [](auto& world) {
    void* memory =
        mmap(nullptr, count + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ASSERT_NE(memory, MAP_FAILED);
    madvise(memory, count, MADV_HUGEPAGE);
    auto* bytes = static_cast<std::byte*>(memory);
    const auto& sequences = Sequences::of(DataType::uint8, Reduce::sum, 2, Floats::any);
    sequences.write(world.rank(), 0, count, bytes);
    bytes[count] = std::byte{0xee};

    const Output data(memory, count, DataType::uint8);
    world.all_reduce(data, data);
    std::vector<std::byte> expected(64 * kib);
    for (std::size_t done = 0; done < count; done += expected.size()) {
      const std::size_t run = std::min(expected.size(), count - done);
      sequences.write(Sequences::reduced, done, run, expected.data());
      ASSERT_EQ(std::memcmp(bytes + done, expected.data(), run), 0) << "after element " << done;
    }
    EXPECT_TRUE(bytes[count] == std::byte{0xee});
    EXPECT_LE(shared_bytes({getpid()}), 32 * mib);
  });
}

TEST(Costs, EightRanksHoldAtMost16MiBEachBeyondTheirBuffers) {
  const Latch done;
  const Latch measured;
  const auto private_bytes = make_shared_across_fork<std::atomic<std::size_t>>();
  Job job(8, [&](auto& self) {
    std::vector<float> in(5 * mib, 1);
    std::vector<float> out(in.size());
    const std::span part = std::span(in).first(in.size() / 8);
    const std::size_t before = proc_field("/proc/self/status", "RssAnon");
    const Communicator world = self.join();
    world.all_reduce(in, out);
    world.all_reduce(out, out);
    world.all_to_all(in, out);
    world.all_to_all(out, out);
    world.all_gather(part, out);
    world.reduce_scatter(out, part);
    for (int peer = 0; peer < 8; ++peer) {
      world.broadcast(part, peer);
      world.reduce(part, part, peer, Reduce::max);
      Batch batch;
      world.run(batch.send(part, (self.rank + peer) % 8)
                    .recv(std::span(out).first(part.size()), (self.rank + 8 - peer) % 8));
    }
    *private_bytes += (proc_field("/proc/self/status", "RssAnon") - before) * kib;
    done.arrive();
    measured.wait();
  });
  done.wait(8);
  const std::size_t shared = shared_bytes(job.pids());
  measured.arrive();
  EXPECT_GT(shared, 0U);
  EXPECT_LE((shared + *private_bytes) / 8, 16 * mib);
  job.finish();
}

TEST(Costs, ARepeatedCallAllocatesNothing) {
  on_processes(3, [](auto& world) {
    const std::size_t at_start = allocations;
    for (const C collective : every_collective) {
      for (const std::size_t count : {2, 500, 100'000}) {
        for (const Memory memory : {Memory::heap, Memory::allocator}) {
          const Trial trial({.collective = collective, .count = count, .root = 1, .memory = memory},
                            world);
          const auto repeat = [&](int times) {
            const std::size_t before = allocations;
            for (int call = 0; call < times; ++call) trial.start(world);
            return allocations - before;
          };
          repeat(3);
          std::size_t made = repeat(20);
          // A send that stalls may buffer messages and be diagnosed, whenever the machine is busy.
          for (int again = 0; collective == C::send && again < 4; ++again)
            made = std::min(made, repeat(20));
          EXPECT_EQ(made, 0U) << to_string(collective) << " of " << count;
          trial.check();
        }
      }
    }
    EXPECT_GT(allocations, at_start) << "the counter does not count";
  });
}

// A rank that waits may yield or sleep. So one thread plays both ranks, and the peer's half of each
// call is there already. A progress thread wakes now and then, so the test looks for an unbroken
// run.
TEST(Costs, ACallThatNeedNotWaitMakesNoSystemCall) {
  const std::vector<Communicator> ranks = init_all(2);
  std::atomic<long> system_calls = 0;
  const auto has_clean_run = [&](const Case& what) {
    const Trial own(what, ranks[0]);
    const Trial peers(what, ranks[1]);
    int clean = 0;
    for (int call = 0; call < 20'000 && clean < 100; ++call) {
      const Handle handle = peers.start(ranks[1].async());
      const long before = system_calls;
      own.start(ranks[0]);
      clean = system_calls == before ? clean + 1 : 0;
      handle.wait();
    }
    own.check();
    return clean == 100;
  };
  const bool counted = counting_system_calls(system_calls, [&] {
    const long before = system_calls;
    getppid();
    ASSERT_EQ(system_calls, before + 1) << "the counter does not count";
    for (const C collective : every_collective) {
      for (const std::size_t count : {2, 200}) {
        EXPECT_TRUE(has_clean_run({.collective = collective, .count = count, .root = 1}))
            << to_string(collective) << " of " << count;
      }
    }
  });
  if (!counted) GTEST_SKIP() << "this kernel does not report system calls through seccomp";
}

}  // namespace
}  // namespace shoal::test
