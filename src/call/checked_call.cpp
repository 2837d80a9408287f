#include "call/checked_call.hpp"

#include <algorithm>
#include <array>
#include <memory_resource>
#include <numeric>
#include <utility>
#include <vector>

#include "base/bounds.hpp"
#include "base/fail.hpp"
#include "fused/fusions.hpp"

namespace shoal::detail {
namespace {

using C = Collective;
using Use = BufferTraits::Use;

template <class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const Call& call,
                                                   fmt::format_string<const Args&...> format,
                                                   const Args&... args) {
  fail(ErrorCode::invalid_argument, "{}: {}.", to_string(call.collective),
       fmt::vformat(format, fmt::make_format_args(args...)));
}

std::size_t checked_bytes(const Call& call, const char* name, Input buffer) {
  if (static_cast<int>(buffer.type) >= data_type_count) {
    refuse(call, "the {} has no valid data type ({})", name, static_cast<int>(buffer.type));
  }
  if (buffer.count > max_elements) {
    refuse(call, "the {} cannot have {} elements; was the count negative?", name, buffer.count);
  }
  if (buffer.data == nullptr && buffer.count != 0) {
    refuse(call, "the {} is null, but has {} elements", name, buffer.count);
  }
  return buffer.count * size_of(buffer.type);
}

void check_peer(const Call& call, int size) {
  if (call.peer >= 0 && call.peer < size) return;
  if (call.collective == C::recv && call.peer == any_source) return;
  const char* role = call.collective == C::send   ? "destination"
                     : call.collective == C::recv ? "source"
                                                  : "root";
  refuse(call, "the {} is rank {}, but the ranks are 0 to {}", role, call.peer, size - 1);
}

void check_operator(const Call& call, DataType type) {
  if (static_cast<int>(call.op) >= reduce_count) {
    refuse(call, "{} is not a valid operator", static_cast<int>(call.op));
  }
  if (!can_reduce(type, call.op)) {
    refuse(call, "{} is not defined for {}", to_string(call.op), to_string(type));
  }
}

// The count of one rank's part.
std::size_t even_part(const Call& call, const CollectiveTraits& traits, bool has_in, bool has_out,
                      std::size_t size) {
  const std::size_t in = call.in.count;
  const std::size_t out = call.out.count;
  if (traits.input.has_all_parts == traits.output.has_all_parts) {
    if (has_in && has_out && in != out) {
      refuse(call, "the input has {} elements, but the output has {}", in, out);
    }
    if (!traits.input.has_all_parts) return has_in ? in : out;
    if (in % size != 0) refuse(call, "{} elements do not divide among {} ranks", in, size);
    return in / size;
  }
  const std::size_t part = traits.input.has_all_parts ? out : in;
  const std::size_t whole = traits.input.has_all_parts ? in : out;
  std::size_t needed = 0;
  if (__builtin_mul_overflow(part, size, &needed) || (has_in && has_out && whole != needed)) {
    refuse(call, "the {} has {} elements, but needs {} for each of {} ranks",
           traits.input.has_all_parts ? "input" : "output", whole, part, size);
  }
  return part;
}

void check_disjoint(const Call& call, Parts parts) {
  // On the stack for all but the largest groups: a repeated call does not allocate.
  std::array<std::byte, 4096> room;
  std::pmr::monotonic_buffer_resource pool(room.data(), room.size());
  std::pmr::vector<unsigned> order(parts.counts.size(), &pool);
  std::iota(order.begin(), order.end(), 0);
  std::erase_if(order, [&](unsigned rank) { return parts.counts[rank] == 0; });
  std::ranges::sort(order, {}, [&](unsigned rank) { return parts.offsets[rank]; });
  for (std::size_t i = 1; i < order.size(); ++i) {
    if (parts.offsets[order[i - 1]] + parts.counts[order[i - 1]] > parts.offsets[order[i]]) {
      refuse(call, "the output's parts for ranks {} and {} overlap", order[i - 1], order[i]);
    }
  }
}

void check_parts(const Call& call, const char* name, Parts parts, std::size_t count,
                 std::size_t size) {
  if (parts.counts.size() != size) {
    refuse(call, "the {} has {} counts for {} ranks", name, parts.counts.size(), size);
  }
  if (!parts.offsets.empty() && parts.offsets.size() != size) {
    refuse(call, "the {} has {} offsets for {} ranks", name, parts.offsets.size(), size);
  }
  parts.for_each([&](std::size_t rank, std::size_t offset, std::size_t length) {
    if (length == 0 || (offset <= count && length <= count - offset)) return;
    refuse(call, "the {} has {} elements, too few for rank {}'s part of {} at offset {}", name,
           count, rank, length, offset);
  });
}

std::size_t offset_of(Parts parts, std::size_t rank) {
  if (!parts.offsets.empty()) return parts.offsets[rank];
  return std::accumulate(parts.counts.begin(), parts.counts.begin() + rank, std::size_t{0});
}

bool same_parts(Parts a, Parts b) {
  if (a.offsets.empty()) std::swap(a, b);
  bool same = std::ranges::equal(a.counts, b.counts);
  if (a.offsets.empty()) return same;
  b.for_each([&](std::size_t rank, std::size_t offset, std::size_t count) {
    same &= count == 0 || offset == a.offsets[rank];
  });
  return same;
}

// Where this rank's part lies in the buffer that has all parts, in elements.
[[gnu::noinline]] std::size_t check_uneven(const Call& call, const CollectiveTraits& traits,
                                           int rank, int size) {
  if (traits.input.has_all_parts) check_parts(call, "input", call.in_parts, call.in.count, size);
  if (traits.output.has_all_parts) {
    check_parts(call, "output", call.out_parts, call.out.count, size);
    if (!call.out_parts.offsets.empty()) check_disjoint(call, call.out_parts);
  }
  const std::size_t in = traits.input.has_all_parts ? call.in_parts.counts[rank] : call.in.count;
  const std::size_t out =
      traits.output.has_all_parts ? call.out_parts.counts[rank] : call.out.count;
  if (in != out) {
    refuse(call, "rank {}'s own part has {} elements in the input, but {} in the output", rank, in,
           out);
  }
  return offset_of(traits.input.has_all_parts ? call.in_parts : call.out_parts, rank);
}

// For buffers that overlap. `own` is the offset of this rank's part, in bytes.
[[gnu::noinline]] void check_in_place(const Call& call, const CollectiveTraits& traits,
                                      const CheckedCall& checked, std::size_t own) {
  if (traits.input.has_all_parts != traits.output.has_all_parts) {
    if (traits.input.has_all_parts ? checked.out == checked.in + own
                                   : checked.in == checked.out + own)
      return;
    refuse(
        call,
        "the input and output overlap. In place, the part must be this rank's part of the whole");
  }
  if (checked.in != checked.out) {
    refuse(call, "the input and output overlap. In place, they must be the same buffer");
  }
  if (call.collective == C::all_to_all_v && !same_parts(call.in_parts, call.out_parts)) {
    refuse(call, "the input and output overlap. In place, they must have the same parts");
  }
}

// One instance for each collective, so that a call runs only the checks that concern it.
template <Collective collective>
[[gnu::flatten]] CheckedCall check_as(const Call& call, int rank, int size) {
  constexpr CollectiveTraits traits = traits_of(collective);
  if (has_root(collective) || is_point_to_point(collective)) check_peer(call, size);
  const auto uses = [&](Use use) {
    return use == Use::always || (use == Use::on_root && rank == call.peer);
  };
  const bool has_in = uses(traits.input.use);
  const bool has_out = uses(traits.output.use);

  CheckedCall checked;
  checked.has_parts = traits.has_parts();
  checked.is_uneven = traits.is_uneven;
  DataType type = DataType::uint8;
  if (has_in) {
    checked.in_bytes = checked_bytes(call, "input", call.in);
    checked.in = static_cast<const std::byte*>(call.in.data);
    type = call.in.type;
  }
  if (has_out) {
    checked.out_bytes = checked_bytes(call, "output", call.out);
    checked.out = static_cast<std::byte*>(call.out.data);
    if (has_in && type != call.out.type) {
      refuse(call, "the input is {}, but the output is {}", to_string(type),
             to_string(call.out.type));
    }
    type = call.out.type;
  }
  if (reduces(collective)) check_operator(call, type);

  std::size_t count = 0;
  std::size_t own = 0;
  if constexpr (is_uneven(collective)) {
    own = check_uneven(call, traits, rank, size) * size_of(type);
  } else if constexpr (collective != C::barrier) {
    checked.part_bytes = even_part(call, traits, has_in, has_out, size) * size_of(type);
    checked.bytes = checked.part_bytes * (has_parts(collective) ? size : 1);
    own = rank * checked.part_bytes;
    count = traits.input.use == Use::always ? call.in.count : call.out.count;
  }
  const auto in = reinterpret_cast<std::uintptr_t>(checked.in);
  const auto out = reinterpret_cast<std::uintptr_t>(checked.out);
  checked.in_place = std::max(in, out) < std::min(in + checked.in_bytes, out + checked.out_bytes);
  if (checked.in_place) check_in_place(call, traits, checked, own);
  // A rank with nothing to exchange may give any type, so only its parts' messages carry one.
  if constexpr (collective == C::all_to_all_v) type = DataType::uint8;
  checked.signature = Signature::of(collective, type, reduces(collective) ? call.op : Reduce::sum,
                                    has_root(collective) ? call.peer : 0, count);
  return checked;
}

// The result has no buffers yet: the call's `FusedOp` gives them when it starts.
[[gnu::noinline]] CheckedCall check_fused(const Call& call, int rank, int size) {
  const std::size_t index = find_fusion(call);
  const FusionTraits& fusion = fusion_table()[index];
  if (fusion.is_routed()) {
    const Signature plain = Signature::of(call.collective, DataType::uint8, call.op, 0, 0);
    return {.signature = plain.fused(index, 0),
            .in_place = false,
            .has_parts = true,
            .is_uneven = true};
  }
  const InnerCollective inner = fusion.check({fusion.name, call.in.type}, call, rank, size);
  const DataType type = inner.type.value_or(call.in.type);
  const std::size_t in = inner.in_count * size_of(type);
  const std::size_t out = inner.out_count * size_of(type);
  return {.signature = Signature::of(call.collective, type, call.op, 0, inner.in_count)
                           .fused(index, inner.row_length),
          .in_bytes = in,
          .out_bytes = out,
          .bytes = std::max(in, out),
          .part_bytes = std::min(in, out),
          .in_place = inner.in_place,
          .has_parts = has_parts(call.collective),
          .is_uneven = false,
          .thread_limit = inner.thread_limit};
}

[[gnu::noinline]] CheckedCall check_quantized(const Call& call, int rank, int size) {
  if (call.quantization > Quantization::fp8) {
    refuse(call, "{} is not a valid quantization", static_cast<int>(call.quantization));
  }
  if (call.collective != C::all_reduce || call.fusion != nullptr) {
    refuse(call, "only a plain all_reduce can be quantised");
  }
  Call plain = call;
  plain.quantization = Quantization::none;
  CheckedCall checked = check_call(plain, rank, size);
  if (!is_float(call.in.type) || call.in.type == DataType::float64) {
    refuse(call, "only float16, bfloat16 and float32 can be quantised, but the input is {}",
           to_string(call.in.type));
  }
  if (call.op != Reduce::sum && call.op != Reduce::avg) {
    refuse(call, "only sum and avg can be quantised, but the operator is {}", to_string(call.op));
  }
  checked.signature = checked.signature.quantized(call.quantization);
  return checked;
}

template <std::size_t... index>
constexpr auto checkers(std::index_sequence<index...> /*all*/) {
  return std::array{check_as<static_cast<Collective>(index)>...};
}

}  // namespace

CheckedCall check_call(const Call& call, int rank, int size) {
  static constexpr auto checker = checkers(std::make_index_sequence<collective_count>());
  const auto index = static_cast<std::size_t>(call.collective);
  if (index >= checker.size()) {
    fail(ErrorCode::invalid_argument, "{} is not a valid collective.", index);
  }
  if (call.quantization != Quantization::none) return check_quantized(call, rank, size);
  if (call.fusion != nullptr) return check_fused(call, rank, size);
  return checker[index](call, rank, size);
}

}  // namespace shoal::detail
