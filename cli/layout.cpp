// `shoal layout`: what an operator does to layouts, with no ranks started.
#include <fmt/core.h>

#include <nlohmann/json.hpp>
#include <optional>

#include "commands.hpp"
#include "errors.hpp"
#include "shoal/infer.hpp"
#include "text.hpp"

namespace shoal::cli {
namespace {

using Json = nlohmann::ordered_json;

struct Operands {
  std::vector<TensorSpec> tensors;
  OperatorArguments arguments;
};

// Reads "2,3", "2x3", "(2,)" or "[]".
std::optional<Extents> read_integers(std::string text) {
  std::erase(text, ' ');
  const bool enclosed = (text.starts_with('(') && text.ends_with(')')) ||
                        (text.starts_with('[') && text.ends_with(']'));
  std::string_view rest = text;
  if (enclosed) rest = rest.substr(1, rest.size() - 2);
  Extents numbers;
  while (!rest.empty()) {
    const std::string_view first = rest.substr(0, rest.find_first_of(",x"));
    const std::optional<std::int64_t> number = whole_text_as<std::int64_t>(first);
    if (!number) return std::nullopt;
    numbers.push_back(*number);
    rest.remove_prefix(std::min(first.size() + 1, rest.size()));
  }
  return numbers;
}

OperatorArgument read_value(const std::string& text) {
  if (text == "None" || text.empty()) return {};
  if (text == "true" || text == "True") return true;
  if (text == "false" || text == "False") return false;
  if (const auto integer = whole_text_as<std::int64_t>(text)) return *integer;
  if (const auto real = whole_text_as<double>(text)) return *real;
  if (const auto integers = read_integers(text)) return *integers;
  return text;
}

TensorSpec read_tensor(const std::string& word, const Mesh& mesh, DataType type) {
  const std::size_t colon = word.find(':');
  const std::string lengths = word.substr(0, colon);
  const std::optional<Extents> shape = lengths == "scalar" ? Extents() : read_integers(lengths);
  if (!shape) refuse("\"{}\" is neither a tensor, as 8x16:dp,- nor an argument, as dim=1.", word);
  if (colon == std::string::npos) {
    refuse("the layout of the tensor {} is missing. Write SHAPE:LAYOUT, as 8x16:dp,-.", word);
  }
  std::string layout = word.substr(colon + 1);
  if (const std::size_t second = layout.find(':'); second != std::string::npos) {
    type = parse_data_type(layout.substr(second + 1));
    layout.erase(second);
  }
  return {*shape, mesh.layout(layout), type};
}

// A word is NAME=VALUE, or SHAPE:LAYOUT with an optional :TYPE in place of `type`.
Operands read_operands(const std::vector<std::string>& words, const Mesh& mesh, DataType type) {
  Operands operands;
  for (const std::string& word : words) {
    const std::size_t equals = word.find('=');
    if (equals == std::string::npos) {
      operands.tensors.push_back(read_tensor(word, mesh, type));
      continue;
    }
    std::string name = word.substr(0, equals);
    for (const auto& argument : operands.arguments) {
      if (argument.first == name) refuse("the argument {} is given twice.", name);
    }
    operands.arguments.emplace_back(std::move(name), read_value(word.substr(equals + 1)));
  }
  return operands;
}

Json tensor_json(const TensorSpec& tensor) {
  auto map = Json::array();
  for (const std::vector<int>& axes : tensor.layout.tensor_map()) {
    map.push_back(axes.size() == 1 ? Json(axes[0]) : Json(axes));
  }
  return {{"shape", tensor.shape},
          {"type", to_string(tensor.type)},
          {"layout", to_string(tensor.layout)},
          {"tensor_map", map}};
}

Json plan_json(const OperatorPlan& plan, const Mesh& mesh, Policy policy) {
  const auto list = Json::array();
  Json json = {{"op", plan.op},
               {"mesh", to_string(mesh)},
               {"policy", to_string(policy)},
               {"rule", plan.rule},
               {"inputs", list},
               {"outputs", list},
               {"collectives", list},
               {"bytes_received", plan.bytes_received}};
  for (const Redistribution& input : plan.inputs) {
    json["inputs"].push_back(tensor_json(input.from));
    json["inputs"].back()["used_as"] = to_string(input.to.layout);
  }
  for (const TensorSpec& output : plan.outputs) json["outputs"].push_back(tensor_json(output));
  for (const Collective each : plan.collectives) json["collectives"].push_back(to_string(each));
  return json;
}

// A redistribution in the form of an operator's plan, so that both are printed alike.
OperatorPlan redistribution_plan(const Operands& operands, const Mesh& mesh,
                                 const std::string& to) {
  if (operands.tensors.size() != 1 || !operands.arguments.empty()) {
    refuse("redistribute takes one tensor, and --to.");
  }
  const Redistribution move = plan_redistribution(operands.tensors[0], mesh.layout(to));
  OperatorPlan plan{"redistribute", "... -> ...", {move}, {move.to}};
  for (const Redistribution::Step& step : move.steps) {
    if (step.collective) plan.collectives.push_back(*step.collective);
  }
  plan.bytes_received = move.bytes_received();
  return plan;
}

// The tensors that --draw and --plot show.
struct TitledTensors {
  explicit TitledTensors(const OperatorPlan& plan) {
    for (std::size_t index = 0; index < plan.inputs.size(); ++index) {
      const Redistribution& input = plan.inputs[index];
      add(input.from, fmt::format("input {}", index));
      const bool shown_anyway = input.to == input.from || input.to == plan.outputs[0];
      if (!shown_anyway) add(input.to, fmt::format("input {} as it is used", index));
    }
    for (std::size_t index = 0; index < plan.outputs.size(); ++index) {
      add(plan.outputs[index], fmt::format("output {}", index));
    }
  }

  void add(const TensorSpec& tensor, std::string title) {
    tensors.push_back(tensor);
    titles.push_back(std::move(title));
  }

  std::vector<TensorSpec> tensors;
  std::vector<std::string> titles;
};

}  // namespace

int layout(const LayoutOptions& options) {
  if (options.list) {
    for (const std::string& name : rule_names()) fmt::print("{}\n", name);
    return 0;
  }
  if (options.op.empty()) refuse("name an operator. `shoal layout --list` lists them.");
  if (options.mesh.empty()) refuse("the mesh is missing. Give it as --mesh dp=2,tp=4.");
  if (options.to.has_value() != (options.op == "redistribute")) {
    refuse("the operator redistribute needs --to, and no other takes it.");
  }
  const Mesh mesh = Mesh::parse(options.mesh);
  const Policy policy = parse_policy(options.policy);
  const Operands operands = read_operands(options.words, mesh, parse_data_type(options.type));
  if (!options.rule.empty()) register_rule(options.op, options.rule);
  if (!options.to && !has_rule(options.op)) {
    refuse("there is no rule for \"{}\". --list lists the operators, and --rule adds one.",
           options.op);
  }
  const OperatorPlan plan = options.to
                                ? redistribution_plan(operands, mesh, *options.to)
                                : *infer(options.op, operands.tensors, operands.arguments, policy);
  const TitledTensors drawn(plan);
  if (!options.plot.empty()) write_plot(options.plot, draw_svg(drawn.tensors, drawn.titles));
  if (options.json) {
    const auto replace = Json::error_handler_t::replace;
    fmt::print("{}\n", plan_json(plan, mesh, policy).dump(2, ' ', false, replace));
    return 0;
  }
  fmt::print("{}", to_string(plan));
  for (std::size_t index = 0; index < drawn.tensors.size() && options.draw; ++index) {
    fmt::print("\n{}: {}", drawn.titles[index], draw_text(drawn.tensors[index]));
  }
  return 0;
}

}  // namespace shoal::cli
