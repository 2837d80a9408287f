// `shoal explain`: turns the options into a request, and shows the library's explanation.

#include "commands.hpp"
#include "errors.hpp"
#include "explain/report.hpp"
#include "shoal/rank_table.hpp"
#include "text.hpp"

namespace shoal::cli {
namespace {

void assign_hosts(const ExplainOptions& options, ExplainRequest& request) {
  if (options.ranks == 0 && options.machine.empty()) {
    refuse("explain needs --ranks N or --rank-table FILE, or a --machine.");
  }
  if (options.hosts == 0) return;
  if (options.ranks == 0) refuse("--hosts needs --ranks N, the number in all of them.");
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

ExplainRequest::Placement placement_of(const ExplainOptions& options) {
  if (!options.placement.empty() && options.machine.empty()) {
    refuse("--placement says how ranks lie on a machine, so it needs --machine.");
  }
  if (options.placement == "round-robin") return ExplainRequest::Placement::round_robin;
  if (!options.placement.empty() && options.placement != "blocks") {
    refuse("\"{}\" is not a valid placement. Give blocks or round-robin.", options.placement);
  }
  return ExplainRequest::Placement::blocks;
}

}  // namespace

int explain(const ExplainOptions& options) {
  ExplainReport report{.request = {.collective = parse_collective(options.collective),
                                   .ranks = options.ranks,
                                   .bytes = options.bytes,
                                   .type = parse_data_type(options.type),
                                   .root = options.root,
                                   .rank = options.rank,
                                   .algorithm = options.algorithm,
                                   .op = parse_reduce(options.op),
                                   .machine = options.machine,
                                   .placement = placement_of(options)}};
  if (options.rank_table.empty()) {
    assign_hosts(options, report.request);
  } else {
    read_ranks(options, report.request);
  }
  report.explanation = shoal::explain(report.request);

  const Explanation& explanation = report.explanation;
  report.request.ranks = explanation.ranks;
  if (report.has_levels()) {
    report.notes.emplace_back(
        "The prices of a host's levels are estimates, and were not measured.");
  }
  if (report.has_machine() && !explanation.levels_are_counted) {
    report.notes.push_back(fmt::format("Messages are counted by level for up to {} ranks.",
                                       Explanation::max_counted_ranks));
  }
  if (!explanation.forcing_ignored.empty()) {
    report.notes.push_back(fmt::format("Forcing {} has no effect: {}.", explanation.forced,
                                       explanation.forcing_ignored));
  }
  if (report.spans_hosts() && explanation.networks.front().interface.empty()) {
    report.notes.push_back(fmt::format(
        "This assumes a network of {}. Give yours as SHOAL_BANDWIDTH=eth0=25Gbit,eth1=10Gbit.",
        report.network(0)));
  }
  if (report.has_data() && options.bytes == 0) {
    report.notes.emplace_back("This is an empty call. Give a size with --bytes, as --bytes 1M.");
  }

  if (!options.plot.empty()) write_plot(options.plot, draw_explanation(report));
  if (options.json) {
    print_explanation_as_json(report);
  } else {
    print_explanation(report);
  }
  return 0;
}

}  // namespace shoal::cli
