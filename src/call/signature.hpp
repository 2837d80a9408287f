// All that ranks must agree on about a call, packed into two words. Every message carries one, and
// its receiver compares it with its own, so a mismatched call is an error and never a wrong result.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "shoal/types.hpp"

namespace shoal::detail {

struct FusionTraits;

// Where a value lies in a signature. signature.cpp asserts that each is wide enough.
struct SignatureField {
  int word;
  int shift;
  int width;

  constexpr std::uint64_t max() const { return (std::uint64_t{1} << width) - 1; }
};

namespace signature_fields {
inline constexpr SignatureField count{0, 0, 57};
inline constexpr SignatureField algorithm{0, 57, 7};
inline constexpr SignatureField collective{1, 0, 5};
inline constexpr SignatureField type{1, 5, 5};
inline constexpr SignatureField op{1, 10, 4};
inline constexpr SignatureField root{1, 14, 18};
// A fused call has no root, so these two share its bits.
inline constexpr SignatureField fusion{1, 14, 4};
inline constexpr SignatureField row_length{1, 18, 14};
// An all_reduce that is not fused has no rows.
inline constexpr SignatureField quantization = row_length;
inline constexpr SignatureField tag{1, 32, 32};
}  // namespace signature_fields

struct Signature {
  static constexpr Signature of(Collective collective, DataType type, Reduce op, int root,
                                std::uint64_t count) {
    namespace fields = signature_fields;
    return Signature{}
        .with(fields::count, count)
        .with(fields::collective, collective)
        .with(fields::type, type)
        .with(fields::op, op)
        .with(fields::root, root);
  }
  // `fusion` is a position in the table of fusions.
  constexpr Signature fused(std::size_t fusion, std::uint64_t row_length) const {
    return with(signature_fields::fusion, fusion + 1)
        .with(signature_fields::row_length, row_length % row_modulus);
  }
  constexpr Signature quantized(Quantization format) const {
    return with(signature_fields::quantization, format);
  }
  constexpr Signature with_type(DataType type) const { return with(signature_fields::type, type); }
  constexpr Signature with_count(std::uint64_t count) const {
    return with(signature_fields::count, count);
  }
  // A send or a receive gives its tag. A collective gives the `next_sequence_hash` of the one
  // before it, and the position of its algorithm.
  constexpr Signature with_tag(std::uint32_t tag, int algorithm = 0) const {
    return with(signature_fields::tag, tag).with(signature_fields::algorithm, algorithm);
  }
  // A hash of all collectives so far. Ranks that once differed, even where no message showed it,
  // then disagree in every later message.
  constexpr std::uint32_t next_sequence_hash() const {
    constexpr std::uint64_t odd = 0x9e3779b97f4a7c15;
    const std::uint64_t call = (words[0] * odd + static_cast<std::uint32_t>(words[1])) * odd;
    // An odd step gives this generator its full period, so a repeated call gets 2^32 hashes.
    return 5 * sequence_hash() + (static_cast<std::uint32_t>(call >> 32) | 1);
  }

  std::uint64_t count() const { return get<std::uint64_t>(signature_fields::count); }
  Collective collective() const { return get<Collective>(signature_fields::collective); }
  DataType type() const { return get<DataType>(signature_fields::type); }
  Reduce op() const { return get<Reduce>(signature_fields::op); }
  int algorithm() const { return get<int>(signature_fields::algorithm); }
  int root() const { return has_root(collective()) ? get<int>(signature_fields::root) : 0; }
  Quantization quantization() const {
    const bool may =
        collective() == Collective::all_reduce && get<int>(signature_fields::fusion) == 0;
    return may ? get<Quantization>(signature_fields::quantization) : Quantization::none;
  }
  int tag() const { return get<int>(signature_fields::tag); }
  constexpr std::uint32_t sequence_hash() const {
    return get<std::uint32_t>(signature_fields::tag);
  }

  // Whether it is a call for a mixture of experts.
  bool is_routed() const;
  // The collective's, or the routed call's.
  std::string_view name() const;
  // As "1000 x float32 (sum, root 2)". Empty for a barrier or a routed call.
  std::string arguments() const;

  constexpr bool operator==(const Signature& other) const {
    return words[0] == other.words[0] && words[1] == other.words[1];
  }

  std::array<std::uint64_t, 2> words;

 private:
  static constexpr std::uint64_t row_modulus = 16381;  // The largest prime that its field holds.
  static_assert(row_modulus <= signature_fields::row_length.max());

  const FusionTraits* fusion() const;
  std::string describe_fusion() const;
  template <class T>
  constexpr T get(SignatureField field) const {
    return static_cast<T>(words[field.word] >> field.shift & field.max());
  }
  template <class T>
  constexpr Signature with(SignatureField field, T value) const {
    Signature changed = *this;
    changed.words[field.word] &= ~(field.max() << field.shift);
    changed.words[field.word] |= static_cast<std::uint64_t>(value) << field.shift;
    return changed;
  }
};

// Thrown when a peer's message belongs to another call than ours.
struct SignatureMismatch {
  int peer;
  Signature theirs;
  Signature ours;
};

}  // namespace shoal::detail
