// Chooses the CPUs of each rank, and pins it to them.
#pragma once

#include <vector>

namespace shoal::cli {

// The kernel's numbers of logical CPUs, ascending.
using Cpus = std::vector<int>;

// The physical cores that the calling thread's affinity allows.
int usable_cores();

// Divides the usable cores among the ranks, whole and in order, so that neighbouring ranks are
// close. No rank holds a part of two NUMA nodes, nor of two cache domains unless that gives the
// smallest share more cores. With more ranks than cores, each rank gets one core.
// The shares are empty if the cores are unknown.
std::vector<Cpus> place_ranks(int ranks);

// Binds the calling thread, or warns that it cannot. An empty share binds nothing.
void pin_to(const Cpus& cpus);

}  // namespace shoal::cli
