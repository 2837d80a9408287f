#pragma once

#include <cstdint>
#include <string>

#include "base/collective.hpp"
#include "shoal/fused.hpp"

namespace shoal::detail {

// A group's transfers, and each pass of a collective that is under way, have channels of their own,
// so that none holds up another.
inline constexpr int point_to_point_set = 8;
inline constexpr int reply_set = 9;  // From the receivers of transfers to their senders.
inline constexpr int max_channel_sets = 10;

// All that ranks must agree on about a call, in two words. Every message carries one.
struct Signature {
  static constexpr Signature of(Collective collective, DataType type, Reduce op, int root,
                                std::uint64_t count) {
    return {count, field(collective) | field(type) << 4 | field(op) << 8 | field(root) << 16};
  }
  // Fused calls have no root, and use its bits.
  constexpr Signature fused(Fusion::Kind kind, std::uint64_t row_length) const {
    return {count, rest | field(kind) << 16 | row_length % row_modulus << 18};
  }
  constexpr Signature with_type(DataType type) const {
    return {count, (rest & ~std::uint64_t{0xf0}) | field(type) << 4};
  }
  // `mark` is a transfer's tag, or for a collective the `next_sequence_hash` of the one before it.
  constexpr Signature with_tag(std::uint32_t mark, int algorithm = 0) const {
    return {count, rest | field(algorithm) << 11 | field(mark) << 32};
  }
  // A hash of all calls so far. Ranks that once differed, even where no message showed it, then
  // disagree in every later message.
  constexpr std::uint32_t next_sequence_hash() const {
    constexpr std::uint64_t odd = 0x9e3779b97f4a7c15;
    const std::uint64_t call = (count * odd + static_cast<std::uint32_t>(rest)) * odd;
    // An odd step makes this a generator of full period: a repeated call gets 2^32 different marks.
    return 5 * sequence_hash() + (static_cast<std::uint32_t>(call >> 32) | 1);
  }

  Collective collective() const { return static_cast<Collective>(rest & 15); }
  DataType type() const { return static_cast<DataType>(rest >> 4 & 15); }
  Reduce op() const { return static_cast<Reduce>(rest >> 8 & 7); }
  int algorithm() const { return static_cast<int>(rest >> 11 & 31); }
  int root() const { return has_root(collective()) ? static_cast<int>(rest >> 16 & 0xffff) : 0; }
  constexpr std::uint32_t sequence_hash() const { return static_cast<std::uint32_t>(rest >> 32); }
  int tag() const { return static_cast<int>(sequence_hash()); }

  // As "1000 x float32 (sum, root 2)". Empty for a barrier.
  std::string arguments() const;

  bool operator==(const Signature&) const = default;

  std::uint64_t count;
  std::uint64_t rest;

 private:
  static constexpr std::uint64_t row_modulus = 16381;  // The largest prime of 14 bits.

  std::string fusion() const;
  template <class T>
  static constexpr std::uint64_t field(T value) {
    return static_cast<std::uint64_t>(value);
  }
};

}  // namespace shoal::detail
