#include <fstream>

#include "commands.hpp"
#include "errors.hpp"
#include "explain/report.hpp"
#include "shoal/rank_table.hpp"
#include "words.hpp"

namespace shoal::cli {
namespace {

void share_out_ranks(const ExplainOptions& options, ExplainRequest& request) {
  if (options.ranks == 0) refuse("explain needs --ranks N or --rank-table FILE.");
  if (options.hosts == 0) return;
  if (options.ranks % options.hosts != 0) {
    refuse(
        "--hosts: {} cannot be shared equally among {} hosts. For unequal hosts, give a "
        "--rank-table.",
        counted(options.ranks, "rank"), options.hosts);
  }
  for (int host = 0; host < options.hosts; ++host) {
    request.hosts.insert(request.hosts.end(), options.ranks / options.hosts, host);
  }
}

void read_ranks(const ExplainOptions& options, ExplainRequest& request) {
  if (options.hosts != 0)
    refuse("--hosts and --rank-table both place the ranks. Give only one of the two.");
  const RankTable table = read_rank_table(options.rank_table);
  request.ranks = static_cast<int>(table.ranks.size());
  if (options.ranks != 0 && options.ranks != request.ranks) {
    refuse("--ranks is {}, but {} has {}. Give only one of the two.", options.ranks,
           options.rank_table, counted(table.ranks.size(), "rank"));
  }
  for (const RankTable::Rank& rank : table.ranks) request.hosts.push_back(rank.host);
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
                            .algorithm = options.algorithm,
                            .op = parse_reduce(options.op)},
                .explanation = {}};
  if (options.rank_table.empty()) {
    share_out_ranks(options, answer.request);
  } else {
    read_ranks(options, answer.request);
  }
  answer.explanation = shoal::explain(answer.request);

  const Explanation& explanation = answer.explanation;
  if (!explanation.forcing_ignored.empty()) {
    answer.notes.push_back(fmt::format("Forcing {} has no effect: {}.", explanation.forced,
                                       explanation.forcing_ignored));
  }
  if (answer.spans_hosts() && explanation.networks.front().interface.empty()) {
    answer.notes.push_back(fmt::format(
        "This assumes a network of {}. Give yours as SHOAL_BANDWIDTH=eth0=25Gbit,eth1=10Gbit.",
        answer.network(0)));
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
