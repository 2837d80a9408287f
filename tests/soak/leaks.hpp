// Finds leaks in the soak, as resources that keep growing while the same work is repeated.
#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <vector>

namespace shoal::test {

// What this process holds after each lap, which is one repetition of the work.
class ResourceLog {
 public:
  explicit ResourceLog(int max_laps) { laps_.reserve(max_laps); }

  void record();
  // Whatever has grown in each sixth of the laps, with its figures, or else nothing.
  std::string steady_growth() const;

 private:
  std::vector<std::array<std::size_t, 6>> laps_;
};

}  // namespace shoal::test
