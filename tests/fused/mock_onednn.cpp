#include "mock_onednn.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <map>

using Mock = shoal::test::MockOneDnn;

extern "C" {
Mock mock_onednn;
}

namespace {

using Size = std::int64_t;
constexpr int invalid_arguments = 2, unimplemented = 3;
constexpr std::size_t scratchpad_bytes = 100;

struct Layout {
  Size sizes[2];
  Size strides[2];
  int type;
};
struct Attributes {
  bool sums = false;
  bool has_own_scratchpad = true;
  bool is_strict = false;
};
struct Primitive {
  Layout left, right, out;
  Attributes attributes;
};
struct Memory {
  template <class T>
  T& at(Size row, Size column) const {
    return static_cast<T*>(data)[row * layout.strides[0] + column * layout.strides[1]];
  }
  double get(Size row, Size column) const {
    if (layout.type == Mock::f32) return at<float>(row, column);
    if (layout.type == Mock::s8) return at<std::int8_t>(row, column);
    if (layout.type == Mock::u8) return at<std::uint8_t>(row, column);
    const std::uint32_t bits = at<std::uint16_t>(row, column);
    if (layout.type == Mock::bf16) return std::bit_cast<float>(bits << 16);
    return std::bit_cast<float>((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112;
  }
  // For finite values. Scaled down, a float16 has the same exponent bits as a float32.
  void set(Size row, Size column, double value) const {
    if (layout.type == Mock::s32) {
      // Through float32, as the real one does.
      at<std::int32_t>(row, column) = static_cast<std::int32_t>(static_cast<float>(value));
    } else if (layout.type == Mock::f32) {
      at<float>(row, column) = static_cast<float>(value);
    } else {
      const int dropped = layout.type == Mock::bf16 ? 16 : 13;
      const auto bits = std::bit_cast<std::uint32_t>(
          static_cast<float>(std::abs(value) * (dropped == 16 ? 1 : 0x1p-112)));
      const std::uint32_t size =
          (bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
      at<std::uint16_t>(row, column) = size | (value < 0 ? 0x8000 : 0);
    }
  }

  Layout layout;
  void* data;
};
struct ExecArg {
  int role;
  Memory* memory;
};

void multiply(const Memory& left, const Memory& right, const Memory& out, bool sums) {
  constexpr unsigned avx512_vnni = 0x40;
  const bool saturates = left.layout.type == Mock::u8 && (mock_onednn.isa & avx512_vnni) == 0;
  const Size inner = left.layout.sizes[1];
  for (Size row = 0; row < out.layout.sizes[0]; ++row) {
    for (Size column = 0; column < out.layout.sizes[1]; ++column) {
      const auto term = [&](Size k) {
        return k < inner ? left.get(row, k) * right.get(k, column) : 0;
      };
      double sum = sums ? out.get(row, column) : 0;
      for (Size k = 0; k < inner; k += 2) {
        const double pair = term(k) + term(k + 1);
        sum += saturates ? std::clamp(pair, -32768.0, 32767.0) : pair;
      }
      out.set(row, column, sum);
    }
  }
}

template <class T>
int make(T** object, T value) {
  *object = new T(value);
  return 0;
}

template <class T>
int destroy(T* object) {
  delete object;
  return 0;
}

const Layout scratchpad{};

}  // namespace

extern "C" {

int dnnl_sgemm(char /*left_form*/, char right_form, Size rows, Size columns, Size inner,
               float /*alpha*/, float* left, Size left_stride, float* right, Size right_stride,
               float beta, float* out, Size out_stride) {
  Layout layout{{inner, columns}, {right_stride, 1}, Mock::f32};
  if (right_form == 'T') std::swap(layout.strides[0], layout.strides[1]);
  multiply({{{rows, inner}, {left_stride, 1}, Mock::f32}, left}, {layout, right},
           {{{rows, columns}, {out_stride, 1}, Mock::f32}, out}, beta != 0);
  return 0;
}

unsigned dnnl_get_effective_cpu_isa() { return mock_onednn.isa; }
int dnnl_engine_create(void** engine, int /*kind*/, std::size_t /*index*/) {
  *engine = &mock_onednn;
  return 0;
}
int dnnl_stream_create(int** stream, void* /*engine*/, unsigned /*flags*/) {
  return make(stream, 0);
}
int dnnl_stream_wait(int* /*stream*/) { return 0; }
int dnnl_stream_destroy(int* stream) { return destroy(stream); }

int dnnl_post_ops_create(bool** sums) { return make(sums, false); }
int dnnl_post_ops_append_sum(bool* sums, float scale, std::int32_t zero_point, int type) {
  *sums = true;
  return scale == 1 && zero_point == 0 && type == 0 ? 0 : invalid_arguments;
}
int dnnl_post_ops_destroy(bool* sums) { return destroy(sums); }

int dnnl_primitive_attr_create(Attributes** attributes) { return make(attributes, {}); }
int dnnl_primitive_attr_set_scratchpad_mode(Attributes* attributes, int mode) {
  attributes->has_own_scratchpad = mode == 0;
  return 0;
}
int dnnl_primitive_attr_set_fpmath_mode(Attributes* attributes, int mode) {
  attributes->is_strict = mode == 0;
  return 0;
}
int dnnl_primitive_attr_set_post_ops(Attributes* attributes, const bool* sums) {
  attributes->sums = *sums;
  return 0;
}
int dnnl_primitive_attr_destroy(Attributes* attributes) { return destroy(attributes); }

int dnnl_memory_desc_create_with_strides(Layout** layout, int /*dimensions*/, const Size* sizes,
                                         int type, const Size* strides) {
  return make(layout, {{sizes[0], sizes[1]}, {strides[0], strides[1]}, type});
}
std::size_t dnnl_memory_desc_get_size(const Layout* /*scratchpad*/) { return scratchpad_bytes; }
int dnnl_memory_desc_destroy(Layout* layout) { return destroy(layout); }

int dnnl_memory_create(Memory** memory, const Layout* layout, void* /*engine*/, void* data) {
  return make(memory, {*layout, data});
}
int dnnl_memory_set_data_handle(Memory* memory, void* data) {
  memory->data = data;
  return 0;
}
int dnnl_memory_destroy(Memory* memory) { return destroy(memory); }

int dnnl_matmul_primitive_desc_create(Primitive** descriptor, void* /*engine*/, const Layout* left,
                                      const Layout* right, const Layout* /*bias*/,
                                      const Layout* out, const Attributes* attributes) {
  const bool has_types = left->type == Mock::u8
                             ? right->type == Mock::s8 && out->type == Mock::s32
                             : right->type == left->type && left->type <= Mock::f32 &&
                                   (out->type == left->type || out->type == Mock::f32);
  if (!has_types || left->sizes[1] == mock_onednn.refused_inner) return unimplemented;
  return make(descriptor, {*left, *right, *out, *attributes});
}
int dnnl_primitive_desc_query(const Primitive* /*descriptor*/, int /*what*/, int /*index*/,
                              const char** name) {
  *name = mock_onednn.implementation;
  return 0;
}
const Layout* dnnl_primitive_desc_query_md(const Primitive* descriptor, int what, int /*index*/) {
  return std::map<int, const Layout*>{{129, &descriptor->left},
                                      {131, &descriptor->right},
                                      {133, &descriptor->out},
                                      {136, &scratchpad}}
      .at(what);
}
int dnnl_primitive_desc_destroy(Primitive* descriptor) { return destroy(descriptor); }

int dnnl_primitive_create(Primitive** primitive, const Primitive* descriptor) {
  ++mock_onednn.created;
  return make(primitive, *descriptor);
}
int dnnl_primitive_execute(const Primitive* primitive, int* /*stream*/, int count,
                           const ExecArg* arguments) {
  std::map<int, Memory*> by_role;
  for (int i = 0; i < count; ++i) by_role[arguments[i].role] = arguments[i].memory;
  const Attributes& attributes = primitive->attributes;
  if (attributes.has_own_scratchpad || !attributes.is_strict) return invalid_arguments;
  std::memset(by_role.at(80)->data, 0, scratchpad_bytes);
  multiply(*by_role.at(1), *by_role.at(33), *by_role.at(17), attributes.sums);
  ++mock_onednn.executed[primitive->left.type];
  if (primitive->out.type < Mock::f32) ++mock_onednn.rounded;
  return 0;
}
int dnnl_primitive_destroy(Primitive* primitive) { return destroy(primitive); }

}  // extern "C"
