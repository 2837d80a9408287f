// Random jobs, one after another: soak_test [SECONDS [SEED [ROUND]]]. With ROUND, it repeats that
// round, since a seed fixes the calls and the faults, but not how the processes interleave.
#include <unistd.h>

#include <charconv>
#include <iostream>

#include "soak/round.hpp"
#include "support/ranks.hpp"

namespace shoal::test {
namespace {

struct Arguments {
  unsigned seconds = 3;
  std::uint64_t seed = 2;  // Its first rounds have kills.
  std::optional<int> round;
} arguments;

template <class Number>
bool parse(std::string_view word, Number& number) {
  const auto [end, error] = std::from_chars(word.begin(), word.end(), number);
  return error == std::errc() && end == word.end();
}

TEST(Soak, FindsNoWrongElementHangOrLeak) {
  const Capabilities capabilities = find_capabilities();
  if (!capabilities.ucx) std::cout << "No UCX here: TCP takes its place.\n";
  if (!capabilities.namespaces) std::cout << "No network namespaces here: TCP takes their place.\n";
  if (!capabilities.netem) std::cout << "No netem here: only tbf can delay and drop packets.\n";

  const auto deadline = std::chrono::steady_clock::now() + 1s * arguments.seconds;
  int rounds = 0;
  std::uint64_t calls = 0;
  do {
    const int round = arguments.round.value_or(rounds);
    const Scenario scenario = Scenario::draw(arguments.seed, round, capabilities);
    std::cout << "seed " << arguments.seed << ", round " << round << ": " << scenario.description()
              << std::endl;
    // The tests' watchdog allows a whole test less than a soak takes, and a round notices a hang.
    alarm(0);
    calls += run_round(scenario, deadline);
    ASSERT_FALSE(HasFailure()) << "To repeat this round: ./dev soak 60 " << arguments.seed << " "
                               << round;
    ++rounds;
  } while (std::chrono::steady_clock::now() < deadline);
  EXPECT_GT(calls, 0);
  std::cout << rounds << " rounds passed, in which the ranks checked " << calls << " calls.\n";
}

}  // namespace
}  // namespace shoal::test

int main(int count, char** words) {
  using shoal::test::arguments;
  using shoal::test::parse;
  // Two things would look like leaks: malloc's caches, which count as in use and fill slowly, and
  // the untouched pages of a pool, which become resident one by one.
  if (std::getenv("GLIBC_TUNABLES") == nullptr) {
    setenv("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0:glibc.malloc.perturb=165", 1);
    execv("/proc/self/exe", words);
  }
  testing::InitGoogleTest(&count, words);
  if (count > 4 || (count > 1 && !parse(words[1], arguments.seconds)) ||
      (count > 2 && !parse(words[2], arguments.seed)) ||
      (count > 3 && !parse(words[3], arguments.round.emplace()))) {
    std::cerr << "The soak takes up to three whole numbers: SECONDS, SEED and ROUND.\n";
    return 2;
  }
  return RUN_ALL_TESTS();
}
