#include "layout/rule_parser.hpp"

#include "layout/text.hpp"

namespace shoal::layouts {
namespace {

class RuleParser {
 public:
  explicit RuleParser(std::string_view text) : scanner_("rule", text) {}

  ParsedRule read() {
    rule_.inputs = tensors();
    scanner_.expect("->");
    rule_.outputs = tensors();
    while (!scanner_.at_end()) {
      if (!scanner_.accept(";")) note();
    }
    return std::move(rule_);
  }

 private:
  std::string label() {
    return scanner_.accept(ellipsis) ? std::string(ellipsis) : scanner_.name();
  }
  bool at_label() { return scanner_.at(ellipsis) || scanner_.at_name(); }

  // The first note needs no ";" before it, so it is known by what follows its name.
  bool at_note() {
    if (!at_label()) return false;
    const Scanner before = scanner_;
    label();
    const bool found = scanner_.at(":") || scanner_.at("=");
    scanner_ = before;
    return found;
  }

  ParsedRule::Tensor tensor() {
    ParsedRule::Tensor dimensions;
    while (!at_note()) {
      if (at_label()) {
        if (scanner_.at(ellipsis) &&
            has(dimensions, ParsedRule::Dimension{std::string(ellipsis)})) {
          scanner_.expected("no second \"...\" in one tensor");
        }
        dimensions.push_back({label()});
      } else if (scanner_.accept("(")) {
        ParsedRule::Dimension& names = dimensions.emplace_back();
        do {
          names.push_back(scanner_.name());
        } while (!scanner_.accept(")"));
      } else if (scanner_.accept("1")) {
        dimensions.emplace_back();
      } else {
        break;
      }
    }
    return dimensions;
  }

  std::vector<ParsedRule::Tensor> tensors() {
    std::vector<ParsedRule::Tensor> all;
    do {
      all.push_back(tensor());
    } while (scanner_.accept(","));
    return all;
  }

  // Reads a list of the numbers of inputs or outputs, each below `count`.
  std::vector<int> numbers(int count) {
    std::vector<int> all;
    do {
      Scanner before = scanner_;
      const std::int64_t number = scanner_.integer();
      if (number >= count) before.expected(fmt::format("a number below {}", count));
      all.push_back(static_cast<int>(number));
    } while (scanner_.at_integer());
    return all;
  }

  void note() {
    std::string name = label();
    if (scanner_.accept("=")) return equation(std::move(name));
    scanner_.expect(":");
    if (name == "linear") return linearity(Reduce::sum);
    if (name == "moves") return linearity(std::nullopt);
    if (name == "bias") {
      rule_.biases = numbers(count_of(rule_.inputs));
    } else if (name == "indices") {
      rule_.indices = numbers(count_of(rule_.outputs));
    } else {
      if (!an_input_has(name)) refuse("the rule has a note on {}, which no input has.", name);
      rule_.notes.push_back({std::move(name), role()});
    }
  }

  bool an_input_has(const std::string& name) const {
    for (const ParsedRule::Tensor& tensor : rule_.inputs) {
      for (const ParsedRule::Dimension& dimension : tensor) {
        if (has(dimension, name)) return true;
      }
    }
    return false;
  }

  void linearity(std::optional<Reduce> op) {
    const std::size_t earlier = rule_.linear.size();
    do {
      rule_.linear.push_back({numbers(count_of(rule_.inputs)), op});
    } while (scanner_.accept(","));
    if (!op || !scanner_.accept_word("under")) return;
    const std::optional<Reduce> other = scanner_.accept_partial_op();
    if (!other) scanner_.expected("sum, prod, min or max");
    for (Linearity& each : std::span(rule_.linear).subspan(earlier)) each.op = other;
  }

  void equation(std::string name) {
    ParsedRule::Equation& equation =
        rule_.equations.emplace_back(ParsedRule::Equation{std::move(name)});
    if (scanner_.at_integer()) {
      equation.length = scanner_.integer();
      return;
    }
    do {
      equation.parts.push_back(scanner_.name());
    } while (scanner_.accept("+"));
    if (equation.parts.size() > 1 || !scanner_.accept("[")) return;
    OperatorPlan::Range& slice = equation.slice.emplace();
    slice.start = scanner_.integer();
    scanner_.expect(":");
    slice.stop = scanner_.integer();
    if (scanner_.accept(":")) slice.step = scanner_.integer();
    scanner_.expect("]");
  }

  Role role() {
    if (scanner_.accept_word("whole")) return {Role::whole};
    if (scanner_.accept_word("range")) return {Role::range};
    if (scanner_.accept_word("merge")) return merge();
    const std::optional<Reduce> op =
        scanner_.accept_word("mean") ? Reduce::avg : scanner_.accept_partial_op();
    if (!op) scanner_.expected("sum, mean, prod, min, max, merge, range or whole");
    const bool masked = op == Reduce::sum && scanner_.accept(",");
    if (masked) scanner_.expect("masked by offset");
    return {Role::reduce, *op, masked};
  }

  Role merge() {
    scanner_.expect("(");
    Role role{.kind = Role::merge, .summary = summary()};
    if (role.summary == Summary::best && scanner_.at_name()) role.count = scanner_.name();
    scanner_.expect(")");
    return role;
  }

  Summary summary() {
    if (scanner_.accept("count, mean, M2")) return Summary::moments;
    if (scanner_.accept("max, sum of exponentials")) return Summary::exponentials;
    std::vector<std::string_view> known;
    for (int each = 0; each <= static_cast<int>(Summary::weighted_mean); ++each) {
      known.push_back(to_string(static_cast<Summary>(each)));
      if (scanner_.accept_word(known.back())) return static_cast<Summary>(each);
    }
    scanner_.expected("one of " + join(known, ", "));
  }

  Scanner scanner_;
  ParsedRule rule_;
};

}  // namespace

ParsedRule parse_rule(std::string_view text) { return RuleParser(text).read(); }

}  // namespace shoal::layouts
