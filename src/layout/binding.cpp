#include "layout/binding.hpp"

#include <map>

#include "layout/pieces.hpp"
#include "layout/text.hpp"

namespace shoal::layouts {
namespace {

class RuleBinder {
 public:
  RuleBinder(const ParsedRule& rule, const OperatorCall& call) : rule_(rule), call_(call) {}

  BoundRule bind() {
    call_.expect_inputs(count_of(rule_.inputs), count_of(rule_.inputs));
    bind_ellipsis();
    for (int i = 0; i < count_of(rule_.inputs); ++i) inputs_.push_back(expand(rule_.inputs[i], i));
    for (const ParsedRule::Tensor& output : rule_.outputs) outputs_.push_back(expand(output, -1));
    for (const ParsedRule::Note& note : rule_.notes) apply(note);
    for (const ParsedRule::Equation& equation : rule_.equations) {
      if (equation.parts.empty()) named(equation.name).length = equation.length;
    }
    bind_input_lengths();
    for (const ParsedRule::Equation& equation : rule_.equations) {
      if (!equation.parts.empty()) derive(equation);
    }
    for (Factor& factor : bound_.factors) bind_to_argument(factor);
    mark_unshardable();
    for (const Term& input : inputs_) bound_.inputs.push_back(majors(input));
    for (const Term& output : outputs_) bound_.outputs.push_back(majors(output));
    for (const ParsedRule::Note& note : rule_.notes) add_merge(note.role);
    bound_.linear = rule_.linear;
    bound_.biases = rule_.biases;
    bound_.indices = rule_.indices;
    return std::move(bound_);
  }

 private:
  using Term = std::vector<std::vector<int>>;  // The factors of each dimension.

  int number_of(const std::string& name) {
    const auto [entry, added] = numbers_.try_emplace(name, count_of(bound_.factors));
    if (added) bound_.factors.push_back({name});
    return entry->second;
  }
  Factor& named(const std::string& name) { return bound_.factors[number_of(name)]; }

  static int ellipsis_in(const ParsedRule::Tensor& tensor) {
    const auto found = std::ranges::find(tensor, ParsedRule::Dimension{std::string(ellipsis)});
    return found == tensor.end() ? -1 : static_cast<int>(found - tensor.begin());
  }

  // The dimensions under "..." broadcast, and become the first factors, the rightmost first.
  void bind_ellipsis() {
    for (int input = 0; input < count_of(rule_.inputs); ++input) {
      const Extents& shape = call_.shapes[input];
      const int start = ellipsis_in(rule_.inputs[input]);
      const int written = count_of(rule_.inputs[input]) - (start >= 0 ? 1 : 0);
      const int covered = count_of(shape) - written;
      if (covered < 0 || (start < 0 && covered > 0)) {
        refuse("input {} has {} dimensions ({}), but must have {}{}.", input, shape.size(),
               shape_text(shape), start >= 0 ? "at least " : "", written);
      }
      for (int back = 0; back < covered; ++back) {
        if (back == broadcast_) bound_.factors.push_back({std::string(ellipsis), 1});
        broadcast_ = count_of(bound_.factors);
        std::int64_t& length = bound_.factors[back].length;
        const std::int64_t own = shape[start + covered - 1 - back];
        if (own != 1 && length != 1 && own != length) {
          refuse(
              "input {} ({}) does not broadcast with those before it: it has {} where they have "
              "{}.",
              input, shape_text(shape), own, length);
        }
        if (own != 1) length = own;
      }
    }
  }

  Term expand(const ParsedRule::Tensor& tensor, int input) {
    const int start = ellipsis_in(tensor);
    Term term;
    for (int index = 0; index < count_of(tensor); ++index) {
      if (index != start) {
        std::vector<int>& factors = term.emplace_back();
        for (const std::string& name : tensor[index]) factors.push_back(number_of(name));
        continue;
      }
      int back = input < 0 ? broadcast_ : call_.ndim(input) - count_of(tensor) + 1;
      while (back-- > 0) {
        const bool is_broadcast =
            input >= 0 && call_.shapes[input][term.size()] != bound_.factors[back].length;
        term.emplace_back(is_broadcast ? 0 : 1, back);
      }
    }
    return term;
  }

  void apply(const ParsedRule::Note& note) {
    if (note.name != ellipsis) named(note.name).role = note.role;
    for (int back = 0; back < broadcast_ && note.name == ellipsis; ++back) {
      bound_.factors[back].role = note.role;
    }
  }

  void bind_to_argument(Factor& factor) const {
    if (factor.length >= 0) return;
    factor.length = call_.integer(factor.name);
    if (factor.length < 0)
      refuse("{} must not be negative, but is {}.", factor.name, factor.length);
  }

  // Checks a dimension's length against its factors. One factor may be unknown, and is solved for.
  void bind_length(int input, int dimension) {
    const std::vector<int>& factors = inputs_[input][dimension];
    const std::int64_t length = call_.shapes[input][dimension];
    Factor* unknown = nullptr;
    Extents known;
    for (const int number : factors) {
      Factor& factor = bound_.factors[number];
      if (factors.size() > 1 && call_.find(factor.name) != nullptr) bind_to_argument(factor);
      if (factor.length < 0 && unknown == nullptr) {
        unknown = &factor;
        continue;
      }
      bind_to_argument(factor);
      known.push_back(factor.length);
    }
    const std::int64_t product = element_count(known);
    if (unknown != nullptr) unknown->length = product == 0 ? 0 : length / product;
    if (product * (unknown != nullptr ? unknown->length : 1) == length) return;
    refuse("dimension {} of input {} ({}) has length {}, but must have {}{}.", dimension, input,
           shape_text(call_.shapes[input]), length, unknown != nullptr ? "a multiple of " : "",
           product);
  }

  void bind_input_lengths() {
    for (const bool composite : {false, true}) {
      for (int input = 0; input < count_of(inputs_); ++input) {
        for (int dimension = 0; dimension < count_of(inputs_[input]); ++dimension) {
          if ((inputs_[input][dimension].size() > 1) == composite) bind_length(input, dimension);
        }
      }
    }
  }

  void derive(const ParsedRule::Equation& equation) {
    const int derived = number_of(equation.name);
    std::vector<int> parts;
    for (const std::string& name : equation.parts) {
      parts.push_back(number_of(name));
      const Factor& part = bound_.factors[parts.back()];
      if (part.length < 0 || part.follows >= 0 || !part.parts.empty()) {
        refuse("the rule makes {} from {}, which must be an input's own name.", equation.name,
               name);
      }
    }
    Factor& factor = bound_.factors[derived];
    if (factor.length >= 0) refuse("the rule gives {} a length twice.", equation.name);
    factor.role = {Role::range};
    if (equation.slice) return derive_slice(factor, parts[0], *equation.slice);
    factor.length = 0;
    factor.parts = parts;
    for (const int part : parts) {
      factor.length += bound_.factors[part].length;
      bound_.factors[part].follows = derived;
      bound_.factors[part].role = {Role::range};
    }
  }

  void derive_slice(Factor& factor, int from, const OperatorPlan::Range& slice) {
    Factor& source = bound_.factors[from];
    if (slice.step < 1 || slice.start > slice.stop || slice.stop > source.length) {
      refuse("[{}:{}:{}] is not a slice of a length of {}.", slice.start, slice.stop, slice.step,
             source.length);
    }
    factor.length = divide_up(slice.stop - slice.start, slice.step);
    factor.follows = from;
    factor.slice = slice;
    if (source.role.kind != Role::whole) source.role = {Role::range};
    // With several segments, a strided slice would not be one slice of the local tensor.
    if (slice.step > 1) source.allows_segments = false;
  }

  // Gives the role `whole` to each factor that the rule gives no way to shard.
  void mark_unshardable() {
    std::vector<Factor>& factors = bound_.factors;
    std::vector<int> in_inputs(factors.size());
    std::vector<int> in_outputs(factors.size());
    for (const Term& input : inputs_) count_uses(input, in_inputs);
    for (const Term& output : outputs_) count_uses(output, in_outputs);
    for (int number = 0; number < count_of(factors); ++number) {
      Factor& factor = factors[number];
      const Role::Kind kind = factor.role.kind;
      if (kind == Role::reduce && in_outputs[number] > 0) {
        refuse("the rule reduces over {}, so no output may have it.", factor.name);
      }
      // An output that lacked a sharded factor would differ between ranks that count as replicas.
      const bool everywhere = in_outputs[number] == count_of(outputs_) && in_inputs[number] > 0;
      if ((kind == Role::free || kind == Role::range) && !everywhere) factor.role = {Role::whole};
      if (kind == Role::merge && factor.role.summary == Summary::prefix)
        factor.allows_segments = false;
    }
  }

  // Counts the tensor once for each factor's leader. A factor that is minor, that repeats, or whose
  // minor factors are empty cannot be sharded.
  void count_uses(const Term& term, std::vector<int>& counts) {
    std::vector<int> seen;
    for (const std::vector<int>& dimension : term) {
      for (int index = 0; index < count_of(dimension); ++index) {
        const int leader = bound_.leader_of(dimension[index]);
        const bool mixes_empty = dimension.size() > 1 && stride_of(dimension) == 0;
        if (index > 0 || mixes_empty || has(seen, leader))
          bound_.factors[leader].role = {Role::whole};
        if (!has(seen, leader)) ++counts[leader];
        seen.push_back(leader);
      }
    }
  }

  std::int64_t stride_of(const std::vector<int>& dimension) const {
    Extents minors;
    for (int index = 1; index < count_of(dimension); ++index) {
      minors.push_back(bound_.factors[dimension[index]].length);
    }
    return element_count(minors);
  }

  BoundRule::Tensor majors(const Term& term) const {
    BoundRule::Tensor tensor;
    for (const std::vector<int>& dimension : term) {
      tensor.push_back({dimension.empty() ? -1 : dimension[0], stride_of(dimension)});
    }
    return tensor;
  }

  void add_merge(const Role& role) {
    if (role.kind != Role::merge) return;
    if (std::ranges::count(bound_.merges, role.summary, &OperatorPlan::Merge::summary) > 0) return;
    OperatorPlan::Merge merge{role.summary};
    if (role.summary == Summary::best) {
      if (!role.count.empty()) bind_to_argument(named(role.count));
      merge.count = role.count.empty() ? 1 : named(role.count).length;
    }
    for (int dimension = 0; dimension < count_of(inputs_[0]); ++dimension) {
      const int factor = bound_.inputs[0][dimension].factor;
      if (factor < 0) continue;
      const Role& own = bound_.factors[factor].role;
      if (own.kind == Role::merge && own.summary == role.summary)
        merge.dimensions.push_back(dimension);
    }
    bound_.merges.push_back(std::move(merge));
  }

  const ParsedRule& rule_;
  const OperatorCall& call_;
  BoundRule bound_;
  std::map<std::string, int> numbers_;
  int broadcast_ = 0;  // How many dimensions "..." stands for.
  std::vector<Term> inputs_;
  std::vector<Term> outputs_;
};

// Masks, slices and summaries are all taken of the first input.
void check_first_input_leads(const BoundRule& rule) {
  for (int number = 0; number < count_of(rule.factors); ++number) {
    const Factor& factor = rule.factors[number];
    if (!factor.role.masked && factor.role.kind != Role::merge && !factor.slice) continue;
    const int needed = factor.slice ? factor.follows : number;
    if (!has(rule.inputs[0], BoundRule::Dimension{needed, 1})) {
      refuse(
          "the rule masks, merges or slices {}, which must then be a dimension of the first input.",
          rule.factors[needed].name);
    }
  }
}

}  // namespace

Extents BoundRule::shape(const Tensor& tensor) const {
  Extents lengths;
  for (const auto& [factor, stride] : tensor) {
    lengths.push_back(factor < 0 ? 1 : element_count({factors[factor].length, stride}));
  }
  element_count(lengths);  // Refuses a shape that is too large.
  return lengths;
}

BoundRule bind_rule(const ParsedRule& rule, const OperatorCall& call) {
  BoundRule bound = RuleBinder(rule, call).bind();
  check_first_input_leads(bound);
  return bound;
}

}  // namespace shoal::layouts
