// Promises that hold alike in one host and across several, for jobs of four processes.
#pragma once

#include "support/ranks.hpp"

namespace shoal::test {

enum class Remains { none, zombie, forked_child };

struct Kill {
  int victim;
  Remains remains;
  Case during;
};

// The others must name the victim within two seconds, and then shrink and go on.
void check_survivors(const Kill& kill, const std::function<Job(const Job::Rank&)>& launch,
                     const std::function<Communicator(const Job::Self&)>& join);

// Each rank waits for two seconds in another way, on under 2% of a core.
void check_idle(const Communicator& world);

}  // namespace shoal::test
