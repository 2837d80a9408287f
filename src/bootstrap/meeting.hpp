// How the ranks of a host find each other. The first to come listens at a name made from the job's
// token. It hands the job's file to each of the others, and when all are ready, everybody's own.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/descriptor.hpp"
#include "base/settings.hpp"

namespace shoal::detail {

struct Meeting {
  int rank;
  int size;
  // Asked again whenever nobody answers, since a store may still hold an earlier job's.
  std::function<std::string()> token;
  bool may_host;
  Seconds timeout;
  std::function<Descriptor()> make_job_file;
  // Takes this rank's place in the job's file, and returns its own file.
  std::function<Descriptor(Descriptor)> enter;
};

// Returns each distinct file of the ranks, once all of them have entered.
std::vector<Descriptor> meet(const Meeting& meeting);

}  // namespace shoal::detail
