#include "engine/execute/worker_pool.hpp"

#include <algorithm>

#include "base/limits.hpp"
#include "base/processor.hpp"
#include "support/thread.hpp"

namespace shoal::detail {
namespace {

// Below this, handing a piece over costs about as much as doing it.
constexpr std::size_t min_piece_bytes = 16 << 10;
// Longer than the gaps within a call, so that a call wakes each worker only once.
constexpr std::chrono::microseconds max_spinning(200);

// Spins at first, and then lets a thread that shares this core run.
void pause_after(int polls) { polls < 256 ? relax_cpu() : std::this_thread::yield(); }

}  // namespace

WorkerPool::~WorkerPool() {
  const NoCancellation no_cancellation;
  stopping_ = true;
  for (Doorbell& bell : bells_) bell.fence_and_ring();
  for (std::thread& worker : workers_) worker.join();
}

void WorkerPool::run(ReduceKernel kernel, const Reduction& job) {
  const auto max_pieces =
      static_cast<int>(std::min<std::size_t>(job.bytes / min_piece_bytes, Settings::max_threads));
  const int wanted = std::min(max_pieces, limit_.load(std::memory_order_relaxed));
  if (wanted < 2 || job.source_count > max_sources ||
      in_use_.exchange(true, std::memory_order_acquire)) {
    return run_piece(kernel, job, 0, job.bytes);
  }
  const int threads = start_workers(wanted);
  kernel_ = kernel;
  job_ = job;
  piece_bytes_ = (job.bytes + threads * 4096UL - 1) / (threads * 4096UL) * 4096;
  const auto pieces = static_cast<int>((job.bytes + piece_bytes_ - 1) / piece_bytes_);
  unfinished_.store(pieces, std::memory_order_relaxed);
  active_workers_.store(threads - 1, std::memory_order_relaxed);
  // Release: whoever takes a piece must see the job.
  untaken_.store(pieces, std::memory_order_release);
  std::atomic_thread_fence(std::memory_order_seq_cst);
  for (int worker = 0; worker < threads - 1; ++worker) bells_.at(worker).ring();
  while (take_piece()) continue;
  for (int polls = 0; unfinished_.load(std::memory_order_acquire) != 0; ++polls) pause_after(polls);
  in_use_.store(false, std::memory_order_release);
}

// Returns how many threads can work, including the caller. Too few only make the call slower.
int WorkerPool::start_workers(int wanted) {
  try {
    workers_.reserve(Settings::max_threads);
    for (int next = static_cast<int>(workers_.size()); next + 1 < std::min(wanted, threads_);
         ++next) {
      workers_.push_back(start_thread(
          "shoal-worker", [this, next] { serve(next); }, describe_address_limits));
    }
  } catch (const std::exception& error) {
    threads_ = static_cast<int>(workers_.size()) + 1;
    warn(error.what());
  }
  return std::min(wanted, threads_);
}

bool WorkerPool::take_piece() {
  int left = untaken_.load(std::memory_order_relaxed);
  do {
    if (left == 0) return false;
  } while (!untaken_.compare_exchange_weak(left, left - 1, std::memory_order_acquire));
  const std::size_t from = (left - 1) * piece_bytes_;
  run_piece(kernel_, job_, from, std::min(piece_bytes_, job_.bytes - from));
  if (job_.stores == Stores::streamed) kernels_.finish_streaming();
  unfinished_.fetch_sub(1, std::memory_order_release);
  return true;
}

void WorkerPool::run_piece(ReduceKernel kernel, Reduction job, std::size_t from,
                           std::size_t bytes) const {
  job.destination += from;
  job.bytes = bytes;
  if (kernel == nullptr)
    return kernels_.copy(*job.sources + from, job.destination, bytes, job.stores);
  std::array<const std::byte*, max_sources> sources;
  if (from != 0) {
    for (int i = 0; i < job.source_count; ++i) sources.at(i) = job.sources[i] + from;
    job.sources = sources.data();
  }
  kernel(job);
}

void WorkerPool::serve(int number) {
  const auto works = [&] {
    return number < active_workers_.load(std::memory_order_relaxed) && take_piece();
  };
  while (!stopping_) {
    const std::uint32_t ticket = bells_.at(number).arm();
    if (!works() && !stopping_) bells_.at(number).sleep(ticket, std::chrono::hours(1));
    Clock::time_point last = Clock::now();
    for (int polls = 0; !stopping_ && Clock::now() - last < max_spinning; ++polls) {
      if (works()) {
        last = Clock::now();
        polls = 0;
      }
      pause_after(polls);
    }
  }
}

}  // namespace shoal::detail
