// The results and the ordering of calls on device memory.
#include <list>
#include <random>

#include "cuda/rig.hpp"

namespace shoal::test {
namespace {

using Results = OnDevice;
using Order = OnDevice;
SHOAL_ON_BOTH_DEVICES(Results);
SHOAL_ON_BOTH_DEVICES(Order);

TEST_P(Results, EveryCallIsExactBetweenThreads) {
  for (const int size : {1, 2, 3, 8}) {
    on(Ranks::threads, size, [](Rig& rig) {
      rig.sweep({0, 1, 16, 1025});
      if (is_real()) rig.sweep({15, 17, 4096, 100'003});
    });
  }
}

TEST_P(Results, EveryCallIsExactBetweenProcesses) {
  for (const int size : {2, 3}) {
    on(Ranks::processes, size, [](Rig& rig) {
      rig.sweep({0, 1, 16, 1025});
      if (is_real()) rig.sweep({100'003});
    });
  }
}

TEST_P(Results, RanksMayBeThreadsOfSeveralProcesses) {
  Job(2, [](const Job::Self& self) {
    const RootInfo root = self.root_info();
    const std::shared_ptr<DeviceApi> device = open();
    in_parallel(2, [&](int thread) {
      Rig rig(init(root, 2 * thread + self.rank, 4), device);
      rig.sweep({100});
    });
  }).finish();
}

TEST_P(Results, TheLargestGroupWorks) {
  on(Ranks::threads, detail::gpu::max_kernel_ranks, [](Rig& rig) {
    for (const Collective collective : {Collective::all_reduce, Collective::all_to_all}) {
      rig.run({.collective = collective, .count = 5, .in_place = rig.rank % 2 == 0});
    }
  });
}

// Random bits have every kind of NaN, subnormal and tie. Every other element is close to its
// peers', so that sums round and do not just keep their largest term.
TEST_P(Results, EveryTypeAndOperatorHasTheBitsOfTheCpu) {
  for (const int size : {1, 3, 4}) {
    on(Ranks::threads, size, [](Rig& rig) {
      const std::size_t bytes = is_real() ? 1 * mib + 8 : 520;
      std::mt19937_64 own(rig.rank + 1);
      std::mt19937_64 common(0);
      std::vector<std::uint64_t> in(bytes / 8);
      for (std::size_t i = 0; i < in.size(); ++i) {
        in[i] = i % 2 == 0 ? own() : common() ^ (own() & 0x801f801f801f801f);
      }
      std::vector<std::uint64_t> expected(in.size());
      std::vector<std::uint64_t> found(in.size());
      std::byte* data = rig.allocate(bytes);
      for (int index = 0; index < data_type_count * reduce_count; ++index) {
        const auto type = static_cast<DataType>(index / reduce_count);
        const auto op = static_cast<Reduce>(index % reduce_count);
        if (!can_reduce(type, op)) continue;
        const std::size_t count = bytes / size_of(type);
        rig.world.all_reduce({in.data(), count, type}, {expected.data(), count, type}, op);
        rig.copy(in.data(), data, bytes);
        rig.calls().all_reduce({data, count, type}, {data, count, type}, op);
        rig.copy(data, found.data(), bytes);
        EXPECT_TRUE(found == expected) << to_string(op) << " of " << to_string(type);
        rig.run({.count = 1000, .type = type, .op = op, .unaligned = true, .seed = mix(index)});
      }
    });
  }
}

TEST_P(Results, OneRankCanSendAllThroughTheHost) {
  for (const Ranks kind : {Ranks::threads, Ranks::processes}) {
    on(kind, 3, [](Rig& outer) {
      for (const int staging_rank : {0, 2}) {
        Rig rig(outer.world, outer.device, {.host_staging = outer.rank == staging_rank});
        rig.sweep({1000});
      }
    });
  }
}

TEST(CudaResults, BuffersMayExceedFourGibibytes) {
  if (!has_gpu()) GTEST_SKIP() << "there is no GPU, or the build has no CUDA";
  isolated([] {
    on_threads(2, [](const Communicator& world) {
      Rig rig(world, DeviceApi::of(cuda::Device(0)));
      const std::size_t bytes = 4096 * mib + 21;
      std::byte* data = rig.allocate(bytes);
      const std::array places = {std::size_t{0}, 2048 * mib - 8, 4096 * mib - 8, bytes - 8};
      for (const std::size_t at : places) rig.copy(&std::as_const(at), data + at, 8);
      const Output all(data, bytes, DataType::uint8);
      const std::uint64_t mask = 0x0123456789abcdef;
      for (const std::size_t at : places) {
        if (rig.rank == 1) rig.copy(&mask, data + at, 8);
      }
      rig.calls().all_reduce(all, all, Reduce::bit_xor);
      for (const std::size_t at : places) {
        std::uint64_t found = 0;
        rig.copy(data + at, &found, 8);
        EXPECT_EQ(found, at ^ mask);
      }
    });
  });
}

// Two blocks mapped end to end, as in PyTorch's expandable segments. It lasts as long as the
// process.
std::byte* map_virtual_memory(std::size_t block) {
  // CUmemAllocationProp and CUmemAccessDesc, for reading and writing on device 0.
  const std::array<int, 8> properties{1, 0, 1, 0};
  const std::array<int, 3> access{1, 0, 3};
  const std::size_t none = 0;
  std::byte* base = nullptr;
  EXPECT_EQ(call_driver("cuMemAddressReserve", &base, 2 * block, none, none, none), 0);
  for (std::byte* at : {base, base + block}) {
    std::uint64_t handle = 0;
    EXPECT_EQ(call_driver("cuMemCreate", &handle, block, &properties, none), 0);
    EXPECT_EQ(call_driver("cuMemMap", at, block, none, handle, none), 0);
  }
  EXPECT_EQ(call_driver("cuMemSetAccess", base, 2 * block, &access, std::size_t{1}), 0);
  return base;
}

TEST(CudaResults, VirtualAndManagedMemoryWork) {
  if (!has_gpu()) GTEST_SKIP() << "there is no GPU, or the build has no CUDA";
  const Body body = [](const Communicator& world) {
    Rig rig(world, DeviceApi::of(cuda::Device(0)));
    make_context_current();
    std::byte* managed = nullptr;
    const unsigned attach_global = 1;
    ASSERT_EQ(call_driver("cuMemAllocManaged", &managed, 4 * mib, attach_global), 0);
    for (std::byte* memory : {map_virtual_memory(2 * mib), managed}) {
      const Output data(memory, mib, DataType::float32);
      rig.copy(std::vector<float>(mib, static_cast<float>(rig.rank + 1)).data(), memory, 4 * mib);
      rig.calls().all_reduce(data, data);
      EXPECT_TRUE(rig.holds(data, 3));
    }
  };
  isolated([&] { on_threads(2, body); });
  on_processes(2, body);
}

TEST(CudaResults, RanksOnSeveralGpusUsePeerAccessOrTheHost) {
  for (const HostDevice::Traits traits :
       {HostDevice::Traits{}, {.has_peer_access = false}, {.has_ipc = false}}) {
    const auto body = [&](const Communicator& world, bool needs_ipc) {
      Rig rig(world, HostDevice::make({world.rank() / 2, traits.has_peer_access, traits.has_ipc}));
      const Output data = rig.floats(100, 1);
      rig.calls().all_reduce(data, data);
      EXPECT_TRUE(rig.holds(data, 3));
      const bool direct = traits.has_peer_access && (traits.has_ipc || !needs_ipc);
      EXPECT_EQ(rig.stand_in()->launches, direct && rig.rank == 0 ? 1 : 0);
      rig.sweep({100});
    };
    on_threads(3, [&](const Communicator& world) { body(world, false); });
    on_processes(3, [&](const Communicator& world) { body(world, true); });
  }
}

TEST(CudaLowering, OneKernelMovesEachByteOnce) {
  constexpr std::size_t ranks = 8;
  constexpr std::size_t part = 64;
  // In parts, read and written.
  const std::tuple<Collective, bool, std::size_t> rows[] = {
      {Collective::all_reduce, false, 2 * ranks},
      {Collective::reduce, false, ranks + 1},
      {Collective::broadcast, true, ranks},
      {Collective::all_gather, false, ranks + ranks * ranks},
      {Collective::all_gather, true, ranks * ranks},
      {Collective::reduce_scatter, false, ranks * ranks + ranks},
      {Collective::gather, false, 2 * ranks},
      {Collective::scatter, true, 2 * (ranks - 1)},
      {Collective::all_to_all, false, 2 * ranks * ranks},
      {Collective::all_to_all, true, 2 * ranks * (ranks - 1)}};
  const auto device = HostDevice::make({});
  on_threads(ranks, [&](const Communicator& world) {
    Rig rig(world, device);
    for (const auto& [collective, in_place, parts] : rows) {
      rig.run({collective, part, DataType::uint8, Reduce::sum, 3, in_place});
      if (rig.rank == 0) {
        EXPECT_EQ(device->launches.exchange(0), 1) << to_string(collective);
        EXPECT_EQ(device->kernel_bytes.exchange(0), parts * part) << to_string(collective);
      }
    }
  });
}

TEST_P(Order, ACallReturnsBeforeItRunsAndKeepsItsPlace) {
  on_both(3, [](Rig& rig) {
    const auto as_bytes = [](Output floats) { return static_cast<std::byte*>(floats.data); };
    const Output fresh = rig.floats(1000, static_cast<float>(rig.rank + 1));
    const Output stale = rig.floats(1000, -1);
    const Output data = rig.floats(1000, -1);
    const Output result = rig.floats(1000, -1);
    StreamBlocker blocker(rig);
    // The first call may pin memory, for which the driver waits.
    rig.calls().all_reduce(data, data);
    for (int round = 0; round < 2 * rig.size; ++round) {
      rig.copy(stale.data, data.data, 4000);
      rig.world.barrier();
      if (rig.rank == round / 2) blocker.block();
      rig.device->copy(rig.stream, as_bytes(fresh), as_bytes(data), 4000);
      if (round % 2 == 0) {
        rig.calls().all_reduce(data, data);
      } else {
        const cuda::Work work = rig.gpu.after(rig.stream).all_reduce(data, data);
        EXPECT_TRUE(work.wait_for(rig.stream, 60s));
        EXPECT_FALSE(work.test());
      }
      rig.device->copy(rig.stream, as_bytes(data), as_bytes(result), 4000);
      sleep_for(5ms);
      rig.world.barrier();
      blocker.release();
      EXPECT_TRUE(rig.holds(result, 6));
    }
  });
}

// The calls have no wait between them, so that slots and events are reused while streams are
// behind.
TEST_P(Order, EachCallSeesTheResultOfTheOneBefore) {
  on_both(2, [](Rig& rig) {
    const Output data = rig.floats(4, 0);
    const Output sum = rig.floats(4, static_cast<float>(rig.rank));
    const int rounds = 400;
    // Rank 0 adds rank 1's constant 1 to its count, which then goes to rank 1 and back.
    for (int round = 0; round < rounds; ++round) {
      rig.calls().reduce(sum, data, 0);
      rig.calls().broadcast(data, 0);
      rig.calls().broadcast(data, rig.rank == 0 ? sum : data, 1);
    }
    EXPECT_TRUE(rig.holds(data, rounds));
  });
}

TEST_P(Order, MoreSendsMayBeOpenThanASlabHasSlots) {
  on(Ranks::processes, 2, [](Rig& rig) {
    const std::size_t count = 1100;
    const Output data = rig.floats(count, static_cast<float>(rig.rank));
    Batch batch;
    for (std::size_t i = 0; i < count; ++i) {
      const Output one(static_cast<float*>(data.data) + i, 1, data.type);
      rig.rank == 1 ? batch.send(one, 0) : batch.recv(one, 1);
    }
    if (rig.rank == 0) rig.world.barrier();
    const cuda::Work work = rig.gpu.after(rig.stream).run(batch);
    if (rig.rank == 1) rig.world.barrier();
    work.wait(rig.stream);
    EXPECT_TRUE(rig.holds(data, 1));
  });
}

TEST_P(Order, OneThreadCanStartTheCallsOfAllRanks) {
  in_driver_process([] {
    const std::shared_ptr<DeviceApi> device = open();
    std::list<Rig> rigs;
    for (const Communicator& world : init_all(4)) rigs.emplace_back(world, device);
    std::vector<cuda::Communicator> seconds;
    std::vector<Output> buffers;
    std::vector<cuda::Work> works;
    std::atomic<int> callbacks = 0;
    for (Rig& rig : rigs) {
      const Output a = buffers.emplace_back(rig.floats(100, 1));
      const Output b = buffers.emplace_back(rig.floats(100, 16));
      const cuda::Communicator& second = seconds.emplace_back(rig.world, device);
      // Two groups, in opposite orders.
      for (const bool on_first : {rig.rank % 2 == 0, rig.rank % 2 != 0}) {
        for (int repeat = 0; repeat < (on_first ? 3 : 1); ++repeat) {
          const Output data = on_first ? a : b;
          works.push_back((on_first ? rig.gpu : second).after(rig.stream).all_reduce(data, data));
          works.back().then([&](const std::exception_ptr& error) { callbacks += error ? 100 : 1; });
        }
      }
    }
    // Nobody drives them.
    await([&] { return callbacks >= 16; });
    EXPECT_EQ(callbacks, 16);
    for (const cuda::Work& work : works) work.synchronize();
    EXPECT_TRUE(works.back().test());
    for (const Output data : buffers) EXPECT_TRUE(rigs.front().holds(data, 64));
  });
}

TEST_P(Order, TransfersMatchByTagAndSource) {
  on_both(3, [](Rig& rig) {
    const Output a = rig.floats(500, static_cast<float>(10 * rig.rank + 1));
    const Output b = rig.floats(500, static_cast<float>(10 * rig.rank + 2));
    const Output c = rig.floats(500, static_cast<float>(10 * rig.rank + 3));
    const cuda::AsyncCalls async = rig.gpu.after(rig.stream);
    if (rig.rank == 1) {
      const std::array works{async.send(a, 0, 7), async.send(b, 0, 7), async.send(c, 0, 8)};
      EXPECT_FALSE(works[0].wait_for(rig.stream, 0s) || works[0].wait_for(rig.stream, 2ms));
      // A collective does not wait for transfers.
      rig.calls().barrier();
      for (const cuda::Work& work : works) work.wait(rig.stream);
    } else if (rig.rank == 0) {
      rig.calls().barrier();
      int source = -1;
      rig.calls().recv(a, any_source, 8, &source);
      rig.calls().run(Batch().recv(b, 1, 7).recv(c, 1, 7));
      EXPECT_EQ(source, 1);
      EXPECT_TRUE(rig.holds(a, 13) && rig.holds(b, 11) && rig.holds(c, 12));
    } else {
      rig.calls().barrier();
    }

    // Rank 2 sends only after it has heard from rank 1, which waits for rank 0's first receive.
    if (rig.rank == 0) rig.calls().run(Batch().recv(a, 2).recv(b, 1));
    if (rig.rank == 1) rig.calls().send(b, 0), rig.calls().send(a, 2);
    if (rig.rank == 2) rig.calls().recv(c, 1), rig.calls().send(c, 0);
    if (rig.rank == 0) {
      EXPECT_TRUE(rig.holds(a, 11) && rig.holds(b, 12));
    }
  });
}

TEST(CudaOrder, TheDefaultStreamsWork) {
  if (!has_gpu()) GTEST_SKIP() << "there is no GPU, or the build has no CUDA";
  const Body body = [](const Communicator& world) {
    Rig rig(world, DeviceApi::of(cuda::Device(0)));
    const cuda::Communicator gpu(world, 0);
    // The default stream, the legacy one by name, and the one for each thread.
    for (const std::uintptr_t name : {0, 1, 2}) {
      auto* const stream = reinterpret_cast<cuda::Stream>(name);
      const Output data = rig.floats(mib, 1);
      for (int repeat = 0; repeat < 10; ++repeat) gpu.on(stream).all_reduce(data, data);
      gpu.synchronize(stream);
      EXPECT_TRUE(rig.holds(data, 1024));
    }
  };
  isolated([&] { on_threads(2, body); });
  on_processes(2, body);
}

}  // namespace
}  // namespace shoal::test
