#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <memory>

#include "checkpoint/together.h"
#include "cli/flags.h"
#include "cli/parse.h"
#include "cli/summary.h"
#include "distributed/stop_signal.h"
#include "run/job.h"

namespace trainer {
namespace {

// Prints the error in one write, so that ranks' messages do not interleave.
// Returns the exit status.
int report(const std::exception& error, const Team* team) {
  const bool usage = dynamic_cast<const UsageError*>(&error) != nullptr;
  const bool several = team != nullptr && team->placement().ranks > 1;
  const std::string message = formatted(
      "stepfuse-train: {}{}\n{}", several ? formatted("rank {}: ", team->placement().rank) : "",
      error.what(), usage ? "Run with --help for the flags.\n" : "");
  static_cast<void>(std::fputs(message.c_str(), stderr));
  return usage ? 2 : 1;
}

int run_rank(Options& options, const Flags& flags, Team& team) {
  const bool prints = team.placement().rank == 0;
  Job job(options, flags);
  try {
    prepare(job, team);
    if (prints) print_inputs(job);
    plan_memory(job, team);
    if (prints) print_memory(job);
    if (!options.dry_run) train(job, team);
    team.finish();
    return 0;
  } catch (const SharedError& error) {
    const int status = report(error, &team);
    team.finish();
    return status;
  } catch (const std::exception& error) {
    const int status = report(error, &team);
    // Skip the destructors: releasing a GPU may wait for the other ranks, which learn of the
    // failure only when this process ends.
    if (team.placement().ranks > 1) std::_Exit(status);
    return status;
  }
}

int run(int argc, char** argv) {
  Options options;
  const Flags flags = flag_table(options);
  if (!parse_options(argc, argv, flags, options)) return 0;
  // Ctrl-C also ends a `tee` that reads the log, and the run must survive that to save.
  static_cast<void>(std::signal(SIGPIPE, SIG_IGN));
  options.team.on_gpu = wants_gpu(options);
  TeamOptions team_options = options.team;
  team_options.deterministic = options.deterministic;
  if (options.dry_run) {
    team_options.ranks.reset();
  } else if (!options.projected_ranks) {
    if (const std::optional<int> status = launch_ranks(team_options, argc, argv)) return *status;
  }
  if (!options.dry_run) catch_stop_signals();
  // Exceeding `ulimit -f` then fails like any other write.
  static_cast<void>(std::signal(SIGXFSZ, SIG_IGN));

  const std::unique_ptr<Team> team = join_team(team_options);
  if (options.projected_ranks && team->placement().ranks > 1) {
    throw UsageError("--project-ranks runs as one process, with no launcher");
  }
  return run_rank(options, flags, *team);
}

}  // namespace
}  // namespace trainer

int main(int argc, char** argv) {
  try {
    return trainer::run(argc, argv);
  } catch (const std::exception& error) {
    return trainer::report(error, nullptr);
  }
}
