// A rule as it is written. docs/layouts.md gives the grammar.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shoal/infer.hpp"

namespace shoal::layouts {

// What it takes to shard a factor.
struct Role {
  enum Kind {
    free,    // Nothing.
    whole,   // It cannot be.
    reduce,  // The outputs become partial.
    merge,   // The shards exchange summaries.
    range,   // The outputs are slices of it, or it is the inputs end to end.
  };
  Kind kind = free;
  Reduce op = Reduce::sum;  // `avg` for a mean.
  bool masked = false;
  Summary summary = Summary::best;
  std::string count{};  // The name whose length is the k of `best`, or none for 1.
};

// Inputs whose partial values pass through together, while the other inputs are whole.
struct Linearity {
  std::vector<int> inputs;
  std::optional<Reduce> op;  // None for any.
};

struct Syntax {
  // The names that make a dimension, the major one first. None for "1".
  using Dimension = std::vector<std::string>;
  using Tensor = std::vector<Dimension>;
  struct Note {
    std::string name;
    Role role;
  };
  // One of `name = length`, `name = parts[0][start:stop:step]` and `name = parts[0] + parts[1]`.
  struct Equation {
    std::string name;
    std::int64_t length = -1;
    std::vector<std::string> parts{};
    std::optional<OperatorPlan::Range> slice{};
  };

  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
  std::vector<Note> notes;
  std::vector<Equation> equations;
  std::vector<Linearity> linear;
  std::vector<int> biases;   // Inputs.
  std::vector<int> indices;  // Outputs.
};

inline constexpr std::string_view ellipsis = "...";

Syntax parse_rule(std::string_view text);

}  // namespace shoal::layouts
