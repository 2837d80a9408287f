// Tells the rank that brought a job down from those that fell with it.
#pragma once

#include <string>
#include <vector>

namespace shoal::cli {

struct Failure {
  // As a shell has it: the rank's own, or 128 plus the signal that killed it.
  int exit_status() const;
  // As "killed by SIGSEGV".
  std::string how() const;

  int rank;
  int pid;
  int wait_status;
  // It was already ending when the first failure was seen.
  bool early;
  // It had already lost a peer.
  bool bystander;
};

// Both take at least one failure, in the order in which the ranks ended.
const Failure& first_of(const std::vector<Failure>& failures);
std::string describe(const std::vector<Failure>& failures);

// As "SIGTERM".
std::string signal_name(int signal);

}  // namespace shoal::cli
