#include "fused/onednn_primitives.hpp"

#include <algorithm>
#include <new>
#include <string_view>

namespace shoal::detail {
namespace {

using DnnlObject = std::unique_ptr<void, int (*)(void*)>;

// Values from dnnl_types.h, the same in versions 2 and 3.
namespace dnnl {
constexpr int invalid_arguments = 2, unimplemented = 3;
constexpr int max_dimensions = 12;
constexpr int stream_in_order = 1;
constexpr int scratchpad_mode_user = 1;
constexpr int fpmath_mode_strict = 0;
constexpr int query_impl_info_str = 8;
constexpr int query_src_md = 129, query_weights_md = 131, query_dst_md = 133;
constexpr int query_scratchpad_md = 136;
constexpr int arg_src = 1, arg_weights = 33, arg_dst = 17, arg_scratchpad = 80;
// More than version 2's structs take.
constexpr std::size_t descriptor_bytes = 8 << 10;

int code_of(DataType type) {
  constexpr std::array types{DataType::float16, DataType::bfloat16, DataType::float32,
                             DataType::int32,   DataType::int8,     DataType::uint8};
  return static_cast<int>(std::ranges::find(types, type) - types.begin()) + 1;
}
}  // namespace dnnl

// A call has up to eight shapes of tile, and a model a few shapes of call.
constexpr std::size_t max_primitives = 64;

template <class Create, class... Arguments>
DnnlObject create(Create create_object, int (*destroy)(void*), Arguments... arguments) {
  void* object = nullptr;
  OneDnn::check(create_object(&object, arguments...));
  return {object, destroy};
}

DnnlObject version_2_descriptor() {
  return {operator new(dnnl::descriptor_bytes), [](void* memory) {
            operator delete(memory);
            return 0;
          }};
}

DnnlObject describe_matrix(const OneDnn& library, InputMatrix matrix, std::size_t rows,
                           std::size_t columns, bool is_transposed = false) {
  using Sizes = std::array<OneDnnApi::Size, dnnl::max_dimensions>;
  const Sizes sizes{static_cast<OneDnnApi::Size>(rows), static_cast<OneDnnApi::Size>(columns)};
  const auto stride = static_cast<OneDnnApi::Size>(matrix.stride);
  const Sizes strides = is_transposed ? Sizes{1, stride} : Sizes{stride, 1};
  const int type = dnnl::code_of(matrix.type);
  const OneDnnApi& api = library.api();
  if (!library.is_version_2()) {
    return create(api.v3.memory_desc_create_with_strides, api.v3.memory_desc_destroy, 2,
                  sizes.data(), type, strides.data());
  }
  DnnlObject descriptor = version_2_descriptor();
  OneDnn::check(
      api.v2.memory_desc_init_by_strides(descriptor.get(), 2, sizes.data(), type, strides.data()));
  return descriptor;
}

DnnlObject attributes_of(const OneDnn& library, const Gemm& gemm) {
  const OneDnnApi& api = library.api();
  DnnlObject attributes = create(api.primitive_attr_create, api.primitive_attr_destroy);
  // The library's own scratchpad would tie the primitive to the thread that made it.
  OneDnn::check(
      api.primitive_attr_set_scratchpad_mode(attributes.get(), dnnl::scratchpad_mode_user));
  // The program's default may allow oneDNN to round float32 inputs to 16 bits.
  if (api.primitive_attr_set_fpmath_mode != nullptr) {
    OneDnn::check(api.primitive_attr_set_fpmath_mode(attributes.get(), dnnl::fpmath_mode_strict));
  }
  if (gemm.accumulates) {
    const DnnlObject sum = create(api.post_ops_create, api.post_ops_destroy);
    OneDnn::check(library.is_version_2() ? api.v2.post_ops_append_sum(sum.get(), 1)
                                         : api.v3.post_ops_append_sum(sum.get(), 1, 0, 0));
    OneDnn::check(api.primitive_attr_set_post_ops(attributes.get(), sum.get()));
  }
  return attributes;
}

bool is_suitable(const OneDnn& library, const Gemm& gemm, std::string_view implementation) {
  const DataType type = gemm.right.type;
  // AMX takes 64 bytes of a row at a time. Where a row ends within those, and the right matrix is
  // not transposed, oneDNN 3.13's result can depend on what its scratchpad held before.
  const bool has_ragged_rows = !gemm.right_is_transposed && gemm.inner * size_of(type) % 64 != 0;
  if (has_ragged_rows && implementation.find("amx") != std::string_view::npos) return false;
  if (implementation.find("ref") != std::string_view::npos) return false;
  if (type == DataType::bfloat16) return !library.emulates_bfloat16();
  // This one, of version 3, takes a fifth longer than `sgemm`.
  return type != DataType::float32 || !implementation.ends_with(":avx2");
}

// Null unless oneDNN has a fast implementation.
DnnlObject describe_product(const OneDnn& library, const Gemm& gemm) {
  const OneDnnApi& api = library.api();
  const DnnlObject left = describe_matrix(library, gemm.left, gemm.rows, gemm.inner);
  const DnnlObject right =
      describe_matrix(library, gemm.right, gemm.inner, gemm.columns, gemm.right_is_transposed);
  const DnnlObject out = describe_matrix(library, gemm.out, gemm.rows, gemm.columns);
  const DnnlObject attributes = attributes_of(library, gemm);
  void* made = nullptr;
  int status = 0;
  if (library.is_version_2()) {
    const DnnlObject matmul = version_2_descriptor();
    status = api.v2.matmul_desc_init(matmul.get(), left.get(), right.get(), nullptr, out.get());
    if (status == 0) {
      status = api.v2.primitive_desc_create(&made, matmul.get(), attributes.get(), library.engine(),
                                            nullptr);
    }
  } else {
    status = api.v3.matmul_primitive_desc_create(&made, library.engine(), left.get(), right.get(),
                                                 nullptr, out.get(), attributes.get());
  }
  // Types that a version cannot combine count as invalid arguments.
  if (status == dnnl::unimplemented || status == dnnl::invalid_arguments) return {nullptr, nullptr};
  OneDnn::check(status);
  DnnlObject descriptor(made, api.primitive_desc_destroy);
  const char* implementation = nullptr;
  OneDnn::check(api.primitive_desc_query(made, dnnl::query_impl_info_str, 0, &implementation));
  if (!is_suitable(library, gemm, implementation)) descriptor.reset();
  return descriptor;
}

}  // namespace

bool MatmulPrimitives::exist_for(const OneDnn& library, DataType right) {
  const auto probe = [&](DataType left_type, DataType right_type, DataType out_type) {
    constexpr std::size_t side = 256;
    return describe_product(library, {side,
                                      side,
                                      side,
                                      {nullptr, side, left_type},
                                      {nullptr, side, right_type},
                                      false,
                                      {nullptr, side, out_type}}) != nullptr;
  };
  static const bool float16 = probe(DataType::float16, DataType::float16, DataType::float32);
  static const bool bfloat16 = probe(DataType::bfloat16, DataType::bfloat16, DataType::float32);
  static const bool int8 = probe(DataType::uint8, DataType::int8, DataType::int32);
  return (right == DataType::float16 && float16) || (right == DataType::bfloat16 && bfloat16) ||
         (right == DataType::int8 && int8);
}

MatmulPrimitives::Entry MatmulPrimitives::make(const Key& key, const Gemm& gemm) const {
  Entry entry{key};
  const Object descriptor = describe_product(library_, gemm);
  if (!descriptor) return entry;
  const OneDnnApi& api = library_.api();
  entry.primitive = create(api.primitive_create, api.primitive_destroy, descriptor.get());
  for (const int query : {dnnl::query_src_md, dnnl::query_weights_md, dnnl::query_dst_md,
                          dnnl::query_scratchpad_md}) {
    void* const layout = api.primitive_desc_query_md(descriptor.get(), query, 0);
    if (query == dnnl::query_scratchpad_md) {
      entry.scratchpad_bytes = api.memory_desc_get_size(layout);
      if (entry.scratchpad_bytes == 0) break;
    }
    entry.memories.push_back(
        create(api.memory_create, api.memory_destroy, layout, library_.engine(), nullptr));
  }
  return entry;
}

const MatmulPrimitives::Entry& MatmulPrimitives::find(const Gemm& gemm, int threads) {
  const auto number = [](auto value) { return static_cast<std::size_t>(value); };
  const Key key{gemm.rows,
                gemm.inner,
                gemm.columns,
                gemm.left.stride,
                gemm.right.stride,
                gemm.out.stride,
                number(gemm.right.type),
                number(gemm.out.type),
                number(gemm.right_is_transposed),
                number(gemm.accumulates),
                number(threads)};
  auto found = std::ranges::find(entries_, key, &Entry::key);
  if (found == entries_.end()) {
    if (entries_.size() == max_primitives) entries_.pop_back();
    found = entries_.insert(entries_.end(), make(key, gemm));
  }
  std::rotate(entries_.begin(), found, found + 1);
  return entries_.front();
}

bool MatmulPrimitives::try_multiply(const Gemm& gemm, const OpenMpTeam& team) {
  // oneDNN tells a matrix's layout from its strides, which those of a vector leave open.
  if (gemm.inner == 1 || gemm.columns == 1) return false;
  const Entry& entry = find(gemm, team.threads());
  if (!entry.primitive) return false;
  const OneDnnApi& api = library_.api();
  if (!stream_) {
    stream_ =
        create(api.stream_create, api.stream_destroy, library_.engine(), dnnl::stream_in_order);
  }
  const std::array<const std::byte*, 4> data{gemm.left.data, gemm.right.data, gemm.out.data,
                                             scratchpad_.reserve(entry.scratchpad_bytes)};
  std::array<OneDnnApi::ExecArg, 4> arguments{{{dnnl::arg_src, nullptr},
                                               {dnnl::arg_weights, nullptr},
                                               {dnnl::arg_dst, nullptr},
                                               {dnnl::arg_scratchpad, nullptr}}};
  for (std::size_t i = 0; i < entry.memories.size(); ++i) {
    arguments[i].memory = entry.memories[i].get();
    OneDnn::check(api.memory_set_data_handle(arguments[i].memory, const_cast<std::byte*>(data[i])));
  }
  OneDnn::check(api.primitive_execute(entry.primitive.get(), stream_.get(),
                                      static_cast<int>(entry.memories.size()), arguments.data()));
  OneDnn::check(api.stream_wait(stream_.get()));
  return true;
}

}  // namespace shoal::detail
