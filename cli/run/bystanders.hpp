#pragma once

#include <set>
#include <vector>

#include "run/descriptor.hpp"

namespace shoal::cli {

// The ranks that failed for want of a peer. A rank that leaves its job can be slower to exit than
// they are, so the order of exits cannot tell them apart. Instead libshoal sends its RANK, before
// it throws, to the abstract socket that SHOAL_RUN_SOCKET names.
class Bystanders {
 public:
  // Sets that variable.
  Bystanders();

  bool includes(int rank);

 private:
  Descriptor listener_;
  std::vector<Descriptor> unread_;  // Connected, but with nothing sent yet.
  std::set<int> ranks_;
};

}  // namespace shoal::cli
