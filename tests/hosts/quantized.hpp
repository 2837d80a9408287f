// Checks a quantised all-reduce against exact sums, and the bound that docs/clusters.md states.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <sstream>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "shoal/shoal.hpp"
#include "support/reference.hpp"

namespace shoal::test {

// The same on every rank.
struct QuantizedCase {
  Quantization format = Quantization::int8;
  std::size_t count = 1000;
  DataType type = DataType::float32;
  Reduce op = Reduce::sum;
  std::uint64_t seed = 0;
};

// One rank's side of a case. Its buffers are misaligned, and end where their allocations do.
class QuantizedTrial {
 public:
  QuantizedTrial(const QuantizedCase& what, const Communicator& group, bool in_place = false)
      : case_(what), group_(group), in_(1 + what.count * width_), out_(in_place ? 0 : in_.size()) {
    for (std::size_t i = 0; i < what.count; ++i)
      store(drawn(group.rank(), i), &in_[1 + i * width_]);
  }

  template <class Runner>
  auto start(const Runner& calls) {
    return calls.all_reduce(view(in_), view(out_.empty() ? in_ : out_), case_.op, case_.format);
  }
  const std::vector<std::byte>& result() const { return out_.empty() ? in_ : out_; }

  // Throws unless all ranks have the same bits, and those are within the bound. Without each rank's
  // host, it takes the wider bound of a host for each.
  void check(std::vector<int> hosts = {}) const {
    const std::string_view bytes(reinterpret_cast<const char*>(result().data()), result().size());
    const std::array own{std::hash<std::string_view>()(bytes)};
    std::vector<std::size_t> all(ranks_);
    group_.all_gather(own, all);
    if (std::ranges::count(all, own[0]) != ranks_) throw std::runtime_error("ranks differ in bits");
    if (hosts.empty()) {
      hosts.resize(ranks_);
      std::iota(hosts.begin(), hosts.end(), 0);
    }
    // The ranks share the work, since they have the same result.
    for (std::size_t at = group_.rank() * block; at < case_.count; at += ranks_ * block) {
      check_block(hosts, at, std::min(block, case_.count - at));
    }
  }

 private:
  static constexpr std::size_t block = 128;

  Output view(std::vector<std::byte>& buffer) const {
    return {buffer.data() + 1, case_.count, case_.type};
  }
  template <class T>
  static float load_as(const std::byte* from) {
    T value;
    std::memcpy(&value, from, sizeof value);
    return static_cast<float>(value);
  }
  float load(const std::byte* from) const {
    if (case_.type == DataType::float32) return load_as<float>(from);
    return case_.type == DataType::float16 ? load_as<Float16>(from) : load_as<BFloat16>(from);
  }
  void store(float value, std::byte* to) const {
    const auto put = [&](auto element) { std::memcpy(to, &element, sizeof element); };
    if (case_.type == DataType::float32) return put(value);
    case_.type == DataType::float16 ? put(Float16(value)) : put(BFloat16(value));
  }

  // Each run of elements is of one kind, and the runs do not follow the blocks.
  float drawn(int rank, std::size_t i) const {
    constexpr float infinity = std::numeric_limits<float>::infinity();
    const std::uint64_t run = mix(case_.seed, i / 300);
    const std::uint64_t bits = mix(run, rank, i);
    const auto unit_of = [](std::uint64_t x) { return static_cast<float>(x >> 40) * 0x1p-23F - 1; };
    const float unit = unit_of(bits);
    const float huge =
        case_.op == Reduce::avg ? largest_ : largest_ / static_cast<float>(ranks_ + 1);
    switch (run % 12) {
      case 0: return unit * huge;
      case 1: return huge;
      case 2: return unit * smallest_ * static_cast<float>(1 + run / 12 % 900);
      case 3: return 0;
      case 4: return bits % 29 != 0 ? unit : std::array{infinity, -infinity, NAN}[bits / 29 % 3];
      // These cancel within a host of two neighbours, unless they are quantised first.
      case 5: return unit + (rank % 2 == 0 ? 1000.0F : -1000.0F) * unit_of(mix(run, rank / 2, ~i));
      case 6: return std::ldexp(unit, -static_cast<int>(bits % 24));
      default: return std::ldexp(unit, static_cast<int>(mix(run, rank) % 8) - 4);
    }
  }

  void check_block(const std::vector<int>& hosts, std::size_t first, std::size_t count) const {
    const double divisor = case_.op == Reduce::avg ? ranks_ : 1;
    std::vector<std::array<double, block>> sums(1 + std::ranges::max(hosts));
    std::array<double, block> magnitudes{};
    for (int rank = 0; rank < ranks_; ++rank) {
      for (std::size_t i = 0; i < count; ++i) {
        std::array<std::byte, 4> element{};
        store(drawn(rank, first + i), element.data());
        const double value = load(element.data()) / divisor;
        sums[hosts[rank]][i] += value;
        magnitudes[i] += std::abs(value);
      }
    }
    double peaks = 0;
    for (const auto& host : sums) {
      const auto finite_size = [](double value) {
        return std::isfinite(value) ? std::abs(value) : 0;
      };
      peaks += finite_size(std::ranges::max(host, {}, finite_size));
    }
    for (std::size_t i = 0; i < count; ++i) {
      double exact = 0;
      double sizes = 0;
      for (const auto& host : sums) {
        exact += host[i];
        sizes += std::abs(host[i]);
      }
      const double found = load(&result()[1 + (first + i) * width_]);
      const double quantizing =
          case_.format == Quantization::int8 ? peaks / 125 : sizes / 8 + peaks / 200'000;
      const double summing = ranks_ * (magnitudes[i] * 0x1p-23 + 0x1p-147);
      const double narrowing = std::max<double>(std::abs(found) * rounding_, smallest_);
      const bool is_right =
          std::isfinite(exact)
              ? std::isfinite(found) && std::abs(found - exact) <= quantizing + summing + narrowing
              : found == exact || (std::isnan(found) && std::isnan(exact));
      if (is_right) continue;
      std::ostringstream text;
      text << "the " << to_string(case_.format) << " " << to_string(case_.op) << " of "
           << case_.count << " x " << to_string(case_.type) << " has " << found << " at "
           << first + i << ", which is not within " << quantizing << " of " << exact;
      throw std::runtime_error(text.str());
    }
  }

  float by_type(float float16, float bfloat16, float float32) const {
    if (case_.type == DataType::float32) return float32;
    return case_.type == DataType::float16 ? float16 : bfloat16;
  }

  QuantizedCase case_;
  Communicator group_;
  int ranks_ = group_.size();
  std::size_t width_ = size_of(case_.type);
  float largest_ = by_type(65504, 0x1.fep127F, std::numeric_limits<float>::max());
  float smallest_ = by_type(0x1p-24F, 0x1p-133F, 0x1p-149F);
  float rounding_ = by_type(0x1p-11F, 0x1p-8F, 0x1p-24F);
  std::vector<std::byte> in_;
  std::vector<std::byte> out_;
};

}  // namespace shoal::test
