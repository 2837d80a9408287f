#include "base/numa.hpp"

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cstdint>

#include "base/mapping.hpp"

namespace shoal::detail {

int preferred_node() {
  const Machine& machine = Machine::real();
  if (!machine.has_several_nodes()) return Location::none;
  int policy = MPOL_DEFAULT;
  if (syscall(SYS_get_mempolicy, &policy, nullptr, 0UL, nullptr, 0UL) != 0 ||
      policy != MPOL_DEFAULT) {
    return Location::none;
  }
  return machine.binding_of_this_thread().location.node;
}

// hwloc's own call would need its topology, which is not kept.
void prefer_node(std::byte* start, std::size_t bytes, int node) {
  constexpr unsigned long max_nodes = 1024;
  constexpr unsigned word_bits = 8 * sizeof(unsigned long);
  std::array<unsigned long, max_nodes / word_bits> nodes{};
  const bool is_known = node >= 0 && node < static_cast<int>(max_nodes);
  if (is_known) nodes.at(node / word_bits) = 1UL << node % word_bits;
  // Pages may be larger than the block, which then shares its page's policy.
  const std::size_t before = reinterpret_cast<std::uintptr_t>(start) % system_page_bytes();
  syscall(SYS_mbind, start - before, bytes + before,
          static_cast<long>(is_known ? MPOL_PREFERRED : MPOL_DEFAULT), nodes.data(), max_nodes + 1,
          0UL);
}

}  // namespace shoal::detail
