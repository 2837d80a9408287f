#include "run/failures.hpp"

#include <fmt/core.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <map>

namespace shoal::cli {
namespace {

// As "ranks 0, 2 and 3".
std::string list_ranks(std::vector<int> ranks) {
  constexpr std::size_t max_listed = 8;
  std::sort(ranks.begin(), ranks.end());
  std::string text = fmt::format("rank{} {}", ranks.size() == 1 ? "" : "s", ranks.front());
  for (std::size_t i = 1; i < ranks.size(); ++i) {
    if (i == max_listed) return fmt::format("{} and {} more", text, ranks.size() - i);
    text += fmt::format("{}{}", i + 1 == ranks.size() ? " and " : ", ", ranks[i]);
  }
  return text;
}

}  // namespace

int Failure::exit_status() const {
  return WIFSIGNALED(wait_status) ? 128 + WTERMSIG(wait_status) : WEXITSTATUS(wait_status);
}

std::string Failure::how() const {
  if (!WIFSIGNALED(wait_status)) return fmt::format("exited with status {}", exit_status());
  const int signal = WTERMSIG(wait_status);
  return fmt::format("killed by {}{}", signal_name(signal),
                     WCOREDUMP(wait_status) ? ", core dumped" : "");
}

const Failure& first_of(const std::vector<Failure>& failures) {
  // A killed rank can take longer to go than its peers take to notice and exit. Losing a peer ends
  // a rank with an exit status or, if nothing catches the error, with SIGABRT: no other signal.
  const auto killed = std::find_if(failures.begin(), failures.end(), [](const Failure& each) {
    return each.early && WIFSIGNALED(each.wait_status) && WTERMSIG(each.wait_status) != SIGABRT;
  });
  if (killed != failures.end() && !killed->bystander) return *killed;
  const auto own = std::find_if(failures.begin(), failures.end(),
                                [](const Failure& each) { return !each.bystander; });
  return own != failures.end() ? *own : failures.front();
}

std::string describe(const std::vector<Failure>& failures) {
  const Failure& first = first_of(failures);
  std::string text = fmt::format("shoal: rank {} (pid {}) failed first: {}.\n", first.rank,
                                 first.pid, first.how());
  std::map<std::string, std::vector<int>> others;
  for (const Failure& failure : failures) {
    if (&failure != &first) others[failure.how()].push_back(failure.rank);
  }
  for (const auto& [how, ranks] : others) {
    text += fmt::format("shoal: then {}: {}.\n", list_ranks(ranks), how);
  }
  return text;
}

std::string signal_name(int signal) {
  const char* name = sigabbrev_np(signal);
  return name != nullptr ? fmt::format("SIG{}", name) : fmt::format("signal {}", signal);
}

}  // namespace shoal::cli
