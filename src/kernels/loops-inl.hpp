// The loops over memory. A reduction makes one pass, however many sources it has.
#if defined(SHOAL_KERNELS_LOOPS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef SHOAL_KERNELS_LOOPS_INL
#undef SHOAL_KERNELS_LOOPS_INL
#else
#define SHOAL_KERNELS_LOOPS_INL
#endif

#include <hwy/highway.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "base/processor.hpp"
#include "kernels/kernels.hpp"
#include "kernels/operators-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace shoal::detail::HWY_NAMESPACE {

using Whole = hn::ScalableTag<std::uint8_t>;
using Tail = hn::Full128<std::uint8_t>;

inline constexpr std::size_t line_bytes = 64;
inline constexpr std::size_t piece_bytes = 16;
inline constexpr std::size_t vector_bytes = hn::MaxLanes(Whole());
inline constexpr std::size_t block_bytes = 4 * vector_bytes;
// Below this, stores that straddle cache lines cost less than the steps that would align them.
inline constexpr std::size_t aligned_from_bytes = 1024;

// Visits the whole blocks of a range, in one or in three interleaved runs. A processor prefetches
// only so far ahead in one run, and between cache domains three move up to twice as many bytes a
// second. Thirds seldom fall in the same cache sets, as halves and quarters would.
class BlockOrder {
 public:
  BlockOrder(std::size_t from, std::size_t to, bool interleaves) : at_(from) {
    const std::size_t blocks = (to - from) / block_bytes;
    const bool thirds = interleaves && to - from >= min_interleaved_bytes;
    left_ = thirds ? blocks / 3 * 3 : blocks;
    run_ = (thirds ? blocks / 3 : blocks) * block_bytes;
    end_ = from + left_ * block_bytes;
    back_ = end_ - from - block_bytes;
  }

  bool has_more() const { return left_ != 0; }
  std::size_t at() const { return at_; }
  std::size_t end() const { return end_; }
  void next() {
    --left_;
    at_ += run_;
    if (at_ >= end_) at_ -= back_;
  }

 private:
  std::size_t at_;
  std::size_t left_;
  std::size_t run_;
  std::size_t end_;
  std::size_t back_;  // From past the last run to the next block of the first.
};

HWY_INLINE std::size_t bytes_to_next_line(const std::byte* at) {
  return -reinterpret_cast<std::uintptr_t>(at) % line_bytes;
}

template <class T>
HWY_INLINE T read(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <class T>
HWY_INLINE void write(T value, std::byte* to) {
  std::memcpy(to, &value, sizeof(T));
}

HWY_INLINE hn::Vec<Whole> load(const std::byte* from) {
  return hn::LoadU(Whole(), reinterpret_cast<const std::uint8_t*>(from));
}

// An operator's `open` of a whole vector in memory.
template <class Op>
HWY_INLINE auto open_at(const std::byte* from) {
  if constexpr (requires { Op::open_at(from); }) {
    return Op::open_at(from);
  } else {
    return Op::open(load(from));
  }
}

template <class V>
HWY_INLINE void store(V v, std::byte* to) {
  const auto bytes = as<std::uint8_t>(v);
  hn::StoreU(bytes, hn::DFromV<decltype(bytes)>(), reinterpret_cast<std::uint8_t*>(to));
}

// Streaming needs `to` aligned to a vector.
template <class V>
HWY_INLINE void store_block(V a, V b, V c, V d, std::byte* to, bool streamed) {
  if (streamed) {
    auto* aligned = reinterpret_cast<std::uint8_t*>(to);
    hn::Stream(as<std::uint8_t>(a), Whole(), aligned);
    hn::Stream(as<std::uint8_t>(b), Whole(), aligned + vector_bytes);
    hn::Stream(as<std::uint8_t>(c), Whole(), aligned + 2 * vector_bytes);
    hn::Stream(as<std::uint8_t>(d), Whole(), aligned + 3 * vector_bytes);
  } else {
    store(a, to);
    store(b, to + vector_bytes);
    store(c, to + 2 * vector_bytes);
    store(d, to + 3 * vector_bytes);
  }
}

HWY_INLINE void copy_block(const std::byte* from, std::byte* to, bool streamed) {
  store_block(load(from), load(from + vector_bytes), load(from + 2 * vector_bytes),
              load(from + 3 * vector_bytes), to, streamed);
}

// What a streamed loop reads is not in cache, and the processor looks ahead only within a page.
HWY_INLINE void prefetch_next_page(const std::byte* from, std::size_t at, std::size_t bytes) {
  constexpr std::size_t page_bytes = 4096;
  if (at + page_bytes + block_bytes > bytes) return;
  for (std::size_t line = 0; line < block_bytes; line += line_bytes) {
    __builtin_prefetch(from + at + page_bytes + line, /*rw=*/0, /*locality=*/2);
  }
}

// Loads 16, 8, 4, 2 or 1 bytes. Masks would take fewer steps, but a masked access may still
// fetch the next cache line, which another core is often about to write.
HWY_INLINE hn::Vec<Tail> load_tail(const std::byte* from, std::size_t bytes) {
  if (bytes == piece_bytes) return hn::LoadU(Tail(), reinterpret_cast<const std::uint8_t*>(from));
  const std::uint64_t word = bytes == 8   ? read<std::uint64_t>(from)
                             : bytes == 4 ? read<std::uint32_t>(from)
                             : bytes == 2 ? read<std::uint16_t>(from)
                                          : read<std::uint8_t>(from);
  return as<std::uint8_t>(hn::Set(hn::Full128<std::uint64_t>(), word));
}

template <class V>
HWY_INLINE void store_tail(V v, std::byte* to, std::size_t bytes) {
  if (bytes == piece_bytes) return store(v, to);
  const std::uint64_t word = hn::GetLane(as<std::uint64_t>(v));
  if (bytes == 8) return write<std::uint64_t>(word, to);
  if (bytes == 4) return write<std::uint32_t>(word, to);
  if (bytes == 2) return write<std::uint16_t>(word, to);
  write<std::uint8_t>(word, to);
}

// Reduces the bytes from `at` to `end`, in whole vectors and then in ever smaller loads.
template <class Op>
HWY_NOINLINE void reduce_short(const Reduction& job, std::size_t at, std::size_t end) {
  const std::size_t start = at;
  if (job.keep != nullptr) std::memcpy(job.keep + at, job.sources[0] + at, end - at);
  for (; end - at >= vector_bytes; at += vector_bytes) {
    auto total = open_at<Op>(job.sources[0] + at);
    for (int source = 1; source < job.source_count; ++source) {
      total = Op::combine(total, open_at<Op>(job.sources[source] + at));
    }
    store(Op::close(total, job.divisor), job.destination + at);
  }
  while (at < end) {
    std::size_t bytes = piece_bytes;
    while (bytes > end - at) bytes /= 2;
    auto total = Op::open(load_tail(job.sources[0] + at, bytes));
    for (int source = 1; source < job.source_count; ++source) {
      total = Op::combine(total, Op::open(load_tail(job.sources[source] + at, bytes)));
    }
    store_tail(Op::close(total, job.divisor), job.destination + at, bytes);
    at += bytes;
  }
  if (job.recv_send.to != nullptr)
    std::memcpy(job.recv_send.to + start, job.recv_send.from + start, end - start);
}

template <class Op>
HWY_NOINLINE void reduce_long(const Reduction& job) {
  // In locals, since the compiler must assume that a store of bytes changes `job`.
  const auto [sources, source_count, destination, bytes, divisor, stores, recv_send, keep] = job;
  const std::size_t head = bytes_to_next_line(destination);
  const bool aligns = bytes >= aligned_from_bytes && head % Op::element_bytes == 0;
  const bool streamed = aligns && stores == Stores::streamed;
  const bool keep_streamed = streamed && bytes_to_next_line(keep) == head;
  const std::size_t start = aligns ? head : 0;
  if (start > 0) reduce_short<Op>(job, 0, start);

  // Streamed stores must complete one page at a time, and many sources are many runs already.
  BlockOrder order(start, bytes, !streamed && source_count <= 2);
  for (; order.has_more(); order.next()) {
    const std::size_t at = order.at();
    const std::byte* from = sources[0] + at;
    if (keep != nullptr) copy_block(from, keep + at, keep_streamed);
    auto a = open_at<Op>(from);
    auto b = open_at<Op>(from + vector_bytes);
    auto c = open_at<Op>(from + 2 * vector_bytes);
    auto d = open_at<Op>(from + 3 * vector_bytes);
    for (int source = 1; source < source_count; ++source) {
      from = sources[source] + at;
      a = Op::combine(a, open_at<Op>(from));
      b = Op::combine(b, open_at<Op>(from + vector_bytes));
      c = Op::combine(c, open_at<Op>(from + 2 * vector_bytes));
      d = Op::combine(d, open_at<Op>(from + 3 * vector_bytes));
    }
    const auto [e, f, g, h] = std::array{Op::close(a, divisor), Op::close(b, divisor),
                                         Op::close(c, divisor), Op::close(d, divisor)};
    store_block(e, f, g, h, destination + at, streamed);
    if (recv_send.to != nullptr && recv_send.from == destination) {
      store_block(e, f, g, h, recv_send.to + at, /*streamed=*/false);
    } else if (recv_send.to != nullptr) {
      copy_block(recv_send.from + at, recv_send.to + at, /*streamed=*/false);
      if (streamed) prefetch_next_page(recv_send.from, at, bytes);
    }
    if (!streamed) continue;
    for (int source = 0; source < source_count; ++source) {
      if (sources[source] != recv_send.to) prefetch_next_page(sources[source], at, bytes);
    }
  }
  if (order.end() < bytes) reduce_short<Op>(job, order.end(), bytes);
}

// Two functions, so that short calls do not pay for the long loop's set-up.
template <class Op>
void reduce(const Reduction& job) {
  if (job.bytes < block_bytes) return reduce_short<Op>(job, 0, job.bytes);
  reduce_long<Op>(job);
}

HWY_NOINLINE inline void copy_streamed(const std::byte* from, std::byte* to, std::size_t bytes) {
  std::size_t at = bytes_to_next_line(to);
  std::memcpy(to, from, at);
  for (; bytes - at >= block_bytes; at += block_bytes) {
    copy_block(from + at, to + at, /*streamed=*/true);
    prefetch_next_page(from, at, bytes);
  }
  std::memcpy(to + at, from + at, bytes - at);
}

HWY_NOINLINE inline void copy_interleaved(const std::byte* from, std::byte* to, std::size_t bytes) {
  const std::size_t start = bytes_to_next_line(to);
  std::memcpy(to, from, start);
  BlockOrder order(start, bytes, /*interleaves=*/true);
  for (; order.has_more(); order.next()) {
    copy_block(from + order.at(), to + order.at(), /*streamed=*/false);
  }
  std::memcpy(to + order.end(), from + order.end(), bytes - order.end());
}

// The C library's copy is already tuned for each processor, but cannot be asked to stream, and is
// slow to or from lines that another cache domain holds.
inline void copy(const std::byte* from, std::byte* to, std::size_t bytes, Stores stores) {
  if (stores == Stores::streamed && bytes >= aligned_from_bytes) {
    copy_streamed(from, to, bytes);
  } else if (bytes >= min_interleaved_bytes && has_cache_domains()) {
    copy_interleaved(from, to, bytes);
  } else if (bytes > 0) {
    std::memcpy(to, from, bytes);
  }
}

}  // namespace shoal::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
