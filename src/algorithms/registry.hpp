// The list of algorithms, with their names and properties. No other folder names one.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "schedule/schedule.hpp"
#include "shoal/types.hpp"

namespace shoal::detail {

enum class Family : std::uint8_t { mesh, ring, rhd, nhr, hierarchical, concurrent_mesh_nhr };

struct FamilyTraits {
  Family value;
  std::string_view name;  // As SHOAL_ALGORITHM takes it.
  // Every reduction is one step over all ranks in rank order, so there are no partial results.
  bool keeps_rank_order = false;
  bool serves_one_rank = false;
  bool is_flat = true;  // It treats all ranks alike, wherever they lie.
  // Data from a root visits the ranks one after another, and so may enter a host several times.
  bool is_chain = false;
};

inline constexpr FamilyTraits family_table[] = {
    {.value = Family::mesh, .name = "mesh", .keeps_rank_order = true, .serves_one_rank = true},
    {.value = Family::ring, .name = "ring", .is_chain = true},
    {.value = Family::rhd, .name = "rhd"},
    {.value = Family::nhr, .name = "nhr"},
    {.value = Family::hierarchical, .name = "hierarchical", .is_flat = false},
    {.value = Family::concurrent_mesh_nhr, .name = "concurrent_mesh_nhr", .is_flat = false},
};
static_assert(is_in_order(family_table));

constexpr std::string_view to_string(Family family) { return row_of(family_table, family).name; }

// The groups in which an algorithm can run.
enum class Scope : std::uint8_t {
  any,
  several_hosts,
  one_deep_host,      // One that has levels, or so many ranks that they form groups.
  one_host_of_levels  // One that has levels.
};

// How an algorithm reduces.
enum class Order : std::uint8_t {
  of_family,
  one_step,   // All ranks at once, in rank order.
  handed_on,  // In rank order, with a partial result that passes from one step to the next.
};

// One way to run one collective.
struct Algorithm {
  Collective collective;
  Family family;
  std::string_view variant;  // Empty if the family has only one for this collective.
  BuildSchedule build;
  // If set, a second lane with as many slices. It runs at the same time over the second network, on
  // the part of each slice that the first lane leaves.
  BuildSchedule build_second = nullptr;
  std::array<Family, 2> lane_families{};  // Only with a second lane.
  Scope scope = Scope::any;
  Order order = Order::of_family;
  // No schedule with its order moves much less between sockets.
  bool crosses_least = false;
  // It sends one message each way along the edges of one tree.
  bool is_one_tree = false;

  std::string name() const;
  constexpr const FamilyTraits& traits() const { return row_of(family_table, family); }
  bool serves(int ranks) const { return ranks > 1 || traits().serves_one_rank; }
  bool needs_hosts() const { return scope == Scope::several_hosts; }
  bool needs_one_host() const { return scope > Scope::several_hosts; }
  bool keeps_rank_order() const { return traits().keeps_rank_order || order != Order::of_family; }
  bool has_partials() const {
    return reduces(collective) && (!keeps_rank_order() || order == Order::handed_on);
  }
};

// For one collective. A call's signature holds an algorithm's position among them.
inline constexpr std::size_t max_algorithms = 63;

std::span<const Algorithm> all_algorithms();
// Mesh comes first, and the flat families before the others. There are none for send and recv.
std::span<const Algorithm> algorithms_for(Collective collective);
// The one schedule whose messages between hosts are quantised. There a value crosses only twice: in
// its host's sum, and in the result. A ring would quantise it again at every host.
const Algorithm& quantized_all_reduce();

}  // namespace shoal::detail
