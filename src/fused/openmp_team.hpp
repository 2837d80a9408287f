// The OpenMP threads that compute a tile, in oneDNN or in our own loops.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <vector>

#include "base/float_mode.hpp"
#include "fused/onednn.hpp"

namespace shoal::detail {

// While it lives, the calling thread's parallel regions have `threads` threads, all in the default
// floating-point mode. The workers are the program's too, so they get their own modes back.
class OpenMpTeam {
 public:
  OpenMpTeam(const OpenMpApi& openmp, int threads)
      : openmp_(openmp),
        threads_(threads),
        threads_before_(openmp.set_num_threads != nullptr ? openmp.get_max_threads() : threads),
        modes_(threads > 1 ? threads : 0) {
    if (threads_ != threads_before_) openmp_.set_num_threads(threads_);
    if (threads_ == 1) return;
    on_each_thread([&] {
      modes_[openmp_.get_thread_num()] = FloatMode::current();
      FloatMode().apply();
    });
  }
  OpenMpTeam(const OpenMpTeam&) = delete;
  OpenMpTeam& operator=(const OpenMpTeam&) = delete;
  ~OpenMpTeam() {
    if (!std::ranges::all_of(modes_, &FloatMode::is_default)) {
      on_each_thread([&] { modes_[openmp_.get_thread_num()].apply(); });
    }
    if (threads_ != threads_before_) openmp_.set_num_threads(threads_before_);
  }

  int threads() const { return threads_; }

  // Calls `visit(first, end)` for shares of 0 to `count`, each starting at a multiple of `grain`.
  // It must not throw.
  template <class Visit>
  void share(std::size_t count, std::size_t grain, Visit visit) const {
    const std::size_t each = (count + threads_ * grain - 1) / (threads_ * grain) * grain;
    if (each >= count) return visit(0, count);
    // OpenMP may give us fewer threads than we ask for.
    std::atomic<std::size_t> next = 0;
    on_each_thread([&] {
      for (std::size_t first = 0; (first = next.fetch_add(each)) < count;) {
        visit(first, std::min(first + each, count));
      }
    });
  }

  // Calls `visit(row)` for each row, on several threads if there are enough elements to pay.
  template <class Visit>
  void for_each_row(std::size_t rows, std::size_t row_length, Visit visit) const {
    constexpr std::size_t min_elements = 16 << 10;
    share(rows, min_elements / (row_length + 1) + 1, [&](std::size_t first, std::size_t end) {
      for (std::size_t row = first; row < end; ++row) visit(row);
    });
  }

 private:
  template <class Action>
  void on_each_thread(Action action) const {
    openmp_.parallel([](void* call) { (*static_cast<Action*>(call))(); }, &action, threads_, 0);
  }

  const DefaultFloatMode own_mode_;
  const OpenMpApi& openmp_;
  int threads_;
  int threads_before_;
  std::vector<FloatMode> modes_;
};

}  // namespace shoal::detail
