// The rules of pointwise operators, products, embedding and attention.
#include <cctype>
#include <map>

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

// `form` is what remains of "b m k, b k n" after the product, or of "m k, k" if it is "m".
std::string added_product_rule(const OperatorCall& call, std::string_view form) {
  call.expect_inputs(3, 3);
  const bool batched = form != "m";
  if (call.ndim(1) != (batched ? 3 : 2) || call.ndim(2) != (batched ? 3 : 1))
    refuse("inputs 1 and 2 must be {}.", batched ? "batches of matrices" : "a matrix and a vector");
  std::vector<std::string> names = {"m"};
  Extents full = {call.shapes[1].end()[-2]};
  if (batched) {
    names.emplace_back("n");
    full.push_back(call.shapes[2][2]);
  }
  if (form == "b m n") {
    names.insert(names.begin(), "b");
    full.insert(full.begin(), call.shapes[1][0]);
  }
  return fmt::format("{}, {} -> {}; k: sum{}; bias: 0", broadcast_to(call.shapes[0], names, full),
                     batched ? "b m k, b k n" : "m k, k", form, form == "m n" ? "; b: sum" : "");
}

// An einsum's terms as lists of letters, in which "." stands for "...". The last is the output.
std::vector<std::string> einsum_terms(std::string equation) {
  std::erase(equation, ' ');
  const bool has_output = equation.find("->") != std::string::npos;
  std::vector<std::string> terms(1);
  for (std::string_view rest = equation; !rest.empty();) {
    const std::size_t length = rest.starts_with("...") ? 3 : rest.starts_with("->") ? 2 : 1;
    if (length == 2 || rest[0] == ',') {
      terms.emplace_back();
    } else if (length == 3 || std::isalpha(static_cast<unsigned char>(rest[0])) != 0) {
      terms.back() += rest[0];
    } else {
      refuse("the equation \"{}\" may have only letters, commas, ... and ->.", equation);
    }
    rest.remove_prefix(length);
  }
  if (has_output) return terms;
  std::string letters = join(terms, "");
  std::ranges::sort(letters);
  std::string& output = terms.emplace_back(".");
  for (const char letter : letters) {
    if (letter != '.' && std::ranges::count(letters, letter) == 1) output += letter;
  }
  return terms;
}

std::string einsum_rule(const OperatorCall& call, std::string_view) {
  if (call.find("equation") == nullptr) refuse("the argument equation is missing.");
  const std::vector<std::string> terms = einsum_terms(call.word("equation", ""));
  call.expect_inputs(count_of(terms) - 1, count_of(terms) - 1);
  const auto is_single = [&](int input, int at) {
    if (input == call.inputs() || terms[input][at] == '.') return false;
    const bool after_dots = terms[input].find('.') < static_cast<std::size_t>(at);
    const int dimension = after_dots ? at + call.ndim(input) - count_of(terms[input]) : at;
    return dimension >= 0 && dimension < call.ndim(input) && call.shapes[input][dimension] == 1;
  };
  // A letter broadcasts from where its length is 1 to where it is not.
  std::map<char, bool> is_long;
  for (int input = 0; input < call.inputs(); ++input) {
    for (int at = 0; at < count_of(terms[input]); ++at)
      is_long[terms[input][at]] |= !is_single(input, at);
  }
  const auto name_of = [](char x) { return x == '.' ? std::string("...") : std::string(1, x); };
  std::string text;
  for (int term = 0; term < count_of(terms); ++term) {
    text += term == 0 ? "" : term < call.inputs() ? ", " : " -> ";
    for (int at = 0; at < count_of(terms[term]); ++at) {
      const char letter = terms[term][at];
      text += at > 0 ? " " : "";
      text += is_single(term, at) && is_long[letter] ? "1" : name_of(letter);
    }
  }
  for (const auto& entry : is_long) {
    if (!has(terms.back(), entry.first)) text += fmt::format("; {}: sum", name_of(entry.first));
  }
  return text;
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
    {"addmv", "m", added_product_rule},
    {"addbmm", "m n", added_product_rule},
    {"baddbmm", "b m n", added_product_rule},
    {"mv", "m k, k -> m; k: sum; linear: 0, 1"},
    {"outer ger", "m, n -> m n"},
    {"einsum", "", einsum_rule},
    {"embedding", "", embedding_rule},
    {"scaled_dot_product_attention attention", "", attention_rule},
    {"tril triu", "... m n -> ... m n; m: whole; n: whole; linear: 0"},
};

}  // namespace

std::span<const BuiltInRule> arithmetic_rules() { return arithmetic_table; }

}  // namespace shoal::layouts
