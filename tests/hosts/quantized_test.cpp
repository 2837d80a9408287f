// The all-reduce whose messages between hosts are 8-bit codes.
#include "hosts/quantized.hpp"

#include <fstream>

#include "hosts/cluster.hpp"
#include "support/float_modes.hpp"

namespace shoal::test {
namespace {

constexpr std::array formats{Quantization::int8, Quantization::fp8};
constexpr std::array float_types{DataType::float32, DataType::bfloat16, DataType::float16};

template <class Visit>
void for_each_kind(std::size_t count, Visit visit) {
  std::uint64_t seed = count;
  for (const Quantization format : formats) {
    for (const DataType type : float_types) {
      for (const Reduce op : {Reduce::sum, Reduce::avg}) visit({format, count, type, op, ++seed});
    }
  }
}

std::vector<std::byte> run_checked(const Communicator& group, const QuantizedCase& what,
                                   const Placement& hosts = {}) {
  QuantizedTrial trial(what, group, /*in_place=*/mix(what.seed, group.rank()) % 2 == 0);
  trial.start(group);
  // UCX is used between all ranks, so each counts as a host.
  trial.check(over_ucx() ? Placement() : hosts);
  return trial.result();
}

// A slow link has the shortest chunks, so that small calls take many passes.
void on_hosts(const std::vector<Placement>& placements, const char* rate,
              const std::function<void(const Communicator&, const Placement&)>& body) {
  Cluster::with({.hosts = 1 + std::ranges::max(placements.back())}, [&](const Cluster& cluster) {
    setenv("SHOAL_BANDWIDTH", text("eth0=", rate).c_str(), 1);
    for (const Placement& placement : placements) {
      cluster.run(placement, [&](const Communicator& world) { body(world, placement); });
    }
  });
}

TEST(Quantized, IsWithinItsBoundForAnyCountOnAnyHosts) {
  on_hosts({{0, 1}, {0, 0, 1, 1}, {0, 0, 0, 1}, {0, 1, 2}, {0, 1, 2, 1, 0, 2, 1}, {0, 1, 2, 3, 4}},
           "100Mbit", [](const Communicator& world, const Placement& hosts) {
             for (const std::size_t count : {0, 1, 129, 9001}) {
               for_each_kind(count,
                             [&](const QuantizedCase& what) { run_checked(world, what, hosts); });
             }
           });
}

TEST(Quantized, TakesManyPassesBetweenPlainCalls) {
  on_hosts(
      {{0, 0, 1, 1}, {0, 1, 2, 2}}, "100Mbit",
      [](const Communicator& world, const Placement& hosts) {
        run_checked(world, {Quantization::int8, 700'001}, hosts);
        run_case(world, {.count = 100'003, .floats = Floats::exact});
        run_checked(world, {Quantization::fp8, 600'000, DataType::bfloat16, Reduce::avg}, hosts);
      });
}

// Inside a host, its messages are longer than any that a plain call makes room for.
TEST(Quantized, TakesTheLongChunksOfAFastLink) {
  on_hosts({{0, 0, 1, 2}}, "25Gbit", [](const Communicator& world, const Placement& hosts) {
    run_case(world, {.count = mib / 2, .floats = Floats::exact});
    run_checked(world, {.count = 2 * mib}, hosts);
  });
}

TEST(Quantized, HasTheSameBitsInEveryFormAndFloatModeAndOnAnyLink) {
  const QuantizedCase large{Quantization::fp8, 150'000, DataType::float32, Reduce::avg};
  const Folder folder;
  for (const char* rate : {"100Mbit", "10Gbit"}) {
    on_hosts({{0, 1, 1, 2}}, rate, [&](const Communicator& world, const Placement& hosts) {
      const std::vector<std::byte> result = run_checked(world, large, hosts);
      const std::string bytes(reinterpret_cast<const char*>(result.data()), result.size());
      const std::string path = folder.path(text("rank", world.rank()));
      if (!std::ifstream(path)) std::ofstream(path) << bytes;
      EXPECT_TRUE(read_file(path) == bytes);

      const Communicator forced = world.split(0, 0, {.algorithm = "ring"}).value();
      const Stream stream;
      for_each_kind(4000, [&](const QuantizedCase& what) {
        QuantizedTrial async(what, world);
        QuantizedTrial streamed(what, world, /*in_place=*/true);
        QuantizedTrial in_mode(what, world);
        const Handle handle = async.start(world.async());
        streamed.start(stream.on(forced));
        {
          const InMode mode(every_mode.at((what.seed + world.rank()) % every_mode.size()));
          in_mode.start(world);
        }
        handle.wait();
        stream.synchronize();
        const std::vector<std::byte> expected = run_checked(world, what, hosts);
        EXPECT_TRUE(async.result() == expected);
        EXPECT_TRUE(streamed.result() == expected);
        EXPECT_TRUE(in_mode.result() == expected);
      });
    });
  }
}

TEST(Quantized, IsThePlainAllReduceInOneHostAndInTheReproducibleMode) {
  on_hosts({{0, 0, 0, 1}}, "1Gbit", [](const Communicator& world, const Placement& hosts) {
    for (const Communicator& group : {world.split(hosts[world.rank()], 0).value(),
                                      world.split(0, 0, {.reproducible = true}).value()}) {
      for_each_kind(5000, [&](QuantizedCase what) {
        QuantizedTrial asked(what, group);
        asked.start(group);
        what.format = Quantization::none;
        QuantizedTrial plain(what, group);
        plain.start(group);
        EXPECT_TRUE(asked.result() == plain.result());
      });
    }
  });
}

TEST(Quantized, SendsAByteForEachValueAndFourForEachBlock) {
  for (const Placement& each : {Placement{0, 1}, {0, 0, 1, 1, 1}, {0, 1, 2}}) {
    const int hosts = each.back() + 1;
    Cluster::with({.hosts = hosts}, [&](const Cluster& cluster) {
      cluster.run(each, [](const Communicator& world) {
        std::vector<float> floats(mib);
        std::vector<BFloat16> halves(mib);
        world.all_reduce(floats, floats, Reduce::sum, Quantization::int8);
        world.all_reduce(halves, halves, Reduce::avg, Quantization::fp8);
      });
      // In each call, a value goes to one host from all the others, and comes back.
      const double expected = 2 * 2 * (hosts - 1) * (mib + mib / 32.0);
      EXPECT_NEAR(cluster.bytes_sent() / expected, 1.05, 0.05);
    });
  }
}

TEST(Quantized, RanksThatDisagreeAllGetAMismatch) {
  on_hosts({{0, 0, 1, 1}}, "1Gbit", [](const Communicator& world, const Placement& /*hosts*/) {
    std::vector<float> data(50'000);
    const auto expect_mismatch = [&](int colour, const Options& options, Quantization format,
                                     Words words) {
      const Communicator group = world.split(colour, 0, options).value();
      EXPECT_TRUE(throws([&] { group.all_reduce(data, data, Reduce::sum, format); },
                         ErrorCode::mismatch, words));
      world.barrier();
    };
    const auto odd_on = [&](int rank, Quantization odd) {
      return world.rank() == rank ? odd : Quantization::int8;
    };
    expect_mismatch(0, {}, odd_on(3, Quantization::fp8),
                    {"50000 x float32 (sum, quantised to fp8)", "(sum, quantised to int8)"});
    expect_mismatch(0, {}, odd_on(0, Quantization::none), {"(sum)", "(sum, quantised to int8)"});
    expect_mismatch(0, {.reproducible = world.rank() == 1}, Quantization::int8,
                    {"SHOAL_REPRODUCIBLE"});
    // Also in one host, or the program would fail only once it had two.
    expect_mismatch(world.rank() / 2, {}, formats.at(world.rank() % 2), {"fp8", "int8"});
  });
}

TEST(Quantized, RefusesWhatItCannotQuantise) {
  on_threads(1, [](const Communicator& world) {
    std::vector<float> floats(10);
    std::vector<double> doubles(10);
    std::vector<int> integers(10);
    const auto expect_refusal = [&](const Call& call, Words words) {
      EXPECT_TRUE(throws([&] { world.run(call); }, ErrorCode::invalid_argument, words));
    };
    const auto call = [](Output in, Output out, Reduce op = Reduce::sum,
                         Quantization format = Quantization::int8,
                         Collective collective = Collective::all_reduce) {
      return Call{.collective = collective, .in = in, .out = out, .op = op, .quantization = format};
    };
    expect_refusal(call(doubles, doubles), {"float16, bfloat16 and float32", "is float64"});
    expect_refusal(call(integers, integers), {"is int32"});
    expect_refusal(call(floats, floats, Reduce::max), {"only sum and avg", "is max"});
    expect_refusal(call(floats, std::span(floats).first(9)), {"the output has 9"});
    expect_refusal(call(floats, floats, Reduce::sum, Quantization{3}), {"3 is not a valid"});
    expect_refusal(call(floats, floats, Reduce::sum, Quantization::fp8, Collective::reduce),
                   {"only a plain all_reduce"});
    world.all_reduce(integers, integers, Reduce::max, Quantization::none);
  });
}

}  // namespace
}  // namespace shoal::test
