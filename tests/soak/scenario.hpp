// One round of the soak as data: a job, its links and settings, and the faults injected into it.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "support/reference.hpp"

namespace shoal::test {

// The same draws with any compiler, which <random> does not promise.
class Random {
 public:
  explicit Random(std::uint64_t seed) : seed_(seed) {}

  std::uint64_t next() { return mix(seed_, ++draws_); }
  int below(int limit) { return static_cast<int>(next() % limit); }
  bool one_in(int odds) { return below(odds) == 0; }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[next() % choices.size()];
  }

 private:
  std::uint64_t seed_;
  std::uint64_t draws_ = 0;
};

// What this machine has. A scenario takes TCP in place of a link that it lacks.
struct Capabilities {
  bool ucx;
  bool namespaces;
  bool netem;
};

struct InjectedFault {
  int episode;  // It comes `delay` after the first rank has begun this one.
  std::chrono::microseconds delay;
  int process;
  std::chrono::milliseconds stop;  // For how long the process is stopped. 0 kills it.
  bool interrupts = false;         // A signal interrupts the next process, which may wait for it.
  bool kills() const { return stop.count() == 0; }
};

struct Scenario {
  static Scenario draw(std::uint64_t seed, int round, Capabilities capabilities);

  int ranks() const { return processes * ranks_per_process; }
  int survivors() const;
  // Whether its ranks may have to shrink.
  bool can_fail() const;
  bool long_lived() const { return laps > 1; }
  std::string description() const;

  std::uint64_t seed;
  int processes;
  int ranks_per_process;
  std::string transport;
  std::vector<int> hosts;  // Each process's network namespace, if they have any.
  int networks = 1;
  std::string impairment;  // The queueing discipline on the link to host 0, as `tc` takes it.
  std::string algorithm;
  bool reproducible;
  int threads;  // The most that a process gets as `SHOAL_THREADS`.
  // Every lap has the same episodes, so that after the first no cache has a reason to grow.
  int laps = 1;
  int episodes;
  std::vector<InjectedFault> faults;
  bool signals;  // Whether its processes get a harmless signal every millisecond.
};

// A name for `SHOAL_ALGORITHM`, or as often none.
std::string draw_algorithm(Random& rng);

}  // namespace shoal::test
