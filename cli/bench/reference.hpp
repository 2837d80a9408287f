// The benchmark's inputs and expected results, computed without the library's kernels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "bench/cases.hpp"

namespace shoal::cli {

// An endless sequence of elements. It repeats, so that gigabytes are written and checked at the
// speed of memory, with a prime period, so that a slice in the wrong place does not match.
struct Pattern {
  static constexpr std::size_t period = 4093;

  // In both, the `count` elements at `data` stand for the pattern's from `position` on.
  void write(std::byte* data, std::size_t position, std::size_t count) const;
  std::uint64_t differences(const std::byte* data, std::size_t position, std::size_t count) const;

  std::size_t width;                // Of an element, in bytes.
  std::vector<std::byte> elements;  // One period.
};

// Values differ by rank and by position, and are chosen so that every partial result is exact. The
// result's bits then do not depend on the order of reduction.
class Reference {
 public:
  static constexpr int reduced = -1;

  Reference(const Series& series, int ranks);

  // A rank's input, or the `reduced` result of all of them.
  const Pattern& of(int source) const { return patterns_[source - reduced]; }

 private:
  std::vector<Pattern> patterns_;
};

}  // namespace shoal::cli
