// `shoal run --label`: forwards the ranks' output in whole lines, each prefixed with its rank.
#pragma once

#include <string>
#include <thread>
#include <vector>

#include "run/processes.hpp"

namespace shoal::cli {

// It has a thread of its own, so that a stalled reader cannot keep the job from being stopped.
class OutputPrefixer {
 public:
  explicit OutputPrefixer(int ranks) : digits_(std::to_string(ranks - 1).size()) {}
  // Forwards what has been written so far. It does not wait for the pipes to close, since a rank's
  // daemon may hold one open.
  ~OutputPrefixer();

  // Returns the pipe to which the rank writes in place of `destination`. Call it before `start`.
  Descriptor add(int rank, int destination);
  void start();

 private:
  struct RankOutput {
    // Returns the number of bytes read. Closes `input` at its end, or if the destination is gone.
    std::size_t forward();
    void emit(std::size_t bytes);

    Descriptor input;
    int destination;
    std::string prefix;
    std::string pending{};
  };

  void forward_all();

  std::size_t digits_;
  std::vector<RankOutput> sources_;
  Pipe stop_;
  std::thread thread_;
};

}  // namespace shoal::cli
