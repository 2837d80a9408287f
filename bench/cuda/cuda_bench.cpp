// Times ranks that share GPU 0, beside a device copy of the bytes that must move.
//
//   cuda_bench N                  N threads
//   shoal run -n N cuda_bench     N processes
#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "shoal/cuda.hpp"
#include "shoal/shoal.hpp"

namespace {

using shoal::Collective;
using shoal::DataType;
using Clock = std::chrono::steady_clock;

constexpr std::size_t kib = 1 << 10;
constexpr std::size_t mib = 1 << 20;
constexpr std::size_t largest = 64 * mib;
constexpr int samples = 9;

void check(cudaError_t result) {
  if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
}

using Memory = std::shared_ptr<char>;

// Other processes use Shoal's memory in place. That of a stream's pool they get through copies.
Memory allocate(std::size_t bytes, cudaStream_t pool = nullptr) {
  if (pool == nullptr) {
    const shoal::cuda::Device device(0);
    return {static_cast<char*>(device.allocate(bytes)),
            [device](char* memory) { device.deallocate(memory); }};
  }
  void* memory = nullptr;
  check(cudaMallocAsync(&memory, bytes, pool));
  return {static_cast<char*>(memory), cudaFree};
}

enum class Variant {
  back_to_back,
  one_by_one,
  async,
  own_kernels,
  new_buffers,
  pool,
  unaligned,
  host,
  fused_add
};

struct Cell {
  Collective collective;
  std::size_t bytes;  // Of a rank's larger buffer.
  Variant variant = Variant::back_to_back;
  DataType type = DataType::float32;
};

constexpr std::array variant_names = {"back to back", "one by one",   "asynchronous",
                                      "own kernels",  "new buffers",  "pool memory",
                                      "unaligned",    "through host", "fused add"};

// Small enough that sums of eight are exact in every type.
int value_of(int rank, std::size_t position) {
  return static_cast<int>((position * 2654435761U >> 9) + 5 * static_cast<std::size_t>(rank)) & 15;
}

template <class T>
T from_int(int value) {
  return static_cast<T>(static_cast<float>(value));
}

class Bench {
 public:
  explicit Bench(const shoal::Communicator& world)
      : world_(world),
        rank_(world.rank()),
        size_(world.size()),
        gpu_(world, 0),
        through_host_(world, 0, {.host_staging = true}),
        alone_(world.subgroup({rank_}), 0),
        scratch_(allocate(rank_ == 0 ? 2 * size_ * largest : 4 * kib)) {
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
  }
  ~Bench() { cudaStreamDestroy(stream_); }

  template <class T>
  void measure(Cell cell) {
    cell.type = shoal::data_type_of<T>();
    const std::size_t count = cell.bytes / sizeof(T);
    in_count_ = cell.collective == Collective::all_gather ? count / size_ : count;
    out_count_ = cell.collective == Collective::reduce_scatter ? count / size_ : count;
    std::vector<T> values(in_count_);
    for (std::size_t i = 0; i < in_count_; ++i) values[i] = from_int<T>(value_of(rank_, i));

    const bool is_slow = cell.variant == Variant::own_kernels || cell.variant == Variant::host;
    const int calls = cell.variant == Variant::new_buffers ? 1
                      : is_slow                            ? 5
                      : cell.bytes > mib                   ? 40
                                                           : 200;
    if (cell.variant == Variant::fused_add) make_addend<T>();
    const std::size_t moved = bytes_that_must_move(cell);
    std::vector<double> times;
    std::vector<double> limits;
    // The first sample warms up.
    for (int sample = 0; sample <= samples; ++sample) {
      if (sample == 0 || cell.variant == Variant::new_buffers) make_buffers(cell, values.data());
      const double time = slowest_mean(calls, [&] { call(cell); });
      const double limit = slowest_mean(40, [&] {
        if (rank_ != 0) return;
        check(cudaMemcpyAsync(scratch_.get() + size_ * largest, scratch_.get(), moved / 2,
                              cudaMemcpyDeviceToDevice, stream_));
      });
      if (sample == 0) continue;
      times.push_back(time);
      limits.push_back(limit);
    }
    verify<T>(cell);
    if (rank_ == 0) report(cell, times, limits);
  }

 private:
  // Every input is read once, and every output written once.
  std::size_t bytes_that_must_move(const Cell& cell) const {
    const std::size_t readers = cell.collective == Collective::broadcast ? 1 : size_;
    const std::size_t wholes = cell.variant == Variant::fused_add ? 2 * size_ : size_;
    return (readers * in_count_ + wholes * out_count_) * size_of(cell.type);
  }

  template <class T>
  void make_addend() {
    std::vector<T> values(out_count_);
    for (std::size_t i = 0; i < out_count_; ++i) values[i] = from_int<T>(value_of(rank_, i));
    addend_ = allocate(out_count_ * sizeof(T));
    check(cudaMemcpyAsync(addend_.get(), values.data(), out_count_ * sizeof(T),
                          cudaMemcpyHostToDevice, stream_));
    check(cudaStreamSynchronize(stream_));
  }

  void make_buffers(const Cell& cell, const void* values) {
    const std::size_t element = size_of(cell.type);
    const std::size_t offset = cell.variant == Variant::unaligned ? element : 0;
    for (Memory* buffer : {&in_, &out_}) {
      *buffer = nullptr;
      const Memory whole =
          allocate(cell.bytes + offset, cell.variant == Variant::pool ? stream_ : nullptr);
      *buffer = {whole, whole.get() + offset};
    }
    check(cudaMemcpyAsync(in_.get(), values, in_count_ * element, cudaMemcpyHostToDevice, stream_));
    check(cudaMemsetAsync(out_.get(), 0xff, out_count_ * element, stream_));
    check(cudaStreamSynchronize(stream_));
  }

  void call(const Cell& cell) const {
    const shoal::Call call{
        cell.collective, {in_.get(), in_count_, cell.type}, {out_.get(), out_count_, cell.type}};
    if (cell.variant == Variant::own_kernels) {
      const shoal::Output own(scratch_.get(), kib, DataType::float32);
      alone_.on(stream_).all_reduce(own, own);
    }
    if (cell.variant == Variant::fused_add) {
      return gpu_.on(stream_).all_gather_add(call.in, {addend_.get(), out_count_, cell.type},
                                             call.out);
    }
    if (cell.variant == Variant::async) return gpu_.after(stream_).run(call).wait(stream_);
    (cell.variant == Variant::host ? through_host_ : gpu_).on(stream_).run(call);
    if (cell.variant == Variant::one_by_one) gpu_.synchronize(stream_);
  }

  // In microseconds, until the GPU has finished.
  double slowest_mean(int calls, const std::function<void()>& action) const {
    world_.barrier();
    const Clock::time_point start = Clock::now();
    for (int i = 0; i < calls; ++i) action();
    gpu_.synchronize(stream_);
    std::array mean{std::chrono::duration<double, std::micro>(Clock::now() - start).count() /
                    calls};
    world_.all_reduce(mean, mean, shoal::Reduce::max);
    return mean[0];
  }

  int expected(const Cell& cell, std::size_t position) const {
    const std::size_t part = cell.bytes / size_of(cell.type) / size_;
    const auto sender = static_cast<int>(position / part);
    switch (cell.collective) {
      case Collective::broadcast: return value_of(0, position);
      case Collective::all_gather:
        return value_of(sender, position % part) +
               (cell.variant == Variant::fused_add ? value_of(rank_, position) : 0);
      case Collective::all_to_all: return value_of(sender, rank_ * part + position % part);
      case Collective::reduce_scatter: position += rank_ * part; break;
      default: break;
    }
    int sum = 0;
    for (int rank = 0; rank < size_; ++rank) sum += value_of(rank, position);
    return sum;
  }

  template <class T>
  void verify(const Cell& cell) const {
    std::vector<T> found(out_count_);
    check(cudaMemcpy(found.data(), out_.get(), out_count_ * sizeof(T), cudaMemcpyDeviceToHost));
    for (std::size_t i = 0; i < out_count_; ++i) {
      if (static_cast<float>(found[i]) == static_cast<float>(expected(cell, i))) continue;
      throw std::runtime_error(std::string(to_string(cell.collective)) + " is wrong at element " +
                               std::to_string(i));
    }
  }

  static void report(const Cell& cell, std::vector<double>& times, std::vector<double>& limits) {
    std::sort(times.begin(), times.end());
    std::sort(limits.begin(), limits.end());
    const double time = times[samples / 2];
    const double limit = limits[samples / 2];
    std::printf("%-14s %-8s %8zu %-12s %8.1f %8.1f %8.1f %7.1f %4.0f%%\n",
                std::string(to_string(cell.collective)).c_str(),
                std::string(to_string(cell.type)).c_str(), cell.bytes,
                variant_names.at(static_cast<int>(cell.variant)), time, times.front(), times.back(),
                limit, 100 * limit / time);
    std::fflush(stdout);
  }

  shoal::Communicator world_;
  int rank_;
  int size_;
  shoal::cuda::Communicator gpu_;
  shoal::cuda::Communicator through_host_;
  shoal::cuda::Communicator alone_;
  Memory scratch_;
  cudaStream_t stream_ = nullptr;
  Memory in_;
  Memory out_;
  Memory addend_;
  std::size_t in_count_ = 0;
  std::size_t out_count_ = 0;
};

void run(const shoal::Communicator& world, const char* kind) {
  if (8 % world.size() != 0) throw std::runtime_error("the ranks must be 1, 2, 4 or 8");
  Bench bench(world);
  if (world.rank() == 0) {
    cudaDeviceProp gpu{};
    check(cudaGetDeviceProperties(&gpu, 0));
    std::printf("%d %s on one %s, microseconds\n%-14s %-8s %8s %-12s %8s %8s %8s %7s %5s\n",
                world.size(), kind, gpu.name, "call", "type", "bytes", "way", "median", "least",
                "most", "copy", "ratio");
  }
  for (const Collective collective :
       {Collective::all_reduce, Collective::all_gather, Collective::reduce_scatter,
        Collective::all_to_all, Collective::broadcast}) {
    for (const std::size_t bytes : {std::size_t{64}, 4 * kib, 64 * kib, mib, 16 * mib, largest}) {
      bench.measure<float>({collective, bytes});
    }
  }
  for (const Variant variant :
       {Variant::one_by_one, Variant::async, Variant::own_kernels, Variant::new_buffers,
        Variant::pool, Variant::unaligned, Variant::host}) {
    for (const std::size_t bytes : {4 * kib, largest}) {
      bench.measure<float>({Collective::all_reduce, bytes, variant});
    }
  }
  bench.measure<float>({Collective::all_gather, largest, Variant::fused_add});
  bench.measure<shoal::Float16>({Collective::all_gather, largest, Variant::fused_add});
  bench.measure<shoal::BFloat16>({Collective::all_reduce, largest});
  bench.measure<std::int8_t>({Collective::all_reduce, largest});
}

}  // namespace

int main(int argc, char** argv) {
  const auto or_exit = [](const std::function<void()>& action) {
    try {
      action();
    } catch (const std::exception& error) {
      std::fprintf(stderr, "cuda_bench: %s\n", error.what());
      std::_Exit(1);
    }
  };
  or_exit([&] {
    if (argc < 2) return run(shoal::init(), "processes");
    std::vector<std::jthread> threads;
    for (const shoal::Communicator& world : shoal::init_all(std::atoi(argv[1]))) {
      threads.emplace_back(or_exit, [world] { run(world, "threads"); });
    }
  });
}
