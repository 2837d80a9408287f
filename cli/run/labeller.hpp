#pragma once

#include <string>
#include <thread>
#include <vector>

#include "run/descriptor.hpp"

namespace shoal::cli {

// Passes on the ranks' output in whole lines, each beginning with its rank. It has a thread of its
// own, so that a stalled reader cannot keep a job from being stopped.
class Labeller {
 public:
  explicit Labeller(int ranks) : digits_(std::to_string(ranks - 1).size()) {}
  // Passes on what has been written so far. It waits for no writer, which may be a rank's daemon.
  ~Labeller();

  // Returns where the rank should write what is meant for `destination`. Only before `start`.
  Descriptor add(int rank, int destination);
  void start();

 private:
  struct Source {
    // Returns the number of bytes read. Closes `input` at its end, or if the destination is gone.
    std::size_t relay();
    void emit(std::size_t bytes);

    Descriptor input;
    int destination;
    std::string label;
    std::string pending{};
  };

  void relay_all();

  std::size_t digits_;
  std::vector<Source> sources_;
  Pipe stop_;
  std::thread thread_;
};

}  // namespace shoal::cli
