#include "aclnn/tensor.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <numeric>

#include "errors.hpp"

namespace shoal::ascend {
namespace {

constexpr std::uint64_t max_dimensions = 64;
constexpr std::int64_t max_tensor_elements = std::int64_t{1} << 52;

DataType type_of(aclDataType type) {
  switch (type) {
    case ACL_FLOAT: return DataType::float32;
    case ACL_FLOAT16: return DataType::float16;
    case ACL_INT8: return DataType::int8;
    case ACL_INT32: return DataType::int32;
    case ACL_UINT8: return DataType::uint8;
    case ACL_INT16: return DataType::int16;
    case ACL_UINT16: return DataType::uint16;
    case ACL_UINT32: return DataType::uint32;
    case ACL_INT64: return DataType::int64;
    case ACL_UINT64: return DataType::uint64;
    case ACL_DOUBLE: return DataType::float64;
    case ACL_BOOL: return DataType::boolean;
    case ACL_BF16: return DataType::bfloat16;
    default: refuse(codes::invalid, "{} is not a valid aclDataType.", static_cast<int>(type));
  }
}

Sizes read_sizes(const std::int64_t* given, std::uint64_t count, std::string_view name) {
  if (count > max_dimensions) refuse(codes::invalid, "{} has {} dimensions.", name, count);
  if (count != 0) require(given, name);
  Sizes sizes(given, given + count);
  std::int64_t product = 1;
  for (const std::int64_t size : sizes) {
    if (size < 0 || __builtin_mul_overflow(product, std::max<std::int64_t>(size, 1), &product) ||
        product > max_tensor_elements) {
      refuse(codes::invalid, "{} is {}, which is no tensor's shape.", name, text_of(sizes));
    }
  }
  return sizes;
}

std::int64_t product_of(const Sizes& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), std::int64_t{1}, std::multiplies());
}

Sizes row_major(const Sizes& sizes) {
  Sizes strides(sizes.size(), 1);
  for (std::size_t index = sizes.size(); index > 1; --index) {
    strides[index - 2] = strides[index - 1] * sizes[index - 1];
  }
  return strides;
}

// The stride of a dimension of size 1 is never used.
bool is_row_major(const Sizes& sizes, const Sizes& strides) {
  const Sizes expected = row_major(sizes);
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    if (sizes[index] != 1 && strides[index] != expected[index]) return product_of(sizes) == 0;
  }
  return true;
}

}  // namespace

std::string text_of(const Sizes& sizes) { return fmt::format("[{}]", fmt::join(sizes, ", ")); }

bool TensorView::is_contiguous() const { return is_row_major(sizes, strides); }

bool TensorView::is_transposed() const {
  return sizes.size() == 2 && is_row_major({sizes[1], sizes[0]}, {strides[1], strides[0]});
}

}  // namespace shoal::ascend

using namespace shoal::ascend;

aclTensor* aclCreateTensor(const int64_t* viewDims, uint64_t viewDimsNum, aclDataType dataType,
                           const int64_t* strides, int64_t offset, aclFormat format,
                           const int64_t* storageDims, uint64_t storageDimsNum, void* data) {
  void* handle = nullptr;
  guarded(__func__, [&] {
    if (format != ACL_FORMAT_ND && format != ACL_FORMAT_NCHW) {
      refuse(codes::invalid, "{} is not a valid aclFormat.", static_cast<int>(format));
    }
    if (offset < 0 || offset > max_tensor_elements)
      refuse(codes::invalid, "the offset is {}.", offset);
    const auto tensor = std::make_shared<TensorView>();
    tensor->sizes = read_sizes(viewDims, viewDimsNum, "viewDims");
    tensor->strides = strides ? Sizes(strides, strides + viewDimsNum) : row_major(tensor->sizes);
    const std::int64_t count = product_of(tensor->sizes);
    const shoal::DataType type = type_of(dataType);
    // Callers often give the view's own shape for the storage, whatever the offset. So it is the
    // allocation that bounds a tensor, when an operator uses it.
    if (storageDims != nullptr) read_sizes(storageDims, storageDimsNum, "storageDims");
    auto* const first = data ? static_cast<std::byte*>(data) + offset * size_of(type) : nullptr;
    tensor->elements = {first, static_cast<std::size_t>(count), type};
    handle = shoal::HandleTable<TensorView>::add(tensor);
  });
  return static_cast<aclTensor*>(handle);
}

aclnnStatus aclDestroyTensor(const aclTensor* tensor) {
  // Programs destroy optional tensors whether or not they made them.
  if (tensor == nullptr) return ACLNN_SUCCESS;
  return aclnn_call(__func__, [&] { remove_object<TensorView>(tensor); });
}
