// A rank's extra threads, which share the copies and reductions of large calls, since one core
// cannot fill the memory bus.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <thread>
#include <vector>

#include "base/doorbell.hpp"
#include "kernels/kernels.hpp"
#include "settings/settings.hpp"

namespace shoal::detail {

// The caller does every piece that no worker has taken, so it never waits for one that sleeps. Any
// thread may use the pool; while one does, the others work alone.
class WorkerPool {
 public:
  // `threads` includes the caller. The others start on first need.
  WorkerPool(const Kernels& kernels, int threads) : kernels_(kernels), threads_(threads) {}
  ~WorkerPool();

  void set_limit(int threads) { limit_.store(threads, std::memory_order_relaxed); }
  // With no kernel, copies the one source. On return every thread's stores are visible.
  void run(ReduceKernel kernel, const Reduction& job);

 private:
  static constexpr int max_sources = 64;

  int start_workers(int wanted);
  bool take_piece();
  void run_piece(ReduceKernel kernel, Reduction job, std::size_t from, std::size_t bytes) const;
  void serve(int number);

  const Kernels& kernels_;
  std::atomic<int> limit_{Settings::max_threads};
  std::atomic<bool> stopping_{false};
  std::atomic<bool> in_use_{false};
  // These belong to the thread in `run`. A worker reads the last three only while it has a piece.
  int threads_;
  std::vector<std::thread> workers_;
  ReduceKernel kernel_ = nullptr;
  Reduction job_{};
  std::size_t piece_bytes_ = 0;

  std::atomic<int> untaken_{0};
  std::atomic<int> active_workers_{0};
  // Between the counters, so that those that are polled lie on different cache lines.
  std::array<Doorbell, Settings::max_threads> bells_;
  std::atomic<int> unfinished_{0};
};

}  // namespace shoal::detail
