// The words after `shoal layout OP`.
#pragma once

#include <string>
#include <vector>

#include "shoal/infer.hpp"

namespace shoal::cli {

struct Operands {
  std::vector<TensorSpec> tensors;
  OperatorArguments arguments;
};

// A word is NAME=VALUE, or SHAPE:LAYOUT with an optional :TYPE in place of `type`.
Operands read_operands(const std::vector<std::string>& words, const Mesh& mesh, DataType type);

}  // namespace shoal::cli
