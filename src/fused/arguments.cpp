#include "fused/arguments.hpp"

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <string_view>

#include "base/collective.hpp"
#include "base/fail.hpp"
#include "fused/onednn.hpp"

namespace shoal::detail {
namespace {

struct Argument {
  std::string_view name;
  Input buffer;

  std::uintptr_t begin() const { return reinterpret_cast<std::uintptr_t>(buffer.data); }
  std::uintptr_t end() const { return begin() + buffer.count * size_of(buffer.type); }
  bool overlaps(const Argument& other) const {
    return std::max(begin(), other.begin()) < std::min(end(), other.end());
  }
};

class Checker {
 public:
  Checker(std::string_view call, DataType type) : call_(call), type_(type) {
    if (static_cast<int>(type) >= data_type_count) {
      refuse("the input has no valid data type ({})", static_cast<int>(type));
    }
  }

  template <class... Args>
  [[noreturn]] void refuse(fmt::format_string<const Args&...> format, const Args&... args) const {
    fail(ErrorCode::invalid_argument, "{}: {}.", call_,
         fmt::vformat(format, fmt::make_format_args(args...)));
  }

  void need_floats() const {
    if (is_float(type_) && type_ != DataType::float64) return;
    refuse("the input is {}, but must be float16, bfloat16 or float32", to_string(type_));
  }

  std::size_t times(std::size_t a, std::size_t b) const {
    std::size_t product = 0;
    if (__builtin_mul_overflow(a, b, &product) || std::max({a, b, product}) > max_elements) {
      refuse("no buffer has {} x {} elements; was a size negative?", a, b);
    }
    return product;
  }

  // With `rows` x `columns` elements.
  Argument required(std::string_view name, Input buffer, std::size_t rows,
                    std::size_t columns) const {
    if (buffer.count != times(rows, columns)) {
      refuse("the {} has {} elements, but needs {} x {}", name, buffer.count, rows, columns);
    }
    if (buffer.type != type_) {
      const bool valid = static_cast<int>(buffer.type) < data_type_count;
      refuse("the input is {}, but the {} is {}", to_string(type_), name,
             valid ? to_string(buffer.type) : "of no valid data type");
    }
    if (buffer.data == nullptr && buffer.count != 0) {
      refuse("the {} is null, but has {} elements", name, buffer.count);
    }
    return {name, buffer};
  }
  Argument optional(std::string_view name, Input buffer, std::size_t rows,
                    std::size_t columns) const {
    return buffer.count == 0 ? Argument{name, {}} : required(name, buffer, rows, columns);
  }

  void apart(const Argument& written, std::initializer_list<Argument> others) const {
    for (const Argument& other : others) {
      if (written.overlaps(other)) refuse("the {} and the {} overlap", written.name, other.name);
    }
  }
  // Whether `other` lies in `written`, which it may only at that offset.
  bool in_place(const Argument& written, const Argument& other, std::size_t offset = 0) const {
    if (!written.overlaps(other)) return false;
    if (other.begin() == written.begin() + offset * size_of(type_)) return true;
    refuse("the {} and the {} overlap. In place, {}", written.name, other.name,
           other.buffer.count == written.buffer.count
               ? "they must be the same buffer"
               : "the part must be this rank's part of the whole");
  }

 private:
  std::string_view call_;
  DataType type_;
};

InnerCollective check_add(const Call& call, std::size_t rank, std::size_t size) {
  const Checker check("all_gather_add", call.in.type);
  const std::size_t count = call.in.count;
  const Argument part = check.required("input", call.in, 1, count);
  const Argument addend = check.required("addend", call.fusion->operand, size, count);
  const Argument sum = check.required("sum", call.out, size, count);
  const Argument gathered = check.optional("gather output", call.fusion->intermediate, size, count);
  check.apart(sum, {part, gathered});
  check.apart(gathered, {addend});
  check.in_place(sum, addend);
  return {count, size * count, 0, check.in_place(gathered, part, rank * count)};
}

InnerCollective check_add_rms_norm(const Call& call) {
  const Checker check("all_reduce_add_rms_norm", call.in.type);
  const Fusion& fusion = *call.fusion;
  check.need_floats();
  const std::size_t columns = fusion.per_column.count;
  const std::size_t rows = columns == 0 ? 0 : call.in.count / columns;
  if (rows * columns != call.in.count) {
    check.refuse("the input's {} elements are no whole number of rows of {}, the weight's length",
                 call.in.count, columns);
  }
  if (!(fusion.epsilon >= 0)) check.refuse("epsilon is {}, but must be 0 or more", fusion.epsilon);
  const Argument in = check.required("input", call.in, rows, columns);
  const Argument residual = check.required("residual", fusion.operand, rows, columns);
  const Argument weight = check.required("weight", fusion.per_column, 1, columns);
  const Argument out = check.required("output", call.out, rows, columns);
  const Argument sum = check.optional("sum", fusion.intermediate, rows, columns);
  check.apart(out, {sum});
  bool in_place = false;
  for (const Argument& written : {out, sum}) {
    check.apart(written, {weight});
    check.in_place(written, residual);
    in_place |= check.in_place(written, in);
  }
  return {call.in.count, call.in.count, columns, in_place};
}

InnerCollective check_matmul(const Call& call, std::string_view name, std::size_t rank, std::size_t size) {
  const Checker check(name, call.in.type);
  const Fusion& fusion = *call.fusion;
  const bool gathers = call.collective == Collective::all_gather;
  const bool scatters = call.collective == Collective::reduce_scatter;
  check.need_floats();
  if (scatters && fusion.rows % size != 0) {
    check.refuse("{} rows do not divide among {} ranks", fusion.rows, size);
  }
  const std::size_t rows = gathers    ? check.times(fusion.rows, size)
                           : scatters ? fusion.rows / size
                                      : fusion.rows;
  const Argument left = check.required("left matrix", call.in, fusion.rows, fusion.inner);
  const Argument right =
      check.required("right matrix", fusion.operand, fusion.inner, fusion.columns);
  const Argument bias = check.optional("bias", fusion.per_column, 1, fusion.columns);
  const Argument out = check.required("output", call.out, rows, fusion.columns);
  const Argument gathered =
      check.optional("gather output", fusion.intermediate, gathers ? rows : 0, fusion.inner);
  for (const Argument& each : {left, right, out, gathered}) {
    if (each.begin() % size_of(call.in.type) != 0) {
      check.refuse("the {} is not aligned to its elements", each.name);
    }
  }
  check.apart(out, {left, right, bias, gathered});
  check.apart(gathered, {right, bias});
  const bool in_place = check.in_place(gathered, left, rank * call.in.count);
  const int threads = OneDnn::get(name).thread_limit();
  if (gathers)
    return {call.in.count, check.times(rows, fusion.inner), fusion.inner, in_place, threads};
  return {check.times(fusion.rows, fusion.columns), call.out.count, fusion.columns, !scatters,
          threads};
}

}  // namespace

InnerCollective check_fused(const Call& call, int rank, int size) {
  using Kind = Fusion::Kind;
  const auto is = [&](Collective collective, Kind kind) {
    return call.collective == collective && call.fusion->kind == kind && call.op == Reduce::sum;
  };
  if (is(Collective::all_gather, Kind::add)) return check_add(call, rank, size);
  if (is(Collective::all_reduce, Kind::add_rms_norm)) return check_add_rms_norm(call);
  for (const auto& [collective, name] :
       {std::pair{Collective::all_gather, "all_gather_matmul"},
        std::pair{Collective::reduce_scatter, "matmul_reduce_scatter"},
        std::pair{Collective::all_reduce, "matmul_all_reduce"}}) {
    if (is(collective, Kind::matmul)) return check_matmul(call, name, rank, size);
  }
  fail(ErrorCode::invalid_argument, "{}: there is no such fusion of it, or with that operator.",
       to_string(call.collective));
}

}  // namespace shoal::detail
