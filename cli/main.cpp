// Parses the command line. This is the only file that includes CLI11, which is slow to compile.
#include <fmt/core.h>

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <cstdio>
#include <limits>
#include <string>
#include <vector>

#include "commands.hpp"
#include "errors.hpp"
#include "shoal/traits.hpp"
#include "text.hpp"

namespace shoal::cli {
namespace {

using Arguments = std::vector<std::string>;

// For the help, wrapped to fit a terminal.
std::string list_collectives() {
  std::string text = "Collectives: ";
  for (int index = 0; index < collective_count; ++index) {
    const auto collective = static_cast<Collective>(index);
    if (collective == Collective::send || collective == Collective::recv) continue;
    if (index > 0) text += index % 7 == 0 ? ",\n" : ", ";
    text += to_string(collective);
  }
  return text;
}

CLI::Option* add_number(CLI::App& command, const std::string& name, int& value, int least, int most,
                        const std::string& help) {
  const auto store = [&value, least, most,
                      shown = name.substr(0, name.find(','))](const std::string& text) {
    const std::optional<int> number = whole_text_as<int>(text);
    if (!number || *number < least || *number > most) {
      refuse("{}: \"{}\" is not a whole number from {} to {}.", shown, text, least, most);
    }
    value = *number;
  };
  return command.add_option_function<std::string>(name, store, help)->type_name("N");
}

CLI::Option* add_size(CLI::App& command, const std::string& name, std::size_t& bytes,
                      const std::string& help) {
  const auto store = [&bytes, shown = name.substr(0, name.find(','))](const std::string& text) {
    bytes = parse_size(shown, text);
  };
  return command.add_option_function<std::string>(name, store, help)->type_name("SIZE");
}

CLI::Option* add_text(CLI::App& command, const std::string& name, const std::string& kind,
                      std::string& value, const std::string& help) {
  return command.add_option(name, value, help)->type_name(kind);
}

CLI::App* add_run(CLI::App& app, RunOptions& options) {
  CLI::App& command = *app.add_subcommand("run", "Start the ranks of a job on this host");
  add_number(command, "-n,--ranks", options.ranks, 1, max_ranks, "How many ranks to start")
      ->required();
  command.add_flag("-l,--label", options.label, "Begin each line of output with its rank");
  command.add_flag_callback(
      "--no-pin", [&options] { options.pin = false; }, "Let every rank use every core");
  command.add_flag("--keep-going", options.keep_going, "Let the others run on when a rank fails");
  command
      .add_option("--grace", options.grace_seconds,
                  "Time for ranks to end before SIGKILL (3 after a failure, 30 after SIGTERM)")
      ->type_name("SECONDS");
  command.add_flag("--npu", options.npu, "Let Python import Shoal's stand-in for torch_npu");
  command.add_flag("--dry-run", options.dry_run, "Print each rank's CPUs, and start nothing");
  command.add_option("PROGRAM", "The program, followed by its own arguments");
  command.footer(
      "Each rank gets RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE, MASTER_ADDR, MASTER_PORT\n"
      "and SHOAL_TOKEN. Only rank 0 reads standard input. The exit status is that of the first\n"
      "rank to fail, or 128 plus the signal that ended it. Signals are passed on to the ranks.\n"
      "After Ctrl-C they may take their time, until a second Ctrl-C.\n\n"
      "Example: shoal run -n 4 --label ./train --epochs 3");
  return &command;
}

CLI::App* add_bench(CLI::App& app, BenchOptions& options) {
  CLI::App& command = *app.add_subcommand("bench", "Time a collective and check its results");
  add_text(command, "COLLECTIVE", "", options.collective, "What to time, or all (all_reduce)");
  add_number(command, "-n,--ranks", options.ranks, 1, max_ranks,
             "How many ranks (one on each core or GPU, and at least 2)");
  add_size(command, "-b,--minbytes", options.min_bytes, "The first size (8)");
  add_size(command, "-e,--maxbytes", options.max_bytes, "The last size (64M)");
  command.add_option("-f,--stepfactor", options.factor, "The ratio of each size to the last (2)")
      ->type_name("FACTOR");
  add_text(command, "-d,--datatype", "TYPE", options.type, "The element type, or all (float32)");
  add_text(command, "-o,--op", "OP", options.op, "The operator, or all (sum)");
  add_text(command, "--algorithm", "NAME", options.algorithm,
           "Force one, such as mesh, ring or nhr");
  add_text(command, "--buffers", "KIND", options.buffers,
           "heap, or shoal for buffers from shoal::allocate (heap)");
  add_text(command, "--device", "NAME", options.device,
           "cpu, or cuda for buffers on GPUs, which ranks may share (cpu)");

  command.add_flag("--threads", options.threads, "Run the ranks as threads of one process");
  command.add_flag("--join", options.join)->group("");
  command.add_flag("--json", options.json, "Print JSON in place of the table");
  add_text(command, "--plot", "FILE.svg", options.plot, "Draw time and bandwidth against size");
  command.footer(fmt::format(
      "{}, send_recv.\n"
      "A size is the larger of a rank's two buffers, as 4096, 64K, 16M or 1G.\n"
      "Under a launcher such as mpirun, leave out -n: each process is then one rank.\n\n"
      "Example: shoal bench all_gather -n 4 -b 1K -e 16M -d bfloat16",
      list_collectives()));
  return &command;
}

CLI::App* add_explain(CLI::App& app, ExplainOptions& options) {
  CLI::App& command = *app.add_subcommand("explain", "Show which algorithm a call gets, and why");
  add_text(command, "COLLECTIVE", "", options.collective, "The call to explain")->required();
  add_number(command, "--ranks,-n", options.ranks, 1, max_ranks,
             "How many ranks (as many as in the rank table, or a rank per core)");
  add_number(command, "--hosts", options.hosts, 1, max_ranks,
             "Share the ranks out among this many hosts, in equal blocks (1)");
  add_size(command, "--bytes,-b", options.bytes, "The larger of a rank's two buffers, as 64K");
  add_text(command, "-d,--datatype", "TYPE", options.type, "The element type (float32)");
  add_text(command, "-o,--op", "OP", options.op, "The operator, if there is one (sum)");
  add_number(command, "--root", options.root, 0, max_ranks - 1, "The root, if there is one (0)");
  add_number(command, "--rank", options.rank, 0, max_ranks - 1, "Whose steps to list (0)");
  add_text(command, "--rank-table", "FILE", options.rank_table, "Where the ranks are (one host)");
  add_text(command, "--machine", "LEVELS", options.machine,
           "Each host, as \"package:2 numa:2 l3:4 core:8\", or this");
  add_text(command, "--placement", "NAME", options.placement,
           "How ranks lie on it: blocks or round-robin (blocks)");
  add_text(command, "--algorithm", "NAME", options.algorithm,
           "Force one, such as ring, hierarchical or concurrent_mesh_nhr");
  command.add_flag("--json", options.json, "Print JSON");
  add_text(command, "--plot", "FILE.svg", options.plot, "Draw the rounds");
  command.footer(fmt::format("{}.\n\nExample: shoal explain all_reduce --ranks 8 --bytes 1M",
                             list_collectives()));
  return &command;
}

CLI::App* add_layout(CLI::App& app, LayoutOptions& options) {
  CLI::App& command =
      *app.add_subcommand("layout", "Show an operator's output layouts, collectives and bytes");
  add_text(command, "OP", "", options.op, "An operator by torch's name, or redistribute");
  command.add_option("OPERAND", options.words, "A tensor as SHAPE:LAYOUT[:TYPE], or NAME=VALUE")
      ->type_name("");
  add_text(command, "-m,--mesh", "MESH", options.mesh, "The axes and their sizes, as dp=2,tp=4");
  add_text(command, "--policy", "NAME", options.policy, "strict, merge or auto (auto)");
  add_text(command, "-d,--datatype", "TYPE", options.type, "The element type (float32)");
  const auto store_to = [&options](const std::string& text) { options.to = text; };
  command.add_option_function<std::string>("--to", store_to, "Where redistribute is to end")
      ->type_name("LAYOUT");
  add_text(command, "--rule", "TEXT", options.rule, "Give OP this rule");
  command.add_flag("--list", options.list, "List the operators that have rules");
  command.add_flag("--draw", options.draw, "Show which rank holds what");
  command.add_flag("--json", options.json, "Print JSON");
  add_text(command, "--plot", "FILE.svg", options.plot, "Draw which rank holds what");
  command.footer(
      "A layout has an entry for each dimension: a mesh axis, several as dp+tp, or - for none.\n"
      "A partial one ends as in \"dp,-;sum(tp)\". A refusal has the exit status 2.\n\n"
      "Examples: shoal layout topk 8x50257:dp,tp k=50 --mesh dp=2,tp=4\n"
      "          shoal layout redistribute 8x16:tp,- --to -,tp --mesh tp=4 --draw");
  return &command;
}

CLI::App* add_status(CLI::App& app, StatusOptions& options) {
  CLI::App& command = *app.add_subcommand("status", "Show who is slow or stuck in a live job");
  add_number(command, "PID", options.pid, 1, std::numeric_limits<int>::max(), "Any rank's process")
      ->type_name("")
      ->required();
  command.add_flag("--json", options.json, "Print JSON, with every rank and group");
  command.add_flag("--watch", options.watch, "Show it again each second, until the job ends");
  return &command;
}

// Removes and returns the program of `shoal run` with its arguments. CLI11 must not see those: it
// would take some for options, and split others at their commas.
Arguments take_program(const CLI::App& run, Arguments& arguments) {
  if (arguments.empty() || arguments.front() != run.get_name()) return {};
  auto next = arguments.begin() + 1;
  while (next != arguments.end() && next->starts_with('-') && *next != "--") {
    const CLI::Option* option = run.get_option_no_throw(*next++);
    if (option != nullptr && option->get_expected_min() > 0 && next != arguments.end()) ++next;
  }
  const bool marked = next != arguments.end() && *next == "--";
  Arguments program(marked ? next + 1 : next, arguments.end());
  arguments.erase(next, arguments.end());
  return program;
}

int dispatch(Arguments arguments) {
  CLI::App app("Shoal: fast collective communication.", "shoal");
  app.set_version_flag("--version", "shoal " SHOAL_VERSION);
  app.require_subcommand(0, 1);
  app.get_formatter()->column_width(28);

  RunOptions run_options;
  const CLI::App* run_command = add_run(app, run_options);
  BenchOptions bench_options;
  const CLI::App* bench_command = add_bench(app, bench_options);
  ExplainOptions explain_options;
  const CLI::App* explain_command = add_explain(app, explain_options);
  LayoutOptions layout_options;
  const CLI::App* layout_command = add_layout(app, layout_options);
  StatusOptions status_options;
  const CLI::App* status_command = add_status(app, status_options);

  std::string table;
  bool table_as_json = false;
  CLI::App* topology_command = app.add_subcommand("topology", "Check a rank table");
  add_text(*topology_command, "FILE", "", table, "The rank table")->required();
  topology_command->add_flag("--json", table_as_json, "Print each rank's host and device as JSON");

  std::string trace_folder;
  std::string timeline;
  CLI::App* trace_command =
      app.add_subcommand("trace", "Merge what SHOAL_TRACE recorded into a timeline for Perfetto");
  add_text(*trace_command, "FOLDER", "", trace_folder, "The ranks' files")->required();
  add_text(*trace_command, "-o,--output", "FILE", timeline,
           "The timeline (FOLDER/timeline.pftrace)");

  // Set last, since subcommands inherit it.
  app.footer(
      "`shoal SUBCOMMAND --help` describes a subcommand.\n"
      "Exit status: 0 for success, 1 for a failed run, 2 for bad input.");

  run_options.command = take_program(*run_command, arguments);
  try {
    app.parse(Arguments(arguments.rbegin(), arguments.rend()));
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    const auto chosen = app.get_subcommands();
    refuse("{}. See `shoal {}--help`.", error.what(),
           chosen.empty() ? "" : chosen.front()->get_name() + " ");
  }

  if (run_command->parsed()) return run(run_options);
  if (bench_command->parsed()) return bench(bench_options);
  if (explain_command->parsed()) return explain(explain_options);
  if (layout_command->parsed()) return layout(layout_options);
  if (trace_command->parsed()) return trace(trace_folder, timeline);
  if (topology_command->parsed()) return topology(table, table_as_json);
  if (status_command->parsed()) return status(status_options);
  std::fputs(app.help().c_str(), stderr);
  return exit_bad_input;
}

}  // namespace
}  // namespace shoal::cli

int main(int argc, char** argv) {
  using namespace shoal::cli;
  try {
    const int status = dispatch({argv + 1, argv + argc});
    checked(std::fflush(stdout), "write the output");
    return status;
  } catch (const std::exception& error) {
    return report(error);
  }
}
