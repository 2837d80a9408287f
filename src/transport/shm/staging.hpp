#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "transport/shm/segment.hpp"

namespace shoal::detail {

// The accounts of a ring of bytes that is small enough to stay in cache. A payload is written once,
// however many peers read it, and its space returns when all of them have.
class Staging {
 public:
  // A message that still holds space.
  struct Lease {
    int peer;
    std::uint64_t count;  // Its number in the channel.
    std::uint64_t start;
  };

  bool is_open() const { return start_ != 0; }
  // Both sizes are powers of two.
  void open(Address start, std::size_t bytes, std::size_t max_leases) {
    start_ = start;
    bytes_ = bytes;
    leases_.resize(max_leases);
  }

  // What must be delivered before there is room for a message to `readers` peers, or null.
  const Lease* obstacle(std::size_t bytes, std::size_t readers) const {
    if (first_ == last_) return nullptr;
    const Lease& oldest = leases_[first_ & (leases_.size() - 1)];
    const bool fits = place_for(bytes) + bytes - oldest.start <= bytes_ &&
                      last_ - first_ + readers <= leases_.size();
    return fits ? nullptr : &oldest;
  }
  void drop_oldest() { ++first_; }

  // With no obstacle: takes the space, after which each reader needs a `lease`.
  Address take(std::size_t bytes) {
    newest_ = place_for(bytes);
    end_ = (newest_ + bytes + line - 1) & ~(line - 1);
    return start_ + (newest_ & (bytes_ - 1));
  }
  // Where such a payload would go.
  Address next(std::size_t bytes) const { return start_ + (place_for(bytes) & (bytes_ - 1)); }
  void lease(int peer, std::uint64_t count) {
    leases_[last_++ & (leases_.size() - 1)] = {peer, count, newest_};
  }

 private:
  static constexpr std::uint64_t line = 64;
  // A payload does not wrap round the end.
  std::uint64_t place_for(std::size_t bytes) const {
    const std::uint64_t left = bytes_ - (end_ & (bytes_ - 1));
    return bytes <= left ? end_ : end_ + left;
  }

  Address start_ = 0;
  std::size_t bytes_ = 0;
  // Positions only grow.
  std::uint64_t newest_ = 0;
  std::uint64_t end_ = 0;
  std::uint64_t first_ = 0;
  std::uint64_t last_ = 0;
  std::vector<Lease> leases_;
};

}  // namespace shoal::detail
