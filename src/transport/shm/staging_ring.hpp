// Bookkeeping for a ring of payloads in shared memory, which is small enough to stay in cache.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "transport/shm/segment.hpp"

namespace shoal::detail {

// A payload is written once, however many peers read it, and its space is reused once all have.
class StagingRing {
 public:
  // A message that holds space until one peer has consumed it.
  struct PendingRead {
    int peer;
    std::uint64_t count;  // Its number in the channel.
    std::uint64_t start;
  };

  std::size_t bytes() const { return bytes_; }  // 0 until it is opened.
  // Both sizes are powers of two. Any earlier space is left to its readers, and not used again.
  void open(Address start, std::size_t bytes, std::size_t max_reads) {
    reads_.resize(max_reads);
    start_ = start;
    bytes_ = bytes;
    newest_ = end_ = first_ = last_ = 0;
  }

  // The read that must end before a payload for `readers` peers fits, or null if it fits now.
  const PendingRead* blocker(std::size_t bytes, std::size_t readers) const {
    if (first_ == last_) return nullptr;
    const PendingRead& oldest = reads_[first_ & (reads_.size() - 1)];
    const bool fits = place_for(bytes) + bytes - oldest.start <= bytes_ &&
                      last_ - first_ + readers <= reads_.size();
    return fits ? nullptr : &oldest;
  }
  void drop_oldest() { ++first_; }

  // Takes the space for a payload that fits. Then call `add_reader` for each of its readers.
  Address take(std::size_t bytes) {
    newest_ = place_for(bytes);
    end_ = (newest_ + bytes + cache_line - 1) & ~(cache_line - 1);
    return start_ + (newest_ & (bytes_ - 1));
  }
  // Where the next payload of this size would go.
  Address next(std::size_t bytes) const { return start_ + (place_for(bytes) & (bytes_ - 1)); }
  void add_reader(int peer, std::uint64_t count) {
    reads_[last_++ & (reads_.size() - 1)] = {peer, count, newest_};
  }

 private:
  static constexpr std::uint64_t cache_line = 64;
  // A payload does not wrap round the end.
  std::uint64_t place_for(std::size_t bytes) const {
    const std::uint64_t left = bytes_ - (end_ & (bytes_ - 1));
    return bytes <= left ? end_ : end_ + left;
  }

  Address start_ = 0;
  std::size_t bytes_ = 0;
  // These counters only grow, and are taken modulo the sizes.
  std::uint64_t newest_ = 0;
  std::uint64_t end_ = 0;
  std::uint64_t first_ = 0;
  std::uint64_t last_ = 0;
  std::vector<PendingRead> reads_;
};

}  // namespace shoal::detail
