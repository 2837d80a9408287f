// Parses a sharding rule, as "m k, k n -> m n; k: sum". docs/layouts.md gives the grammar.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shoal/infer.hpp"

namespace shoal::layouts {

// What it means to shard one of a rule's names.
struct Role {
  enum Kind {
    free,    // The shards are independent.
    whole,   // It cannot be sharded.
    reduce,  // The outputs become partial.
    merge,   // The shards all-gather a summary of each row.
    range,   // The outputs are slices of it, or it is a concatenation of the inputs.
  };
  Kind kind = free;
  Reduce op = Reduce::sum;  // `avg` for a mean.
  bool masked = false;      // It indexes a table, as in an embedding.
  Summary summary = Summary::best;
  std::string count{};  // The name whose length is the k of `best`, or none for 1.
};

// Inputs in which the operator is jointly linear, so that they may stay partial together.
struct Linearity {
  std::vector<int> inputs;
  std::optional<Reduce> op;  // Empty if any reduction will do.
};

struct ParsedRule {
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

ParsedRule parse_rule(std::string_view text);

}  // namespace shoal::layouts
