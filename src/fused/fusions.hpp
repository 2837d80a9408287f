// The table of fused calls. A row says how one is checked and which `FusedOp` computes it.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "fused/argument_checker.hpp"
#include "fused/fused_op.hpp"

namespace shoal::detail {

// The plain collective that carries a fused call's data.
struct InnerCollective {
  std::size_t in_count;
  std::size_t out_count;
  std::size_t row_length;  // Ranks must agree on it. 0 if the arithmetic has no rows.
  bool in_place;           // Its input is overwritten, no sooner than its output would be.
  int thread_limit = 1;    // The calling thread's limit, since any thread may do the arithmetic.
  std::optional<DataType> type{};  // Of its elements, if not that of the call's input.
};

struct FusionTraits {
  // A routed call has no `check` or `make`: src/moe checks it on all ranks together, and runs it.
  bool is_routed() const { return collective == Collective::all_to_all_v; }

  std::string_view name;  // Of its method in `Calls`.
  Collective collective;
  bool (*takes)(const Fusion& arguments);
  std::string_view arithmetic;  // It follows "fused with" in an error.
  bool has_rows;
  // Runs before anything is sent, and throws an error that names the bad argument.
  InnerCollective (*check)(const ArgumentChecker& checker, const Call& call, std::size_t rank,
                           std::size_t size);
  std::unique_ptr<FusedOp> (*make)(const FusedOp::Setting& setting);
};

inline constexpr std::size_t max_fusions = 15;

// A call's signature holds a position in this table.
std::span<const FusionTraits> fusion_table();
// The position of a fused call's row. Throws if it has none.
std::size_t find_fusion(const Call& call);

// A group's operators, each made on first need and kept with its memory.
class FusedOpCache {
 public:
  explicit FusedOpCache(const FusedOp::Setting& setting) : setting_(setting) {}
  FusedOp& of(const Call& call);

 private:
  FusedOp::Setting setting_;
  std::vector<std::unique_ptr<FusedOp>> ops_;
};

}  // namespace shoal::detail
