// Finds which rank caused a job's failure, and which ranks failed only because of it.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "support/descriptor.hpp"

namespace shoal::cli {

struct Failure {
  // As a shell reports it: the rank's own status, or 128 plus the signal that killed it.
  int exit_status() const;
  // As "killed by SIGSEGV".
  std::string how() const;

  int rank;
  int pid;
  int wait_status;
  bool early;      // The rank was already exiting when the first failure was seen.
  bool secondary;  // The rank failed because it had lost a peer.
};

// Both take at least one failure, in the order in which the ranks exited.
const Failure& first_of(const std::vector<Failure>& failures);
std::string describe(const std::vector<Failure>& failures);

// The ranks that failed because they lost a peer. The peer may be slower to exit than they are, so
// the order of exits cannot identify them. Instead libshoal, before it throws, sends its RANK to
// the abstract socket that SHOAL_RUN_SOCKET names. The constructor sets that variable.
class SecondaryFailures {
 public:
  SecondaryFailures();
  bool includes(int rank);

 private:
  Descriptor listener_;
  std::vector<Descriptor> unread_;  // Connected, but with nothing sent yet.
  std::set<int> ranks_;
};

// As "SIGTERM".
std::string signal_name(int signal);

}  // namespace shoal::cli
