// `shoal layout`: what an operator does to layouts, with no ranks started.
#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "commands.hpp"
#include "errors.hpp"
#include "layout/words.hpp"

namespace shoal::cli {
namespace {

nlohmann::ordered_json tensor_json(const TensorSpec& tensor) {
  auto map = nlohmann::ordered_json::array();
  for (const std::vector<int>& axes : tensor.layout.tensor_map()) {
    map.push_back(axes.size() == 1 ? nlohmann::ordered_json(axes[0])
                                   : nlohmann::ordered_json(axes));
  }
  return {{"shape", tensor.shape},
          {"type", to_string(tensor.type)},
          {"layout", to_string(tensor.layout)},
          {"tensor_map", map}};
}

nlohmann::ordered_json plan_json(const OperatorPlan& plan, const Mesh& mesh, Policy policy) {
  const auto list = nlohmann::ordered_json::array();
  nlohmann::ordered_json json = {{"op", plan.op},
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

// As the plan of an operator that does nothing to its input but move it.
OperatorPlan moving_plan(const Operands& operands, const Mesh& mesh, const std::string& to) {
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

struct Gallery {
  explicit Gallery(const OperatorPlan& plan) {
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

void save_gallery(const Gallery& gallery, const std::string& path) {
  const std::string svg = draw_svg(gallery.tensors, gallery.titles);
  std::FILE* file = std::fopen(path.c_str(), "w");
  if (file == nullptr) refuse("cannot write {}: {}.", path, std::strerror(errno));
  const int written = std::fputs(svg.c_str(), file);
  checked(std::min(written, std::fclose(file)), "write the plot");
}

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
                                ? moving_plan(operands, mesh, *options.to)
                                : *infer(options.op, operands.tensors, operands.arguments, policy);
  const Gallery gallery(plan);
  if (!options.plot.empty()) save_gallery(gallery, options.plot);
  if (options.json) {
    const auto replace = nlohmann::ordered_json::error_handler_t::replace;
    fmt::print("{}\n", plan_json(plan, mesh, policy).dump(2, ' ', false, replace));
    return 0;
  }
  fmt::print("{}", to_string(plan));
  for (std::size_t index = 0; index < gallery.tensors.size() && options.draw; ++index) {
    fmt::print("\n{}: {}", gallery.titles[index], draw_text(gallery.tensors[index]));
  }
  return 0;
}

}  // namespace shoal::cli
