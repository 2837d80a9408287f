#include <fstream>
#include <set>

#include "commands.hpp"
#include "errors.hpp"
#include "explain/report.hpp"
#include "shoal/rank_table.hpp"

namespace shoal::cli {
namespace {

void read_ranks(const ExplainOptions& options, Answer& answer) {
  if (options.rank_table.empty()) {
    if (options.ranks == 0) refuse("explain needs --ranks N or --rank-table FILE.");
    return;
  }
  const RankTable table = read_rank_table(options.rank_table);
  answer.request.ranks = static_cast<int>(table.ranks.size());
  if (options.ranks != 0 && options.ranks != answer.request.ranks) {
    refuse("--ranks is {}, but {} has {}. Give only one of the two.", options.ranks,
           options.rank_table, counted(table.ranks.size(), "rank", "ranks"));
  }
  std::set<int> hosts;
  for (const RankTable::Rank& rank : table.ranks) hosts.insert(rank.host);
  answer.hosts = hosts.size();
  if (answer.hosts > 1) {
    answer.notes.push_back(fmt::format(
        "The table has {} hosts, but the model has no network: it puts all ranks in one host.",
        answer.hosts));
  }
}

void write_plot(const std::string& path, const std::string& picture) {
  std::ofstream file(path);
  file << picture;
  file.close();
  if (!file) refuse("--plot: cannot write {}: {}.", path, std::strerror(errno));
}

}  // namespace

int explain(const ExplainOptions& options) {
  Answer answer{.request = {.collective = parse_collective(options.collective),
                            .ranks = options.ranks,
                            .bytes = options.bytes,
                            .type = parse_data_type(options.type),
                            .root = options.root,
                            .rank = options.rank,
                            .algorithm = options.algorithm},
                .explanation = {}};
  read_ranks(options, answer);
  answer.explanation = shoal::explain(answer.request);

  const Explanation& explanation = answer.explanation;
  if (!explanation.forcing_ignored.empty()) {
    answer.notes.push_back(fmt::format("Forcing {} has no effect: {}.", explanation.forced,
                                       explanation.forcing_ignored));
  }
  if (answer.has_data() && options.bytes == 0) {
    answer.notes.emplace_back("This is an empty call. Give a size with --bytes, as --bytes 1M.");
  }

  if (!options.plot.empty()) write_plot(options.plot, draw_explanation(answer));
  if (options.json) {
    print_explanation_as_json(answer);
  } else {
    print_explanation(answer);
  }
  return 0;
}

}  // namespace shoal::cli
