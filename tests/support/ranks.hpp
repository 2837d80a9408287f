// Runs a test's body on several ranks. A watchdog ends any test that hangs, and its processes.
#pragma once

#include <gtest/gtest.h>
#include <sys/types.h>

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shoal/shoal.hpp"
#include "support/machine.hpp"
#include "support/trial.hpp"

namespace shoal::test {

using namespace std::chrono_literals;
using Body = std::function<void(const Communicator&)>;
using Words = std::initializer_list<std::string>;

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
inline constexpr bool sanitized = true;
#else
inline constexpr bool sanitized = false;
#endif

// An exception that leaves a body fails the test.
void in_parallel(int threads, const std::function<void(int)>& body);
void on_threads(int size, const Body& body, const Options& options = {});
void on_processes(int size, const Body& body, const Options& options = {});

// Forked processes, whose failures and skips become the test's.
class Job {
 public:
  // What a process knows of itself.
  struct Self {
    // Through root info that process 0 makes.
    Communicator join(const Options& options = {}) const;
    RootInfo root_info() const;
    [[noreturn]] void die() const;

    int rank;
    int size;
    Job* job;
  };

  using Rank = std::function<void(const Self&)>;

  Job(int size, const Rank& body);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job();

  pid_t pid(int rank) const { return processes_[rank].pid; }
  std::vector<pid_t> pids() const;
  // The process stays a zombie until `wait` or `finish`.
  void kill(int rank);
  // Returns once the process has stopped.
  void stop(int rank) const;
  void resume(int rank) const;
  // Fails the test unless the process exits with status 0, or was killed on purpose.
  void wait(int rank);
  void finish();
  // What the process has written to its standard error.
  std::string log(int rank) const;

 private:
  struct Process {
    pid_t pid = -1;
    int results = -1;
    int log = -1;
    bool running = true;
  };
  struct SharedState;

  std::shared_ptr<SharedState> shared_;
  std::vector<Process> processes_;
};

// Runs `body` in a process of its own, which may change its namespaces and limits.
void isolated(const std::function<void()>& body);

// The variables that torchrun gives a rank of one host.
void set_launcher_variables(int rank, int size, int port);

testing::AssertionResult contains(const std::string& text, Words words);
// Whether `action` throws an `Error` with these words and, if one is given, this code.
testing::AssertionResult throws(const std::function<void()>& action, std::optional<ErrorCode> code,
                                Words words = {});
std::string rank_name(int rank);

}  // namespace shoal::test
