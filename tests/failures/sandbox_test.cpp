// Sandboxes such as gVisor, which lack some system calls.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>

#include "shoal/status.hpp"
#include "support/checks.hpp"

namespace shoal::test {
namespace {

// From now on these calls do nothing and give `error`, in this thread and in all that it starts.
void remove_calls(std::initializer_list<std::uint32_t> calls, std::uint32_t error = ENOSYS) {
  std::vector<sock_filter> code = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr))};
  for (const std::uint32_t call : calls) {
    code.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1));
    code.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error));
  }
  code.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));
  const sock_fprog program{static_cast<std::uint16_t>(code.size()), code.data()};
  checked(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "prctl");
  checked(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), "seccomp");
}

void check_death(int victim, Remains remains) {
  check_survivors(
      {victim, remains, {.count = 100'000, .memory = Memory::mixed, .floats = Floats::exact}},
      [](const Job::Rank& rank) { return Job(4, rank); },
      [](const Job::Self& self) { return self.join({.timeout = 10s}); });
}

TEST(NoRobustList, ADeathIsSeenAlsoOfAZombieOrWithAChildAlive) {
  isolated([] {
    remove_calls({SYS_set_robust_list});
    check_death(2, Remains::none);
    check_death(1, Remains::zombie);
    check_death(0, Remains::forked_child);
  });
}

TEST(NoRobustList, ADeathIsSeenThoughTheCallPretendsToWork) {
  isolated([] {
    remove_calls({SYS_set_robust_list}, 0);
    check_death(3, Remains::none);
  });
}

TEST(NoRobustList, ADeathIsSeenAcrossPidNamespaces) {
  const Latch refused;
  const Latch met;
  Job(2, [&](auto& self) {
    remove_calls({SYS_set_robust_list});
    if (unshare(CLONE_NEWPID) != 0) refused.arrive();
    met.arrive();
    met.wait(2);
    if (refused.arrivals() > 0) GTEST_SKIP() << "this process may not make namespaces";
    isolated([&] {
      const Communicator world = self.join({.timeout = 10s});
      world.barrier();
      met.arrive();
      met.wait(4);
      if (self.rank == 1) _exit(0);
      EXPECT_TRUE(throws([&] { world.barrier(); }, ErrorCode::peer_died, {"rank 1 died"}));
    });
  }).finish();
}

TEST(NoRobustList, ARankThatExitsHasLeftAndNothingElseLooksLikeADeath) {
  Job(2, [](auto& self) {
    remove_calls({SYS_set_robust_list});
    const Communicator world = self.join({.timeout = 10s});
    if (self.rank == 1) {
      // Each of these closes a descriptor of the job's file.
      job_status(getpid());
      isolated([] {});
      sleep_for(200ms);
    }
    world.barrier();
    if (self.rank == 1) std::exit(0);
    EXPECT_TRUE(throws([&] { world.barrier(); }, ErrorCode::peer_left, {"rank 1 left"}));
  }).finish();
}

TEST(NoProc, ADeathIsSeenOrTheStartSaysWhyItCannotBe) {
  isolated([] {
    if (!unshare_mounts() || mount("none", "/proc", "tmpfs", 0, "") != 0)
      GTEST_SKIP() << "this process may not make namespaces";
    // A job's results come back through /proc, so here its ranks answer through shared memory.
    const Latch seen;
    Job(2, [&](auto& self) {
      const Communicator world = self.join({.timeout = 10s});
      if (self.rank == 1) self.die();
      if (throws([&] { world.barrier(); }, ErrorCode::peer_died)) seen.arrive();
    }).finish();
    EXPECT_EQ(seen.arrivals(), 1);
    remove_calls({SYS_set_robust_list});
    EXPECT_TRUE(throws([] { init_all(2); }, ErrorCode::system, {"set_robust_list", "/proc"}));
  });
}

TEST(NoFallocate, JobsRunAndFreedMemoryReturns) {
  isolated([] {
    remove_calls({SYS_fallocate}, EOPNOTSUPP);
    on_processes(3, [](auto& world) { run_case(world, {.count = mib, .memory = Memory::mixed}); });
    {
      const Vector<char> buffer(32 * mib, 1);
      EXPECT_GE(shared_bytes({getpid()}), 32 * mib);
    }
    EXPECT_LT(shared_bytes({getpid()}), mib);
  });
}

TEST(NoFallocateOrMadvise, JobsRunAndAForkedChildGetsACopy) {
  isolated([] {
    remove_calls({SYS_fallocate, SYS_madvise, SYS_set_robust_list});
    on_processes(3, check_works);
    Vector<char> buffer(4 * mib, 1);
    isolated([&] { EXPECT_EQ(++buffer.back(), 2); });
    EXPECT_EQ(buffer.back(), 1);
  });
}

}  // namespace
}  // namespace shoal::test
