// No thread's floating-point mode changes the bits of a fused call.
#include <dlfcn.h>

#include <atomic>

#include "fused/cases.hpp"
#include "support/float_modes.hpp"

namespace shoal::test {
namespace {

// Thirds, so that every sum rounds, times a power of two.
Array inexact(DataType type, std::uint64_t seed, std::size_t count, double scale) {
  std::vector<double> thirds = values(seed, count);
  for (double& value : thirds) value *= scale / 3;
  return {type, thirds};
}

TEST(Fusions, HaveTheSameBitsInAnyFloatMode) {
  on_threads(2, [](const Communicator& world) {
    constexpr std::size_t side = 40;
    for (const DataType type : {DataType::float16, DataType::bfloat16, DataType::float32}) {
      for (const double scale : {1.0, type == DataType::float16 ? 0x1p-14 : 0x1p-126}) {
        const Array in = inexact(type, world.rank(), side * side, scale);
        const Array addend = inexact(type, 8, 2 * side * side, scale);
        const Array weight = inexact(type, 9, side * side, 1);
        const auto bytes_in = [&](Mode mode) {
          const Array out(type, 7 * side * side);
          const auto part = [&](std::size_t first, std::size_t count) {
            return out.part(first * side * side, count * side * side);
          };
          const InMode in_mode(mode);
          world.all_gather_add(in.all(), addend.all(), part(0, 2));
          world.all_reduce_add_rms_norm(in.all(), addend.part(0, side * side), weight.part(0, side),
                                        1e-6F, part(2, 1));
          if (has_matmul()) {
            world.matmul_all_reduce({in.all(), weight.all(), side, side, side}, part(3, 1));
            const Input codes(weight.all().data, side * side, DataType::int8);
            const Input scales = addend.part(0, side);
            world.matmul_all_reduce({codes, codes, side, side, side, false, {}, {}, scales},
                                    part(4, 1));
            world.all_gather_matmul({in.all(),
                                     codes,
                                     side,
                                     side,
                                     side,
                                     true,
                                     scales,
                                     {},
                                     {},
                                     weight.part(0, side),
                                     weight.part(1, side)},
                                    part(5, 2));
          }
          EXPECT_TRUE(in_mode.is_intact());
          return out.bytes();
        };
        const std::vector<std::byte> expected = bytes_in(Mode::standard);
        for (const Mode mode : every_mode) {
          EXPECT_TRUE(bytes_in(mode) == expected) << to_string(type) << " in mode " << int(mode);
        }
      }
    }
  });
}

TEST(Fusions, HaveTheSameBitsInAnyFloatModeOfTheOpenMpThreads) {
  NEED_ONEDNN();
  // ThreadSanitizer does not see how OpenMP orders its threads.
  if (sanitized) return;
  void* const openmp = dlopen("libgomp.so.1", RTLD_NOW | RTLD_NOLOAD);
  if (openmp == nullptr) GTEST_SKIP() << "this oneDNN does not use GNU OpenMP";
  using Parallel = void (*)(void (*)(void*), void*, unsigned, unsigned);
  const auto parallel = reinterpret_cast<Parallel>(dlsym(openmp, "GOMP_parallel"));

  constexpr std::size_t side = 256, few = 8;
  const Array left = inexact(DataType::float32, 1, side * side, 0x1p-126);
  const Array right = inexact(DataType::float32, 2, side * side, 1);
  const Input codes(right.all().data, side * side, DataType::int8);
  const auto product = [&] {
    const Array out(DataType::float32, (side + few) * side);
    const Communicator alone = init_all(1).front();
    alone.matmul_all_reduce({left.all(), right.all(), side, side, side}, out.part(0, side * side));
    // These threads run our own kernel.
    Matmul thin{left.part(0, few * side), codes, few, side, side};
    thin.antiquant_scale = right.part(0, side);
    alone.matmul_all_reduce(thin, out.part(side * side, few * side));
    return out.bytes();
  };
  // A thread of its own, whose OpenMP threads end with it.
  in_parallel(1, [&](int /*thread*/) {
    const std::vector<std::byte> expected = product();
    parallel([](void*) { set_control_bits(control_bits() | flush_bits); }, nullptr, 2, 0);
    EXPECT_TRUE(product() == expected);
    std::atomic<int> flushing = 0;
    const auto count = [](void* total) {
      *static_cast<std::atomic<int>*>(total) += (control_bits() & flush_bits) != 0 ? 1 : 0;
    };
    parallel(count, &flushing, 2, 0);
    EXPECT_EQ(flushing, 2);
  });
}

}  // namespace
}  // namespace shoal::test
