#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <vector>

#include "transport/shm/channel.hpp"

namespace shoal::detail {

// A message from another host, in the form in which the engine reads those from this one.
struct Parcel {
  std::byte* payload() { return large.empty() ? cell.payload : large.front().data(); }

  struct alignas(64) Line : std::array<std::byte, 64> {
    Line() {}  // NOLINT(modernize-use-equals-default): that would zero it
  };
  Cell cell;
  std::vector<Line> large;  // A power of two, or empty if the payload is in the cell.
  std::size_t bytes = 0;
  std::uint16_t sequence = 0;
  std::unique_ptr<Parcel> next;
};

// Gives out the most recently used first, since that is still in cache.
class ParcelPool {
 public:
  std::unique_ptr<Parcel> take(std::size_t bytes, Signature signature);
  void give_back(std::unique_ptr<Parcel> parcel);

 private:
  std::array<std::vector<std::unique_ptr<Parcel>>, 32> spare_;
  std::size_t spare_bytes_ = 0;
};

}  // namespace shoal::detail
