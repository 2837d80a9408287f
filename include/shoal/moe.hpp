// The arguments of a mixture of experts' calls: route, dispatch and combine. The calls are in
// call.hpp.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "shoal/export.hpp"
#include "shoal/types.hpp"

namespace shoal {

namespace detail {
struct RoutingTable;
}

/// Where the experts live. All ranks must agree.
struct Experts {
  /// Those that tokens choose from. The ranks from `shared_ranks` on hold them in consecutive runs.
  /// If they do not divide evenly, the first ranks have one more.
  std::size_t count = 0;
  /// The ranks below this one each hold a shared expert, which gets every token.
  int shared_ranks = 0;
  /// It divides `shared_ranks`. With R copies of each, rank r uses rank j * R + r % R for the jth.
  int shared_count = 1;
};

/// The experts that one rank's tokens have chosen. Ranks may differ in `tokens`, but not in
/// `top_k`.
struct ExpertChoices {
  Input ids;  ///< `tokens` x `top_k`, of int32 or int64.
  std::size_t tokens = 0;
  std::size_t top_k = 0;
  /// Empty, or a bool for each token or for each id. What is false is not checked, sent or summed.
  /// A token with nothing true skips the shared experts too.
  Input mask{};
};

/// The token that a dispatched row is a copy of.
struct RowOrigin {
  std::int32_t rank;
  std::int32_t token;
  std::int32_t choice;  ///< Its column in the ids, or `top_k` for a shared expert.
};

/// Which rows go where. `route` fills it in, and any number of that communicator's `dispatch` and
/// `combine` calls may use it. It may be read once its `route` has completed, and is empty if that
/// was refused.
///
/// Copies are cheap. They and unfinished calls keep the routing that they were given, even if the
/// original is then passed to another `route`.
class SHOAL_API Routing {
 public:
  Routing();
  // There is no move, so that every object has a table.
  Routing(const Routing&) = default;
  Routing& operator=(const Routing&) = default;

  std::size_t tokens() const;  ///< This rank's own.
  std::size_t top_k() const;
  /// How many rows this rank receives. They go by local expert, then source rank, then token.
  std::size_t rows() const;
  /// The id of this rank's first expert. On a shared rank, the number of its shared expert.
  std::size_t first_expert() const;
  /// The rows of each of this rank's experts.
  std::span<const std::size_t> counts() const;
  std::span<const RowOrigin> origins() const;  ///< By row.

 private:
  friend struct detail::RoutingTable;
  std::shared_ptr<detail::RoutingTable> table_;
};

/// Makes `dispatch` write each row `v` as 8-bit codes of `v / scale`, rounded to nearest even.
/// The scale is `max|v| / 127` for int8, and `max|v| / 448` for fp8. A row that has a NaN or an
/// infinity gets a scale of NaN, and codes of 0.
struct RowQuantization {
  Quantization format = Quantization::none;  ///< The rows are int8, or for fp8 uint8.
  Output scales{};                           ///< A float32 for each row.
  /// Empty, or a float32 row for each shared expert and then for each other one, by which a token
  /// is multiplied first. Tokens then travel unquantised, since each expert needs other codes.
  Input smoothing{};
};

struct RouteArguments {
  ExpertChoices choices;
  Experts experts;
  Routing routing;
};

struct DispatchArguments {
  Routing routing;
  std::size_t hidden = 0;
  RowQuantization quantization;
};

struct CombineArguments {
  Routing routing;
  std::size_t hidden = 0;
  Input weights;  ///< May be empty.
  Input addend;   ///< May be empty.
};

}  // namespace shoal
