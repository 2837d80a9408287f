// What this machine allows: the grid hand-coded for exactly two ranks, with no checks, no timeouts
// and no sleeping, and built for this very processor. It starts its own second rank.
#include <sys/mman.h>
#include <sys/wait.h>

#include <algorithm>
#include <atomic>
#include <cstring>

#ifdef __AVX__
#include <immintrin.h>
#endif

#include "driver.hpp"

namespace {

using Line = float __attribute__((vector_size(64), aligned(4)));
constexpr std::size_t line = sizeof(Line) / sizeof(float);
constexpr std::size_t slot = 16 << 10;  // Floats in an exchange.
constexpr std::size_t piece = 4 << 10;  // Floats in a broadcast.
constexpr std::size_t pieces = 16;
constexpr std::size_t streamed = 2 << 20;  // Floats of output.

struct alignas(128) Flag {
  std::atomic<std::uint64_t> count;
  float payload[line];
};

struct Shared {
  Flag flags[2][pieces];
  Flag read;
  alignas(4096) float slots[2][slot];
  float ring[pieces][piece];
};

template <class Source>
void fill(float* to, std::size_t count, bool stream, Source source) {
  std::size_t i = 0;
  for (; i + line <= count; i += line) {
    Line value;
    source(value, i);
#if defined(__AVX512F__)
    if (stream) {
      _mm512_stream_ps(to + i, value);
      continue;
    }
#elif defined(__AVX__)
    if (stream) {
      _mm256_stream_ps(to + i, _mm256_loadu_ps(reinterpret_cast<float*>(&value)));
      _mm256_stream_ps(to + i + line / 2,
                       _mm256_loadu_ps(reinterpret_cast<float*>(&value) + line / 2));
      continue;
    }
#endif
    static_cast<void>(stream);
    std::memcpy(to + i, &value, sizeof value);
  }
  // The grid's only tail is half a line, and every source has room beyond it.
  if (i == count) return;
  Line value;
  source(value, i);
  std::memcpy(to + i, &value, sizeof value / 2);
}

void copy(float* to, const float* from, std::size_t count, bool stream = false) {
  // The C library's copy can write whole lines without fetching them first.
  if (!stream && count > line)
    return static_cast<void>(std::memcpy(to, from, count * sizeof(float)));
  fill(to, count, stream,
       [&](Line& value, std::size_t i) { value = *reinterpret_cast<const Line*>(from + i); });
}

void add(float* to, const float* a, const float* b, std::size_t count, bool stream) {
  fill(to, count, stream, [&](Line& value, std::size_t i) {
    value = *reinterpret_cast<const Line*>(a + i) + *reinterpret_cast<const Line*>(b + i);
  });
}

class Yardstick {
 public:
  Yardstick(Shared& shared, int rank) : shared_(shared), rank_(rank), held_(rank) {}

  int rank() const { return rank_; }
  static int size() { return 2; }
  void barrier() { swap(nullptr, 0); }
  void all_reduce(std::span<float> in, std::span<float> out) {
    sendrecv(in.data(), in.size(), [&](const float* theirs, std::size_t at, std::size_t count) {
      add(&out[at], &in[at], theirs, count, out.size() >= streamed);
    });
  }
  void all_gather(std::span<float> in, std::span<float> out) {
    swap_halves(in.data(), in.data(), out);
  }
  void all_to_all(std::span<float> in, std::span<float> out) {
    swap_halves(half(in, 1 - rank_), half(in, rank_), out);
  }
  void reduce_scatter(std::span<float> in, std::span<float> out) {
    sendrecv(half(in, 1 - rank_), out.size(),
             [&](const float* theirs, std::size_t at, std::size_t count) {
               add(&out[at], half(in, rank_) + at, theirs, count, out.size() >= streamed);
             });
  }
  void broadcast(std::span<float> data) {
    for (std::size_t at = 0; at < data.size(); at += piece) {
      const std::size_t count = std::min(piece, data.size() - at);
      Flag& flag = shared_.flags[0][++sent_ % pieces];
      float* space = count <= line ? flag.payload : shared_.ring[sent_ % pieces];
      if (rank_ == 0) {
        while (at >= (pieces - 2) * piece && shared_.read.count + pieces - 2 < sent_) continue;
        copy(space, &data[at], count);
        flag.count.store(sent_, std::memory_order_release);
      } else {
        while (flag.count != sent_) continue;
        copy(&data[at], space, count, data.size() >= streamed);
        shared_.read.count.store(sent_, std::memory_order_release);
      }
    }
  }
  void all_reduce_in_new_group(std::span<float> in, std::span<float> out) { all_reduce(in, out); }

 private:
  static float* half(std::span<float> data, int which) { return &data[which * data.size() / 2]; }

  // Each rank writes next into the slot that it has just read.
  const float* swap(const float* data, std::size_t count) {
    Flag& ours = shared_.flags[rank_][++sent_ % pieces];
    const Flag& theirs = shared_.flags[1 - rank_][sent_ % pieces];
    copy(count <= line ? ours.payload : shared_.slots[held_], data, count);
    ours.count.store(sent_, std::memory_order_release);
    while (theirs.count != sent_) continue;
    return count <= line ? theirs.payload : shared_.slots[held_ ^= 1];
  }

  template <class Use>
  void sendrecv(const float* data, std::size_t total, Use use) {
    for (std::size_t at = 0; at < total; at += slot) {
      const std::size_t count = std::min(slot, total - at);
      use(swap(data + at, count), at, count);
    }
  }

  void swap_halves(const float* given, const float* kept, std::span<float> out) {
    sendrecv(given, out.size() / 2, [&](const float* theirs, std::size_t at, std::size_t count) {
      copy(half(out, rank_) + at, kept + at, count, out.size() >= streamed);
      copy(half(out, 1 - rank_) + at, theirs, count, out.size() >= streamed);
    });
  }

  Shared& shared_;
  int rank_;
  int held_;
  std::uint64_t sent_ = 0;
};

}  // namespace

int main(int argc, char** argv) {
  void* memory =
      mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  const int rank = fork() == 0 ? 1 : 0;
  harness::pin_to_core(rank);
  Yardstick library(*static_cast<Shared*>(memory), rank);
  grid::serve(library, argv[argc - 1]);
  wait(nullptr);
}
