// The table of kernels. Highway compiles this file once for each instruction set in targets.hpp.
#include "kernels/kernels.hpp"

#include <cstdint>
#include <type_traits>

#include "base/fail.hpp"
#include "base/float_mode.hpp"
#include "base/partials.hpp"
#include "kernels/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/kernels.cpp"
#include <hwy/foreach_target.h>

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include "kernels/loops-inl.hpp"
#include "kernels/partials-inl.hpp"
#include "kernels/rows-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace shoal::detail::HWY_NAMESPACE {
namespace {

// `kernel`, whatever the calling thread's floating-point mode.
template <auto kernel, class... Arguments>
void in_default_mode(Arguments... arguments) {
  const DefaultFloatMode mode;
  kernel(arguments...);
}

// Types share a kernel wherever their bits would be the same.
template <class T, Reduce op>
constexpr ReduceKernel integer_kernel() {
  if constexpr (op == Reduce::avg) {
    return average_integers<T>;
  } else if constexpr (op == Reduce::min || op == Reduce::max) {
    return reduce<IntegerOperator<T, op>>;
  } else if constexpr (op == Reduce::sum || op == Reduce::prod) {
    return reduce<IntegerOperator<std::make_unsigned_t<T>, op>>;
  } else {
    return reduce<IntegerOperator<std::uint8_t, op>>;
  }
}

constexpr void add(Kernels& table, DataType type, Reduce op, ReduceKernel kernel) {
  table.reduce[static_cast<int>(type)][static_cast<int>(op)] = kernel;
  table.reduce_in_default_mode[static_cast<int>(type)][static_cast<int>(op)] = kernel;
}

template <class Form, DataType type, Reduce op>
constexpr void add_partials(Kernels& table) {
  static_assert(sizeof(typename Form::Wide) == partial_width(type, op) * size_of(type));
  table.reduce_partials[static_cast<int>(type)][static_cast<int>(op)] = reduce_partials<Form>;
}

template <class T, Reduce... ops>
constexpr void add_integer_operators(Kernels& table) {
  (add(table, data_type_of<T>(), ops, integer_kernel<T, ops>()), ...);
  add_partials<WideIntegerAverage<T>, data_type_of<T>(), Reduce::avg>(table);
}

template <class... Ts>
constexpr void add_integers(Kernels& table) {
  (add_integer_operators<Ts, Reduce::sum, Reduce::prod, Reduce::min, Reduce::max, Reduce::avg,
                         Reduce::bit_and, Reduce::bit_or, Reduce::bit_xor>(table),
   ...);
}

template <class Format, DataType type, Reduce op>
constexpr void add_arithmetic(Kernels& table) {
  using Op =
      std::conditional_t<op == Reduce::avg, FloatAverage<Format>, FloatArithmetic<Format, op>>;
  add(table, type, op, in_default_mode<reduce<Op>, const Reduction&>);
  table.reduce_in_default_mode[static_cast<int>(type)][static_cast<int>(op)] = reduce<Op>;
  if constexpr (partial_width(type, op) != 0) add_partials<WideFloat<Format, op>, type, op>(table);
}

template <class Format, DataType type>
constexpr void add_float(Kernels& table) {
  add_arithmetic<Format, type, Reduce::sum>(table);
  add_arithmetic<Format, type, Reduce::prod>(table);
  add_arithmetic<Format, type, Reduce::avg>(table);
  add(table, type, Reduce::min, reduce<FloatExtreme<Format, Reduce::min>>);
  add(table, type, Reduce::max, reduce<FloatExtreme<Format, Reduce::max>>);
  if constexpr (std::is_same_v<typename Format::Real, float>) {
    table.rows[static_cast<int>(type)] = {in_default_mode<widen_row<Format>>,
                                          in_default_mode<narrow_row<Format>>};
  }
}

constexpr void add_bool(Kernels& table) {
  for (const Reduce op : {Reduce::sum, Reduce::max, Reduce::bit_or}) {
    add(table, DataType::boolean, op, reduce<BoolOperator<Reduce::bit_or>>);
  }
  for (const Reduce op : {Reduce::prod, Reduce::min, Reduce::bit_and}) {
    add(table, DataType::boolean, op, reduce<BoolOperator<Reduce::bit_and>>);
  }
  add(table, DataType::boolean, Reduce::bit_xor, reduce<BoolOperator<Reduce::bit_xor>>);
}

void finish_streaming() { hwy::FlushStream(); }

constexpr Kernels make_kernels() {
  Kernels table{};
  add_integers<std::int8_t, std::int16_t, std::int32_t, std::int64_t>(table);
  add_integers<std::uint8_t, std::uint16_t, std::uint32_t, std::uint64_t>(table);
  add_float<Float16Format, DataType::float16>(table);
  add_float<BFloat16Format, DataType::bfloat16>(table);
  add_float<Float32Format, DataType::float32>(table);
  add_float<Float64Format, DataType::float64>(table);
  add_bool(table);
  table.copy = copy;
  table.recv_copy_send = integer_kernel<std::uint8_t, Reduce::bit_or>();
  table.rms_norm = in_default_mode<rms_norm_row>;
  table.finish_streaming = finish_streaming;
  return table;
}

const Kernels& target_kernels() {
  static constexpr Kernels table = make_kernels();
  return table;
}

}  // namespace
}  // namespace shoal::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::detail {

HWY_EXPORT(target_kernels);

const Kernels& best_kernels() {
#if HWY_ARCH_X86
  if (!__builtin_cpu_supports("ssse3")) {
    fail(ErrorCode::unsupported,
         "Shoal needs a processor with SSSE3. In a virtual machine, choose a newer CPU model.");
  }
#endif
  return HWY_DYNAMIC_DISPATCH(target_kernels)();
}

}  // namespace shoal::detail
#endif
