// Bad arguments, mismatches, aborts, timeouts, killed ranks and device faults.
#include <thread>

#include "cuda/rig.hpp"

namespace shoal::test {
namespace {

using Failures = OnDevice;
SHOAL_ON_BOTH_DEVICES(Failures);

TEST(CudaFailures, AMissingGpuIsAClearError) {
  isolated([] {
    const Communicator world = init_all(1)[0];
    const int count = cuda::device_count();
    const auto make = [&] { const cuda::Communicator gpu(world, count); };
    EXPECT_TRUE(throws(make, count == 0 ? ErrorCode::unsupported : ErrorCode::invalid_argument,
                       {count == 0 ? "cannot " : "there is no GPU"}));
  });
}

TEST_P(Failures, BadArgumentsChangeNothing) {
  on(Ranks::threads, 2, [](Rig& rig) {
    const Output data = rig.floats(100, 1);
    std::vector<float> host(100);
    const auto refused = [](const std::function<void()>& call, Words words) {
      return throws(call, ErrorCode::invalid_argument, words);
    };
    if (rig.rank == 1) {
      EXPECT_TRUE(refused([&] { rig.calls().all_reduce(host, data); }, {"input is not in", "GPU"}));
      EXPECT_TRUE(refused(
          [&] {
            rig.calls().broadcast({data.data, mib, data.type}, 0);
          },
          {"allocation ends"}));
      EXPECT_TRUE(refused([&] { rig.calls().all_reduce(data, data, Reduce::bit_or); }, {"bit_or"}));
      EXPECT_TRUE(
          refused([&] { rig.gpu.after(rig.stream).run(Batch().send(data, 0).recv(host, 0)); },
                  {"output is not in"}));
    }
    if (is_real() && rig.rank == 0) {
      const int relaxed = 2;
      void* graph = nullptr;
      ASSERT_EQ(call_driver("cuStreamBeginCapture_v2", rig.stream, relaxed), 0);
      EXPECT_TRUE(throws([&] { rig.calls().barrier(); }, ErrorCode::unsupported, {"CUDA graph"}));
      EXPECT_EQ(call_driver("cuStreamEndCapture", rig.stream, &graph), 0);
    }
    rig.calls().all_reduce(data, data);
    EXPECT_TRUE(rig.holds(data, 2));
  });
}

TEST(CudaFailures, TooManyRanksAreRefused) {
  const Communicator world = init_all(detail::gpu::max_kernel_ranks + 1)[0];
  EXPECT_TRUE(throws([&] { const cuda::Communicator gpu(world, HostDevice::make({})); },
                     ErrorCode::unsupported, {"65 ranks", "at most 64"}));
}

TEST_P(Failures, AMismatchIsToldInTheWordsOfTheCpu) {
  using Make = std::function<Call(int rank, Output data)>;
  const auto first = [](Output data, std::size_t count) {
    return Output(data.data, count, data.type);
  };
  static constexpr std::size_t even[] = {5, 5};
  static constexpr std::size_t uneven[] = {5, 6};
  const std::vector<Make> mismatches = {
      [&](int rank, Output data) {
        return Call{Collective::all_reduce, first(data, 10 * rank), first(data, 10 * rank)};
      },
      [&](int rank, Output data) {
        return Call{Collective::all_reduce, data, data, rank == 0 ? Reduce::sum : Reduce::max};
      },
      [&](int rank, Output data) {
        return Call{rank == 0 ? Collective::all_to_all : Collective::all_reduce, data, data};
      },
      [&](int rank, Output data) {
        const Output own(static_cast<float*>(data.data) + 5 * rank, 5 + rank, data.type);
        return Call{.collective = Collective::all_gather_v,
                    .in = own,
                    .out = data,
                    .out_parts = Parts(rank == 0 ? even : uneven)};
      },
      [&](int rank, Output data) {
        return rank == 0 ? Call{.collective = Collective::recv, .out = first(data, 9), .peer = 1}
                         : Call{.collective = Collective::send, .in = data};
      }};
  on_both(2, [&](Rig& rig) {
    const Output data = rig.floats(100, 1);
    std::vector<float> host(100);
    for (const Make& make : mismatches) {
      const cuda::Communicator gpu(rig.world, rig.device);
      const Communicator cpu = rig.world.subgroup({0, 1}, {.name = rig.world.name()});
      std::string expected;
      try {
        cpu.run(make(rig.rank, host));
      } catch (const Error& error) {
        expected = error.what();
      }
      const auto call = [&] { gpu.on(rig.stream).run(make(rig.rank, data)); };
      // On the CPU, a sender may have had nothing to wait for.
      EXPECT_TRUE(throws(call, ErrorCode::mismatch, {rig.rank == 0 ? expected : "rank 0"}));
      EXPECT_TRUE(rig.rank != 0 || !expected.empty());
      EXPECT_TRUE(throws([&] { gpu.on(rig.stream).barrier(); }, ErrorCode::mismatch));
      EXPECT_TRUE(rig.holds(data, 1));
      rig.world.barrier();
    }
  });
}

TEST_P(Failures, AnAbsentRankIsNamed) {
  on_both(3, [](Rig& rig) {
    const Output data = rig.floats(100, 1);
    const auto call_on = [&](const cuda::Communicator& gpu) {
      gpu.on(rig.stream).all_reduce(data, data);
    };
    const cuda::Communicator late(rig.world, rig.device);
    const cuda::Work work =
        rig.rank != 2 ? late.after(rig.stream).all_reduce(data, data) : cuda::Work();
    rig.world.barrier();
    late.set_timeout(50ms);
    if (rig.rank != 2) {
      EXPECT_TRUE(throws([&] { work.wait(rig.stream); }, ErrorCode::timeout,
                         {"all_reduce #1", "waiting for rank 2", "100 x float32"}));
    }
    rig.world.barrier();

    std::optional<cuda::Communicator> leaving(std::in_place, rig.world, rig.device);
    if (rig.rank == 2) {
      leaving.reset();
    } else {
      EXPECT_TRUE(throws([&] { call_on(*leaving); }, ErrorCode::peer_left, {"rank 2 left"}));
    }
    rig.world.barrier();

    if (rig.rank == 2) {
      sleep_for(20ms);
      rig.gpu.abort();
    }
    EXPECT_TRUE(throws([&] { call_on(rig.gpu); }, ErrorCode::aborted, {"rank 2 aborted"}));
    EXPECT_TRUE(rig.holds(data, 1));
  });
}

TEST_P(Failures, DestroyingACommunicatorAbortsItsCalls) {
  on(Ranks::threads, 2, [](Rig& rig) {
    const Output data = rig.floats(100, 1);
    std::optional<cuda::Communicator> gpu(std::in_place, rig.world, rig.device);
    if (rig.rank == 1) {
      std::atomic<int> errors = 0;
      for (int i = 0; i < 3; ++i) {
        gpu->after(rig.stream).all_reduce(data, data).then([&](const std::exception_ptr& error) {
          errors += error ? 1 : 0;
        });
      }
      gpu.reset();
      await([&] { return errors == 3; });
    }
    rig.world.barrier();
    if (rig.rank == 0) {
      EXPECT_TRUE(throws([&] { gpu->on(rig.stream).all_reduce(data, data); }, ErrorCode::aborted,
                         {"rank 1 aborted", "destroying"}));
    }
  });
}

TEST_P(Failures, DestroyingACommunicatorCancelsOnlyItsUnmatchedTransfers) {
  const auto body = [](Rig& rig) {
    const Output data = rig.floats(100, static_cast<float>(rig.rank));
    const Output unused = rig.floats(100, 7);
    std::optional<cuda::Communicator> gpu(std::in_place, rig.world, rig.device);
    if (rig.rank == 2) {
      std::atomic<int> cancelled = 0;
      const auto count = [&](const std::exception_ptr& error) {
        cancelled +=
            error && throws([&] { std::rethrow_exception(error); }, ErrorCode::cancelled) ? 1 : 0;
      };
      gpu->after(rig.stream).recv(unused, 0, 5).then(count);
      gpu->after(rig.stream).recv(unused, 1, 6).then(count);
      gpu.reset();
      await([&] { return cancelled == 2; });
    }
    // Rank 1's receive from rank 2 stays open too.
    const cuda::Work open = rig.rank == 1 ? gpu->after(rig.stream).recv(unused, 2) : cuda::Work();
    rig.world.barrier();
    sleep_for(100ms);
    if (rig.rank == 0) gpu->on(rig.stream).send(data, 1);
    if (rig.rank == 1) gpu->on(rig.stream).recv(data, 0);
    EXPECT_TRUE(rig.holds(data, rig.rank == 2 ? 2 : 0) && rig.holds(unused, 7));
    rig.world.barrier();
  };
  on_both(3, body);
  across_hosts(3, body);
}

// A kernel that came late would break the device, or change what the buffer holds afterwards.
TEST_P(Failures, NoKernelOutlivesAnAbortedCall) {
  on_both(3, [](Rig& rig) {
    const Output zeros = rig.floats(1000, 0);
    for (int round = 0; round < 12; ++round) {
      const cuda::Communicator gpu(rig.world, rig.device);
      const Output in = rig.floats(1000, 1);
      const Output out = rig.floats(1000, 0);
      gpu.on(rig.stream).barrier();
      rig.world.barrier();
      const std::jthread aborter([&] {
        sleep_for(1us * (mix(round) % 1000));
        if (rig.rank == round % rig.size) gpu.abort();
      });
      const auto loop = [&] {
        for (;;) gpu.on(rig.stream).all_reduce(in, out);
      };
      EXPECT_TRUE(throws(loop, ErrorCode::aborted));
      rig.copy(zeros.data, out.data, 4000);
      rig.free(in.data);
      rig.world.barrier();
      rig.drain();
      rig.world.barrier();
      EXPECT_TRUE(rig.holds(out, 0));
    }
  });
}

TEST_P(Failures, SurvivorsNameAKilledRankAndNoStreamStaysStuck) {
  for (const int victim : {0, 2}) {
    for (const bool after_enqueuing : {false, true}) {
      Job(3, [&](const Job::Self& self) {
        const std::shared_ptr<DeviceApi> device = open();
        Rig rig(self.join(), device);
        const Output data = rig.floats(is_real() ? mib : 100, 1);
        StreamBlocker blocker(rig);
        rig.calls().all_reduce(data, data);
        rig.gpu.synchronize(rig.stream);
        if (rig.rank == victim) blocker.block();
        if (after_enqueuing) rig.calls().all_reduce(data, data);
        rig.world.barrier();
        if (rig.rank == victim) self.die();

        const auto go_on = [&] {
          if (!after_enqueuing) rig.calls().all_reduce(data, data);
          rig.gpu.synchronize(rig.stream);
        };
        EXPECT_TRUE(
            throws(go_on, ErrorCode::peer_died, {"all_reduce #2", rank_name(victim) + " died"}));
        Rig survivor(rig.world.shrink(), device);
        const Output fresh = rig.floats(100, 1);
        survivor.gpu.on(rig.stream).all_reduce(fresh, fresh);
        EXPECT_TRUE(rig.holds(fresh, 2));
      }).finish();
    }
  }
}

TEST_P(Failures, AStreamThatNeverArrivesTimesOut) {
  on(Ranks::processes, 2, [](Rig& rig) {
    const cuda::Communicator& gpu = rig.gpu;
    const Output data = rig.floats(100, 1);
    StreamBlocker blocker(rig);
    gpu.on(rig.stream).barrier();
    gpu.synchronize(rig.stream);
    if (rig.rank == 1) blocker.block();
    gpu.on(rig.stream).all_reduce(data, data);
    if (rig.rank == 0) {
      gpu.set_timeout(100ms);
      EXPECT_TRUE(throws([&] { gpu.synchronize(rig.stream); }, ErrorCode::timeout,
                         {"all_reduce #2", "waiting for the stream of rank 1"}));
    }
    rig.world.barrier();
  });
}

TEST_P(Failures, AFaultOnOneRanksDeviceReachesItsPeers) {
  on(Ranks::processes, 2, [](Rig& rig) {
    const Output data = rig.floats(100, 1);
    StreamBlocker blocker(rig);
    rig.calls().all_reduce(data, data);
    if (rig.rank == 1) {
      using detail::gpu::WorkItem;
      blocker.block();
      rig.device->launch(
          rig.stream,
          detail::gpu::KernelArgs{{}, {}, 1, 2, {{16, WorkItem::Kind::copy, 0, 1, 1, true}}, {}});
    }
    rig.calls().all_reduce(data, data);
    blocker.release();
    EXPECT_TRUE(throws([&] { rig.gpu.synchronize(rig.stream); }, ErrorCode::system,
                       {"rank 1 failed", "illegal memory access"}));
    rig.world.barrier();
  });
}

}  // namespace
}  // namespace shoal::test
