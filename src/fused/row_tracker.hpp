// Finds the rows that have arrived whole. The engine delivers chunks, which know nothing of rows.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

namespace shoal::detail {

// A band is a run of rows that are processed together.
class RowTracker {
 public:
  // The last band may be short.
  void expect(std::size_t bytes, std::size_t band_bytes) {
    band_bytes_ = band_bytes;
    missing_.assign(bytes == 0 ? 0 : (bytes + band_bytes - 1) / band_bytes, band_bytes);
    if (bytes != 0) missing_.back() -= missing_.size() * band_bytes - bytes;
  }

  // Visits each band that these bytes complete.
  template <class Visit>
  void add(std::size_t offset, std::size_t bytes, Visit visit) {
    for (std::size_t band = offset / band_bytes_; bytes != 0; ++band) {
      const std::size_t taken = std::min(bytes, (band + 1) * band_bytes_ - offset);
      offset += taken;
      bytes -= taken;
      if ((missing_[band] -= taken) == 0) visit(band);
    }
  }

 private:
  std::size_t band_bytes_ = 0;
  std::vector<std::size_t> missing_;
};

}  // namespace shoal::detail
