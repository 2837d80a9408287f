// The fused calls must give the bits of the CPU's, which tests/fused checks against references.
#include <cstring>
#include <random>

#include "cuda/rig.hpp"

namespace shoal::test {
namespace {

using Fused = OnDevice;
SHOAL_ON_BOTH_DEVICES(Fused);

// The same bytes on the host and on the device, for one call on each.
class MirroredBuffers {
 public:
  MirroredBuffers(Rig& rig, DataType type, std::size_t count, std::uint64_t seed)
      : rig_(rig), type_(type), host_(count * size_of(type) + 2 * margin) {
    std::mt19937_64 random(mix(seed, rig.rank));
    start_ = margin - (mix(seed, rig.rank, 1) % 4 == 0 ? 1 : 0);
    for (std::byte& each : host_) each = static_cast<std::byte>(random());
    // Any bits would make most norms NaN.
    std::normal_distribution<float> normal;
    for (std::size_t i = 0; is_float(type) && type != DataType::float64 && i < count; ++i) {
      store(normal(random), &host_[start_ + i * size_of(type)]);
    }
    const bool is_pooled = mix(seed, rig.rank, 2) % 4 == 0;
    device_ = rig.allocate(host_.size(), is_pooled ? Allocator::pool : Allocator::shoal);
    rig.copy(host_.data(), device_, host_.size());
  }

  // `call` gets the communicator's calls, and a function from an offset and a count to a buffer.
  template <class MakeCall>
  void compare(const std::string& note, MakeCall call) {
    const auto buffers_at = [&](std::byte* base) {
      return [=, this](std::size_t offset, std::size_t count) {
        return Output(base + start_ + offset * size_of(type_), count, type_);
      };
    };
    const std::vector<std::byte> before = host_;
    call(rig_.world, buffers_at(host_.data()));
    call(rig_.calls(), buffers_at(device_));
    std::vector<std::byte> found(host_.size());
    rig_.copy(device_, found.data(), found.size());
    EXPECT_TRUE(found == host_) << note << " of " << to_string(type_) << " on rank " << rig_.rank;
    EXPECT_TRUE(before != host_ || host_.size() < 200) << note;
  }

 private:
  static constexpr std::size_t margin = 64;

  void store(float value, std::byte* to) const {
    const Float16 half(value);
    const BFloat16 bfloat(value);
    if (type_ == DataType::float32) std::memcpy(to, &value, 4);
    if (type_ == DataType::float16) std::memcpy(to, &half, 2);
    if (type_ == DataType::bfloat16) std::memcpy(to, &bfloat, 2);
  }

  Rig& rig_;
  DataType type_;
  std::vector<std::byte> host_;
  std::size_t start_;
  std::byte* device_;
};

// The rank and the seed choose where each buffer lies.
void check_gather_add(Rig& rig, DataType type, std::size_t part, std::uint64_t seed) {
  const std::size_t whole = part * rig.size;
  const std::size_t way = (seed + rig.rank) % 4;
  MirroredBuffers(rig, type, 4 * whole, seed)
      .compare("way " + std::to_string(way), [&](const auto& calls, auto at) {
        const std::size_t own = (way == 2 ? 3 * whole : 0) + rig.rank * part;
        calls.all_gather_add(at(own, part), at(way == 3 ? 2 * whole : whole, whole),
                             at(2 * whole, whole),
                             way == 1 || way == 2 ? at(3 * whole, whole) : Output());
      });
}

void check_norm(Rig& rig, DataType type, std::size_t rows, std::size_t length, std::uint64_t seed) {
  const std::size_t count = rows * length;
  // The positions of the output and the sum, where the input is at 0 and the residual at 1.
  constexpr std::pair<int, int> places[] = {{2, 3}, {2, -1}, {0, 1}, {1, 0}, {0, -1}, {1, -1}};
  const std::size_t way = (seed + rig.rank) % std::size(places);
  MirroredBuffers(rig, type, 4 * count + length, seed)
      .compare("way " + std::to_string(way), [&](const auto& calls, auto at) {
        const auto [out, sum] = places[way];
        calls.all_reduce_add_rms_norm(at(0, count), at(count, count), at(4 * count, length),
                                      1e-3F * (1 + rig.rank), at(out * count, count),
                                      sum < 0 ? Output() : at(sum * count, count));
      });
}

TEST_P(Fused, EveryTypeIsAddedWithTheBitsOfTheCpu) {
  on_both(3, [](Rig& rig) {
    std::uint64_t seed = 0;
    for (int type = 0; type < data_type_count; ++type) {
      for (const std::size_t part : {0, 1, 48, 4099})
        check_gather_add(rig, DataType(type), part, ++seed);
    }
    check_norm(rig, DataType::bfloat16, 2, 72, ++seed);
  });
  on(Ranks::threads, 8, [](Rig& rig) { check_gather_add(rig, DataType::float16, 64, 3); });
}

TEST_P(Fused, NormsHaveTheBitsOfTheCpu) {
  // Rows below and above the accumulators and a block's packs, and more ranks than it takes at
  // once.
  on(Ranks::threads, 5, [](Rig& rig) {
    std::uint64_t seed = 0;
    for (const DataType type : {DataType::float16, DataType::bfloat16, DataType::float32}) {
      for (const std::size_t length : {5, 2112}) check_norm(rig, type, 2, length, ++seed);
    }
    check_norm(rig, DataType::float32, 0, 8, ++seed);
  });
  on(Ranks::processes, 2, [](Rig& rig) {
    for (const std::uint64_t seed : {0, 2, 4}) check_norm(rig, DataType::float32, 3, 132, seed);
    // More rows than there are blocks.
    if (is_real()) check_norm(rig, DataType::bfloat16, 70'000, 128, 1);
  });
}

TEST_P(Fused, TheyAlsoRunThroughTheHost) {
  const auto check = [](Rig& rig) {
    for (std::uint64_t seed = 0; seed < 6; ++seed) {
      check_gather_add(rig, DataType::float16, 100, seed);
      check_norm(rig, DataType::float32, 3, 70, seed);
    }
  };
  on(Ranks::threads, 2, [&](Rig& outer) {
    Rig rig(outer.world, outer.device, {.host_staging = outer.rank == 1});
    check(rig);
  });
  across_hosts(2, check);
}

TEST_P(Fused, BadCallsAreRefusedAndAPlainCallIsAMismatch) {
  on(Ranks::threads, 2, [](Rig& rig) {
    const Output part = rig.floats(4, 1);
    const Output whole = rig.floats(8, 1);
    const std::vector<float> host(8);
    EXPECT_TRUE(throws([&] { rig.calls().all_gather_add(part, host, whole); },
                       ErrorCode::invalid_argument, {"addend is not in", "GPU"}));
    EXPECT_TRUE(throws(
        [&] {
          rig.calls().all_gather_matmul({part, part, 2, 2, 2}, whole);
        },
        ErrorCode::unsupported, {"only on the CPU"}));
    const auto differ = [&] {
      rig.rank == 0 ? rig.calls().all_gather(part, whole)
                    : rig.calls().all_gather_add(part, whole, whole);
    };
    EXPECT_TRUE(throws(differ, ErrorCode::mismatch, {"fused with add"}));
    EXPECT_TRUE(rig.holds(whole, 1));
  });
}

}  // namespace
}  // namespace shoal::test
