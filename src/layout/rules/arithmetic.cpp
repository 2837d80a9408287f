// The rules of pointwise operators, products, embedding and attention.
#include "layout/rules/rules.hpp"

namespace shoal::layouts {

std::string pointwise_rule(const OperatorCall& call, std::string_view notes) {
  const std::vector<std::string_view> inputs(call.inputs(), "...");
  return fmt::format("{} -> ...{}", join(inputs, ", "), notes);
}

namespace {

// With one tensor the other operand is a number, which each partial value would add again.
std::string add_rule(const OperatorCall& call, std::string_view) {
  call.expect_inputs(1, 2);
  return pointwise_rule(call, call.inputs() == 2 ? "; linear: 0 1" : "");
}

std::string mul_rule(const OperatorCall& call, std::string_view) {
  call.expect_inputs(1, 2);
  return pointwise_rule(call, call.inputs() == 2 ? "; linear: 0, 1" : "; linear: 0");
}

std::string div_rule(const OperatorCall& call, std::string_view) {
  call.expect_inputs(1, 2);
  return pointwise_rule(call, call.find("rounding_mode") != nullptr ? "" : "; linear: 0");
}

std::string matmul_rule(const OperatorCall& call, std::string_view) {
  call.expect_inputs(2, 2);
  const bool rows = call.ndim(0) > 1;
  const bool columns = call.ndim(1) > 1;
  return fmt::format("{}k, {} -> ...{}{}; k: sum; linear: 0, 1", rows ? "... m " : "",
                     columns ? "... k n" : "k", rows ? " m" : "", columns ? " n" : "");
}

// The rule's text for an operand that broadcasts to the dimensions `names`, of lengths `full`.
std::string broadcast_to(const Extents& shape, std::vector<std::string> names,
                         const Extents& full) {
  const int missing = std::max(count_of(names) - count_of(shape), 0);
  for (int back = 1; back <= count_of(names) - missing; ++back) {
    if (shape.end()[-back] == 1 && full.end()[-back] != 1) names.end()[-back] = "1";
  }
  names.erase(names.begin(), names.begin() + missing);
  return join(names, " ");
}

std::string linear_rule(const OperatorCall& call, std::string_view) {
  call.expect_inputs(2, 3);
  const bool matrix = call.ndim(1) > 1;
  std::string bias;
  if (call.inputs() == 3) {
    bias = ", " + (matrix ? broadcast_to(call.shapes[2], {"n"}, {call.shapes[1][0]}) : "");
  }
  return fmt::format("... k,{0} k{1} -> ...{0}; k: sum; linear: 0, 1{2}", matrix ? " n" : "", bias,
                     bias.empty() ? "" : "; bias: 2");
}

std::string addmm_rule(const OperatorCall& call, std::string_view) {
  call.expect_inputs(3, 3);
  if (call.ndim(1) != 2 || call.ndim(2) != 2) refuse("inputs 1 and 2 must be matrices.");
  const Extents full = {call.shapes[1][0], call.shapes[2][1]};
  return broadcast_to(call.shapes[0], {"m", "n"}, full) +
         ", m k, k n -> m n; k: sum; linear: 1, 2; bias: 0";
}

std::string embedding_rule(const OperatorCall& call, std::string_view) {
  // max_norm rewrites the rows that are looked up, which replicas must do alike.
  if (call.find("max_norm") != nullptr) return "v d, ... -> ... d; v: whole; d: whole; ...: whole";
  return "v d, ... -> ... d; v: sum, masked by offset; linear: 0";
}

std::string attention_rule(const OperatorCall& call, std::string_view) {
  call.expect_inputs(3, 4);
  const int least = call.flag("enable_gqa") ? 3 : 2;
  for (int input = 0; input < 3; ++input) {
    if (call.ndim(input) < least)
      refuse("input {} must have at least {} dimensions.", input, least);
  }
  // A single key head just broadcasts, which leaves the query's heads free.
  const bool grouped = least == 3 && call.shapes[1].end()[-3] != 1;
  const Extents& query = call.shapes[0];
  std::string mask;
  if (call.inputs() == 4) {
    std::vector<std::string> names = {"l", "s"};
    if (grouped) names.insert(names.begin(), "(h g)");
    const Extents full = {query.end()[-least], query.end()[-2], call.shapes[1].end()[-2]};
    mask = ", ... " + broadcast_to(call.shapes[3], std::move(names), full);
  }
  // A causal mask depends on each query's global position.
  return fmt::format("... {0}l e, ... {1}s e, ... {1}s f{2} -> ... {0}l f; e: whole; s: whole{3}",
                     grouped ? "(h g) " : "", grouped ? "h " : "", mask,
                     call.flag("is_causal") ? "; l: whole" : "");
}

constexpr BuiltInRule arithmetic_table[] = {
    {"pointwise abs acos addcdiv addcmul asin atan atan2 bitwise_and bitwise_not bitwise_or "
     "bitwise_xor ceil clamp clamp_max clamp_min cos cosh elu eq erf exp exp2 expm1 floor "
     "floor_divide fmod ge gelu gt hardtanh isfinite isinf isnan le leaky_relu lerp log log10 "
     "log1p log2 logical_and logical_not logical_or logical_xor lt masked_fill maximum minimum "
     "mish nan_to_num ne pow reciprocal relu remainder round rsqrt sigmoid sign silu sin sinh "
     "softplus sqrt square tan tanh trunc where",
     "", pointwise_rule},
    // A cast rounds, so it is not linear.
    {"to bfloat16 bool double float half int long", "... -> ..."},
    {"clone contiguous detach", "... -> ...; moves: 0"},
    {"neg", "... -> ...; linear: 0"},
    {"add sub rsub", "", add_rule},
    {"mul", "", mul_rule},
    {"div true_divide", "", div_rule},
    {"matmul", "", matmul_rule},
    {"mm", "m k, k n -> m n; k: sum; linear: 0, 1"},
    {"bmm", "b m k, b k n -> b m n; k: sum; linear: 0, 1"},
    {"dot", "k, k -> ; k: sum; linear: 0, 1"},
    {"linear", "", linear_rule},
    {"addmm", "", addmm_rule},
    {"embedding", "", embedding_rule},
    {"scaled_dot_product_attention attention", "", attention_rule},
    {"tril triu", "... m n -> ... m n; m: whole; n: whole; linear: 0"},
};

}  // namespace

std::span<const BuiltInRule> arithmetic_rules() { return arithmetic_table; }

}  // namespace shoal::layouts
