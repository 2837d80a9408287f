// Infers an operator's output layouts and communication from its sharding rule. Nothing here
// communicates, and any thread may use any of it. docs/layouts.md lists the operators, and gives
// the rules' grammar.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "shoal/layout.hpp"
#include "shoal/redistribution.hpp"

namespace shoal {

/// What to do where an operator works along a sharded dimension, or its inputs' layouts conflict.
enum class Policy : std::uint8_t {
  strict,     ///< Refuses. A plan never communicates.
  merge,      ///< All-gathers a small summary of each row, and refuses to move a tensor.
  automatic,  ///< Merges or redistributes, whichever moves fewer bytes. Its name is "auto".
};
SHOAL_API std::string_view to_string(Policy policy);
SHOAL_API Policy parse_policy(std::string_view name);

/// An argument that is not a tensor. `std::monostate` is None, which is the same as leaving it out.
using OperatorArgument =
    std::variant<std::monostate, bool, std::int64_t, double, std::string, Extents>;
/// By torch's names. Those that have no bearing on layouts, such as `eps`, may be left out.
using OperatorArguments = std::vector<std::pair<std::string, OperatorArgument>>;

/// What a shard tells the others about each of its rows. Numbers are float64 unless it says.
enum class Summary : std::uint8_t {
  best,           ///< `Merge::count` values in the input's type, and their int64 global indices.
  moments,        ///< The mean, and the sum of squared deviations. The layout gives the count.
  squares,        ///< The sum of squares, or for a norm of order p, of |x|^p.
  exponentials,   ///< The maximum, and the sum of exp(x - maximum).
  cross_entropy,  ///< The same two, the target's logit, and the weighted sum of the logits.
  prefix,         ///< The total; int64 for integers. Shards are in order, without segments.
  weighted_mean,  ///< The sum of the losses, and of their weights. A shard has just one row.
};
SHOAL_API std::string_view to_string(Summary summary);

/// How to run one call:
///
///  1. Redistribute each of `inputs`. This also slices replicated operands to match sharded ones,
///     and makes a bias partial, so that it is added once.
///  2. Run the operator on the local tensors, to the local shapes of `outputs`. It needs changing
///     only as `merges`, `ranges`, `masked_dimension` and `divisor` say.
struct SHOAL_API OperatorPlan {
  /// Summarise each row, all-gather once, combine in the order of the group, and finish.
  struct Merge {
    Summary summary = Summary::best;
    /// Those of the first input along which a row lies, ascending.
    std::vector<int> dimensions{};
    /// For `mesh.group`. Empty where rows are whole, so that the plain operator will do.
    std::vector<int> axes{};
    /// For `best`: k, or the longest shard of a row if that is less. Shorter shards pad.
    std::int64_t count = 0;
    std::int64_t bytes_per_row = 0;
  };

  /// An output that is a slice of the first input.
  struct Range {
    int dimension = 0;
    std::int64_t start = 0;
    std::int64_t stop = 0;
    std::int64_t step = 1;
  };

  /// `ranges[output]`, as indices of the rank's local input.
  Range local_range(std::size_t output, int rank) const;
  /// What the rank adds to the all-gather of `merges[merge]`.
  std::int64_t summary_bytes(std::size_t merge, int rank) const;
  std::int64_t bytes_received_by(int rank) const;

  std::string op;
  /// The rule's text for this call.
  std::string rule;
  std::vector<Redistribution> inputs{};
  /// An index has the type int64. Other outputs have the inputs' widest type, a float if any is.
  std::vector<TensorSpec> outputs{};
  /// In the order in which they happen. Only cross_entropy has two.
  std::vector<Merge> merges{};
  /// One for each output, or none.
  std::vector<Range> ranges{};
  /// Set where the first input is a table that is sharded along this dimension. An index that the
  /// rank holds becomes a local one, and any other gives zeros.
  std::optional<int> masked_dimension{};
  /// Set where a mean runs along a sharded dimension: sum locally, and divide by this.
  std::optional<std::int64_t> divisor{};
  /// The collectives, in order.
  std::vector<Collective> collectives{};
  /// The most that any rank receives.
  std::int64_t bytes_received = 0;
};

/// The plan for a call, or a `LayoutError` that says why there is none. `inputs` are the tensor
/// arguments that are present, in torch's order. Recent plans are cached. An argument named
/// "rule" gives the text of a rule for this call alone.
SHOAL_API std::shared_ptr<const OperatorPlan> infer(std::string_view op,
                                                    std::span<const TensorSpec> inputs,
                                                    const OperatorArguments& arguments = {},
                                                    Policy policy = Policy::automatic);

/// A few readable lines: the layouts, the collectives and the bytes.
SHOAL_API std::string to_string(const OperatorPlan& plan);

/// Writes a rule's text for a call. It must depend on nothing but the shapes and the arguments.
using RuleWriter =
    std::function<std::string(std::span<const Extents> shapes, const OperatorArguments&)>;

/// Adds or replaces a rule, and forgets the cached plans. Every rank must have the same rules.
///
///     register_rule("bilinear", "... i, ... j, o i j -> ... o; i: sum; j: sum; linear: 0, 1, 2");
SHOAL_API void register_rule(std::string_view op, std::string_view text);
SHOAL_API void register_rule(std::string_view op, RuleWriter writer);
SHOAL_API bool has_rule(std::string_view op);
/// In alphabetical order.
SHOAL_API std::vector<std::string> rule_names();

}  // namespace shoal
