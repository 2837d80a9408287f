#include "elements.hpp"

#include <c10/util/accumulate.h>

#include "errors.hpp"

namespace shoal::pytorch {
namespace {

std::optional<DataType> counterpart_of(at::ScalarType scalar) {
  switch (scalar) {
    case at::kChar: return DataType::int8;
    case at::kShort: return DataType::int16;
    case at::kInt: return DataType::int32;
    case at::kLong: return DataType::int64;
    case at::kByte: return DataType::uint8;
    case at::kUInt16: return DataType::uint16;
    case at::kUInt32: return DataType::uint32;
    case at::kUInt64: return DataType::uint64;
    case at::kHalf: return DataType::float16;
    case at::kBFloat16: return DataType::bfloat16;
    case at::kFloat: return DataType::float32;
    case at::kDouble: return DataType::float64;
    case at::kBool: return DataType::boolean;
    default: return std::nullopt;
  }
}

Reduce counterpart_of(const char* call, c10d::ReduceOp::RedOpType op) {
  using Op = c10d::ReduceOp;
  switch (op) {
    case Op::SUM:
    case Op::PREMUL_SUM: return Reduce::sum;
    case Op::AVG: return Reduce::avg;
    case Op::PRODUCT: return Reduce::prod;
    case Op::MIN: return Reduce::min;
    case Op::MAX: return Reduce::max;
    case Op::BAND: return Reduce::bit_and;
    case Op::BOR: return Reduce::bit_or;
    case Op::BXOR: return Reduce::bit_xor;
    default: refuse(call, static_cast<int>(op), " is not a valid operator");
  }
}

double factor_of(const char* call, const c10d::ReduceOp& op) {
  const auto* given = dynamic_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
  if (given == nullptr) refuse(call, "PREMUL_SUM needs a factor");
  return given->tensor_factor.defined() ? given->tensor_factor.item<double>()
                                        : given->double_factor;
}

}  // namespace

DtypeInfo::DtypeInfo(at::ScalarType scalar) {
  const auto known = counterpart_of(c10::toRealValueType(scalar));
  is_opaque = !known;
  type = known.value_or(DataType::uint8);
  units = c10::elementSize(scalar) / size_of(type);
}

Counts counts_of_rows(const at::Tensor& tensor, at::IntArrayRef rows) {
  const std::size_t row =
      c10::multiply_integers(tensor.sizes().slice(1)) * DtypeInfo(tensor.scalar_type()).units;
  Counts counts(rows.begin(), rows.end());
  for (std::size_t& count : counts) count *= row;
  return counts;
}

std::string name_of(at::ScalarType scalar) { return std::string(c10::getDtypeNames(scalar).first); }

ReduceSpec::ReduceSpec(const char* call, const c10d::ReduceOp& asked, at::ScalarType scalar,
                       const Chip* chip)
    : op(counterpart_of(call, asked.op_)) {
  const DtypeInfo dtype(scalar);
  if (dtype.is_opaque) {
    refuse(call, name_of(scalar), " can be moved but not reduced. Convert it to a wider type");
  }
  const bool is_linear = op == Reduce::sum || op == Reduce::avg;
  if (!can_reduce(dtype.type, op) || (c10::isComplexType(scalar) && !is_linear)) {
    refuse(call, to_string(op), " is not defined for ", name_of(scalar));
  }
  if (asked.op_ == c10d::ReduceOp::PREMUL_SUM) {
    if (!is_float(dtype.type)) refuse(call, "PREMUL_SUM is not defined for ", name_of(scalar));
    factor = factor_of(call, asked);
  }
  if (chip != nullptr) chip->check_reduces(call, dtype.type);
}

Combine ReduceSpec::local_form(const char* call) const {
  using at::Tensor;
  if (!factor) {
    switch (op) {
      case Reduce::sum: return [](Tensor& into, const Tensor& other) { into.add_(other); };
      case Reduce::prod: return [](Tensor& into, const Tensor& other) { into.mul_(other); };
      case Reduce::min: return [](Tensor& into, const Tensor& b) { into.copy_(into.minimum(b)); };
      case Reduce::max: return [](Tensor& into, const Tensor& b) { into.copy_(into.maximum(b)); };
      case Reduce::bit_and: return [](Tensor& into, const Tensor& b) { into.bitwise_and_(b); };
      case Reduce::bit_or: return [](Tensor& into, const Tensor& b) { into.bitwise_or_(b); };
      case Reduce::bit_xor: return [](Tensor& into, const Tensor& b) { into.bitwise_xor_(b); };
      default: break;
    }
  }
  refuse(call, "AVG and PREMUL_SUM take one tensor from each rank");
}

}  // namespace shoal::pytorch
