// Jobs run under limits on file size, addresses and memory, and a limit that is met is named.
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/time.h>

#include <algorithm>
#include <csignal>
#include <filesystem>

#include "failures/cgroup.hpp"
#include "shoal/status.hpp"

namespace shoal::test {
namespace {

std::size_t mapped_bytes() { return proc_field("/proc/self/status", "VmSize") * kib; }

void ordinary_work(const Communicator& world) {
  check_works(world);
  run_case(world, {.count = 256 * kib, .memory = Memory::mixed});
}

// Makes groups until a limit refuses one rank. The others hear of it, or meet it themselves.
void expect_groups_refused(const Communicator& world, const std::string& limit) {
  std::vector<Communicator> groups;
  const Trial trial({.count = 256 * kib}, world);
  const auto exhaust = [&] {
    try {
      while (groups.size() < 2000) trial.start(groups.emplace_back(world.subgroup({0, 1})));
    } catch (const Error& error) {
      // The peer was refused before it had made the group.
      if (error.code() == ErrorCode::peer_left) return false;
      throw;
    }
    return true;
  };
  try {
    EXPECT_FALSE(exhaust());
  } catch (const Error& error) {
    EXPECT_EQ(error.code(), ErrorCode::system);
    EXPECT_TRUE(contains(error.what(), {limit}));
  }
}

TEST(FileSizeLimit, OrdinaryJobsRunUnderASmallOne) {
  isolated([] {
    set_limit(RLIMIT_FSIZE, 32 * mib);
    on_processes(4, [](auto& world) {
      ordinary_work(world);
      EXPECT_TRUE(contains(job_status(getpid()), {"4 ranks"}));
      world.barrier();
    });
    on_threads(4, ordinary_work);
    set_limit(RLIMIT_FSIZE, 512 * kib);
    on_processes(2, [](auto& world) { run_case(world, {}); });
  });
}

TEST(FileSizeLimit, IsNamedAndLeavesTheAllocatorWorking) {
  isolated([] {
    set_limit(RLIMIT_FSIZE, 64 * mib);
    for (int again = 0; again < 100; ++again)
      EXPECT_TRUE(throws([] { allocate(65 * mib); }, ErrorCode::system, {"ulimit -f"}));
    // Freed neighbours merge.
    deallocate(allocate(56 * mib));
    const std::array parts = {allocate(20 * mib), allocate(16 * mib), allocate(20 * mib)};
    for (const int part : {0, 2, 1}) deallocate(parts.at(part));
    const Vector<char> whole(56 * mib, 1);
    const Vector<char> small(100, 1);
  });
}

TEST(FileSizeLimit, IsNamedAtTheStartAndInACall) {
  isolated([] {
    set_limit(RLIMIT_FSIZE, 1 * kib);
    EXPECT_TRUE(throws([] { init_all(2); }, ErrorCode::system, {"ulimit -f"}));
    set_limit(RLIMIT_FSIZE, 8 * mib);
    if (!over_network())
      on_processes(2, [](auto& world) { expect_groups_refused(world, "ulimit -f"); });
  });
}

TEST(AddressLimit, APeerTakesLittle) {
  Job(12, [](auto& self) {
    set_limit(RLIMIT_AS, mapped_bytes() + 60 * mib);
    const Communicator world = self.join();
    run_case(world, {.collective = Collective::all_to_all, .count = 500});
    run_case(world, {.count = 64 * kib, .memory = Memory::allocator});
  }).finish();
}

TEST(AddressLimit, IsNamedAndNearlyAllOfItCanBeAllocated) {
  isolated([] {
    set_limit(RLIMIT_AS, mapped_bytes() + 100 * mib);
    EXPECT_TRUE(throws([] { allocate(101 * mib); }, ErrorCode::system, {"ulimit -v"}));
    std::vector<Vector<char>> buffers;
    for (const std::size_t bytes : {34 * mib, 34 * mib, 20 * mib, 2 * mib, kib})
      buffers.emplace_back(bytes, 1);
    set_limit(RLIMIT_AS, mapped_bytes() + mib);
    EXPECT_TRUE(throws([] { init_all(2); }, ErrorCode::system, {"ulimit -v"}));
  });
}

TEST(AddressLimit, ThatStopsARankReadingAPeersBufferIsNamedOnBoth) {
  if (over_network()) GTEST_SKIP() << "no buffer is mapped";
  on_processes(2, [](auto& world) {
    Vector<char> data(16 * mib);
    world.barrier();
    if (world.rank() == 1) set_limit(RLIMIT_AS, mapped_bytes() + 4 * mib);
    EXPECT_TRUE(throws([&] { world.broadcast(data, 0); }, ErrorCode::system, {"ulimit -v"}));
  });
}

TEST(MemoryLimit, IsNamedAndLeavesTheJobWorking) {
  under_memory_limit(128 * mib, [] {
    on_processes(2, [](auto& world) {
      EXPECT_TRUE(throws([] { allocate(129 * mib); }, ErrorCode::system, {"cgroup", "134217728"}));
      ordinary_work(world);
    });
    if (!over_network())
      on_processes(2, [](auto& world) { expect_groups_refused(world, "cgroup"); });
  });
}

TEST(MemoryLimit, CountsWhatOtherProcessesTakeAtTheSameTime) {
  under_memory_limit(128 * mib, [] {
    const Latch met;
    Job(4, [&](auto& self) {
      met.arrive();
      met.wait(4);
      const auto exhaust = [&] {
        for (;;) allocate(self.rank == 0 ? 64 * kib : 50 * mib);
      };
      EXPECT_TRUE(throws(exhaust, ErrorCode::system, {"cgroup"}));
      met.arrive();
      met.wait(8);
    }).finish();
  });
}

TEST(MemoryLimit, DoesNotCountTheFileCache) {
  under_memory_limit(64 * mib, [] {
    // Not in /tmp, which may be memory.
    FILE* const file = std::fopen("page-cache-filler", "w+e");
    if (file == nullptr) GTEST_SKIP() << "this folder is read-only";
    unlink("page-cache-filler");
    const std::string block(mib, 'x');
    for (int count = 0; count < 40; ++count) std::fwrite(block.data(), 1, block.size(), file);
    std::fflush(file);
    fsync(fileno(file));
    const Vector<char> buffer(40 * mib, 1);
    std::fclose(file);
  });
}

// The files of a kernel that has only the other version, or that hides some of the groups.
void with_cgroup_files(const std::string& membership,
                       const std::vector<std::pair<std::string, std::string>>& files,
                       const std::function<void()>& body) {
  isolated([&] {
    if (!unshare_mounts() || mount("none", "/sys/fs/cgroup", "tmpfs", 0, "") != 0)
      GTEST_SKIP() << "this process may not make namespaces";
    for (const auto& [name, text] : files) {
      const std::filesystem::path path = "/sys/fs/cgroup/" + name;
      std::filesystem::create_directories(path.parent_path());
      write_file(path, text);
    }
    write_file("/sys/fs/cgroup/membership", membership);
    checked(mount("/sys/fs/cgroup/membership", "/proc/self/cgroup", nullptr, MS_BIND, nullptr),
            "mount");
    body();
  });
}

TEST(MemoryLimit, IsFoundInAnAncestorInVersionTwo) {
  with_cgroup_files("0::/job/step/task\n",
                    {{"job/memory.max", "104857600\n"},
                     {"job/memory.current", "94371840\n"},
                     {"job/memory.swap.max", "0\n"},
                     {"job/memory.stat", "anon 1\nactive_file 10485760\ninactive_file 20971520\n"},
                     {"job/step/memory.max", "209715200\n"},
                     {"job/step/task/memory.max", "max\n"}},
                    [] {
                      deallocate(allocate(30 * mib));
                      EXPECT_TRUE(throws([] { allocate(42 * mib); }, ErrorCode::system,
                                         {"104857600", "/sys/fs/cgroup/job/memory.max"}));
                    });
}

TEST(MemoryLimit, IsFoundFromInsideAContainerInVersionOne) {
  const std::string unlimited = "9223372036854771712\n";
  const std::string stat =
      "hierarchical_memory_limit 52428800\nhierarchical_memsw_limit 52428800\n";
  const auto check = [] {
    deallocate(allocate(30 * mib));
    EXPECT_TRUE(throws([] { allocate(52 * mib); }, ErrorCode::system, {"52428800"}));
  };
  with_cgroup_files(
      "4:memory:/docker/abc/inner\n",
      {{"memory/inner/memory.limit_in_bytes", "52428800\n"}, {"memory/inner/memory.stat", stat}},
      check);
  with_cgroup_files("4:memory:/task/container\n",
                    {{"memory/memory.limit_in_bytes", unlimited}, {"memory/memory.stat", stat}},
                    check);
}

TEST(Allocator, RandomBlocksNeverOverlapAndTakeAddressesInProportion) {
  isolated([] {
    const std::size_t before = mapped_bytes();
    std::array<std::span<std::uint64_t>, 48> live;
    std::size_t used = 0;
    std::size_t peak = 0;
    for (std::uint64_t iteration = 0; iteration < 1500; ++iteration) {
      const std::size_t slot = mix(iteration) % live.size();
      std::span<std::uint64_t>& block = live.at(slot);
      ASSERT_EQ(std::count(block.begin(), block.end(), slot + 1), std::ssize(block));
      used -= block.size_bytes();
      deallocate(block.data());
      const std::size_t count = mix(~iteration) % (std::size_t{2} << mix(iteration << 20) % 19);
      block = {static_cast<std::uint64_t*>(allocate(count * 8)), count};
      ASSERT_EQ(reinterpret_cast<std::uintptr_t>(block.data()) % 64, 0);
      std::fill(block.begin(), block.end(), slot + 1);
      peak = std::max(peak, used += block.size_bytes());
    }
    EXPECT_LT(mapped_bytes() - before, 3 * peak + 8 * mib);
  });
}

// The CUDA layer finds the start of a block by rounding down an address within it.
TEST(Allocator, APowerOfTwoIsAlignedToItsSize) {
  isolated([] {
    for (std::uint64_t iteration = 0; iteration < 200; ++iteration) {
      allocate(mix(iteration) % (40 * kib));
      const std::size_t bytes = 4 * kib << iteration % 5;
      EXPECT_EQ(reinterpret_cast<std::uintptr_t>(allocate(bytes)) % bytes, 0);
    }
  });
}

TEST(Allocator, AHandlerMayExitInTheMiddleOfAnAllocation) {
  isolated([] {
    static const Vector<char> buffer(100);
    static const auto world = init_all(1);
    std::signal(SIGPROF, [](int) { std::exit(0); });
    // Processor time, nearly all of which goes on taking and freeing the memory.
    const itimerval soon{{}, {0, 10'000}};
    checked(setitimer(ITIMER_PROF, &soon, nullptr), "setitimer");
    for (;;) deallocate(allocate(256 * mib));
  });
}

}  // namespace
}  // namespace shoal::test
