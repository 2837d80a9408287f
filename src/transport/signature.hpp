#pragma once

#include <cstdint>
#include <string>

#include "shoal/types.hpp"

namespace shoal::detail {

// All that ranks must agree on about a call, in two words. Every message carries one.
struct Signature {
  static constexpr Signature of(Collective collective, DataType type, Reduce op, int root,
                                std::uint64_t count) {
    return {count, field(collective) | field(type) << 4 | field(op) << 8 | field(root) << 16};
  }
  // `number` is a collective's place in its communicator's order, or a transfer's tag.
  constexpr Signature numbered(std::uint64_t number, int algorithm = 0) const {
    return {count, rest | field(algorithm) << 11 | number << 32};
  }

  Collective collective() const { return static_cast<Collective>(rest & 15); }
  DataType type() const { return static_cast<DataType>(rest >> 4 & 15); }
  Reduce op() const { return static_cast<Reduce>(rest >> 8 & 7); }
  int algorithm() const { return static_cast<int>(rest >> 11 & 31); }
  int root() const { return static_cast<int>(rest >> 16 & 0xffff); }
  std::uint32_t number() const { return static_cast<std::uint32_t>(rest >> 32); }
  int tag() const { return static_cast<int>(number()); }

  // As "1000 x float32 (sum, root 2)". Empty for a barrier.
  std::string arguments() const;

  bool operator==(const Signature&) const = default;

  std::uint64_t count;
  std::uint64_t rest;

 private:
  template <class T>
  static constexpr std::uint64_t field(T value) {
    return static_cast<std::uint64_t>(value);
  }
};

}  // namespace shoal::detail
