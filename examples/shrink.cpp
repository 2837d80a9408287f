// Loses a rank halfway through, and finishes with the others.
//
//   shoal run --keep-going -n 4 example_shrink
#include <array>
#include <csignal>
#include <cstdio>
#include <shoal/shoal.hpp>

int main() {
  shoal::Communicator group = shoal::init();
  const bool unlucky = group.rank() == 1;

  bool broken = false;
  for (std::array step = {0}; step[0] < 10;) {
    if (unlucky && step[0] == 5) std::raise(SIGKILL);
    try {
      if (broken) {
        group = group.shrink();
        // Some ranks may have finished the step that failed on others, so agree where to resume.
        group.all_reduce(step, step, shoal::Reduce::min);
        broken = false;
      }
      std::array work = {1.0F};
      group.all_reduce(work, work);
      if (group.rank() == 0) std::printf("step %d: %g ranks took part\n", step[0], work[0]);
      ++step[0];
    } catch (const shoal::Error& error) {
      if (error.code() != shoal::ErrorCode::peer_died) throw;
      if (group.rank() == 0) std::printf("%s\n", error.what());
      broken = true;
    }
  }
  std::printf("rank %d finished as rank %d of %d\n", group.world_ranks()[group.rank()],
              group.rank(), group.size());
}
