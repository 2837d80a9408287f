// Reductions that work in the wider form of base/partials.hpp, a block at a time. The compiler
// vectorises the plain loops. A form `open`s elements, `combine`s two wide values, and `close`s the
// reduction of all ranks.
#if defined(SHOAL_KERNELS_PARTIALS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef SHOAL_KERNELS_PARTIALS_INL
#undef SHOAL_KERNELS_PARTIALS_INL
#else
#define SHOAL_KERNELS_PARTIALS_INL
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "base/float_mode.hpp"
#include "kernels/rows-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace shoal::detail::HWY_NAMESPACE {

template <class T>
struct WideIntegerAverage {
  using Signed = std::conditional_t<sizeof(T) <= 2, std::int32_t,
                                    std::conditional_t<sizeof(T) == 4, std::int64_t, __int128>>;
  // Only the sum of uint16 needs the last bit.
  using Wide = std::conditional_t<std::is_same_v<T, std::uint16_t>, std::uint32_t, Signed>;
  static constexpr std::size_t element_bytes = sizeof(T);

  static void open(const std::byte* from, Wide* to, std::size_t count, int /*ranks*/) {
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): it is a number
    for (std::size_t i = 0; i < count; ++i) to[i] = read<T>(from + i * sizeof(T));
  }

  static HWY_INLINE Wide combine(Wide a, Wide b) { return a + b; }

  static void close(Wide* totals, std::byte* to, std::size_t count, int ranks) {
    // No processor divides vectors of integers, but a float with bits to spare is exact.
    using Exact = std::conditional_t<sizeof(T) == 1, float,
                                     std::conditional_t<sizeof(T) < 8, double, unsigned __int128>>;
    const bool shifts = std::has_single_bit(static_cast<unsigned>(ranks));
    const int bits = std::countr_zero(static_cast<unsigned>(ranks));
    for (std::size_t i = 0; shifts && i < count; ++i) {
      write(static_cast<T>(totals[i] >> bits), to + i * sizeof(T));
    }
    for (std::size_t i = 0; !shifts && i < count; ++i) {
      // For negative x, floor(x / d) is ~(~x / d).
      const Wide flip = std::is_signed_v<T> ? totals[i] >> (8 * sizeof(Wide) - 1) : 0;
      const Exact quotient = static_cast<Exact>(totals[i] ^ flip) / static_cast<Exact>(ranks);
      write(static_cast<T>(static_cast<Signed>(quotient) ^ flip), to + i * sizeof(T));
    }
  }
};

template <class Format, Reduce op>
struct WideFloat {
  using Wide = typename Format::Real;
  static constexpr std::size_t element_bytes = sizeof(typename Format::Bits);

  // Keeps the sum of all ranks finite. It is exact for 16-bit floats, whose last place is at least
  // 2^16 times float32's.
  static Wide scale_for(int ranks) {
    return 1 / static_cast<Wide>(std::bit_ceil(static_cast<unsigned>(ranks)));
  }

  static void open(const std::byte* from, Wide* to, std::size_t count, int ranks) {
    if constexpr (element_bytes == sizeof(Wide)) {
      std::memcpy(to, from, count * sizeof(Wide));
    } else {
      widen_row<Format>(from, to, count);
    }
    const Wide scale = scale_for(ranks);
    for (std::size_t i = 0; op == Reduce::avg && i < count; ++i) to[i] *= scale;
  }

  static HWY_INLINE Wide combine(Wide a, Wide b) { return op == Reduce::prod ? a * b : a + b; }

  static void close(Wide* totals, std::byte* to, std::size_t count, int ranks) {
    const Wide divisor = op == Reduce::avg ? static_cast<Wide>(ranks) * scale_for(ranks) : 1;
    for (std::size_t i = 0; divisor != 1 && i < count; ++i) totals[i] /= divisor;
    if constexpr (std::is_same_v<Wide, float>) {
      narrow_row<Format>(totals, to, count);
    } else {
      constexpr Wide nan = std::numeric_limits<Wide>::quiet_NaN();
      for (std::size_t i = 0; i < count; ++i) {
        write(std::isnan(totals[i]) ? nan : totals[i], to + i * sizeof(Wide));
      }
    }
  }
};

template <class Form>
HWY_NOINLINE void reduce_in_blocks(const PartialReduction& job) {
  using Wide = typename Form::Wide;
  constexpr std::size_t block = 2048 / sizeof(Wide);
  HWY_ALIGN Wide totals[block];
  HWY_ALIGN Wide opened[block];
  const std::size_t elements = job.bytes / Form::element_bytes;
  for (std::size_t first = 0; first < elements; first += block) {
    const std::size_t count = std::min(block, elements - first);
    for (int source = 0; source < job.source_count; ++source) {
      const bool is_partial = job.is_partial != nullptr && job.is_partial[source] != 0;
      const std::byte* from =
          job.sources[source] + first * (is_partial ? sizeof(Wide) : Form::element_bytes);
      if (!is_partial) {
        Form::open(from, source == 0 ? totals : opened, count, job.ranks);
        from = reinterpret_cast<const std::byte*>(opened);
      } else if (source == 0) {
        std::memcpy(totals, from, count * sizeof(Wide));
      }
      for (std::size_t i = 0; source > 0 && i < count; ++i) {
        totals[i] = Form::combine(totals[i], read<Wide>(from + i * sizeof(Wide)));
      }
    }
    if (job.completes) {
      Form::close(totals, job.destination + first * Form::element_bytes, count, job.ranks);
    } else {
      std::memcpy(job.destination + first * sizeof(Wide), totals, count * sizeof(Wide));
    }
  }
}

template <class Form>
void reduce_partials(const PartialReduction& job) {
  const DefaultFloatMode mode;
  reduce_in_blocks<Form>(job);
}

// Even in one step, the sum needs the wider type.
template <class T>
void average_integers(const Reduction& job) {
  if (job.keep != nullptr) std::memcpy(job.keep, job.sources[0], job.bytes);
  reduce_partials<WideIntegerAverage<T>>({job.sources, nullptr, job.source_count, job.destination,
                                          job.bytes, job.divisor, /*completes=*/true});
  if (job.recv_send.to != nullptr) std::memcpy(job.recv_send.to, job.recv_send.from, job.bytes);
}

}  // namespace shoal::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
