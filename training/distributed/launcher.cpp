// --ranks N: starts the ranks on this machine, passes on a request to stop, and outlives them all.
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <map>
#include <random>
#include <thread>
#include <utility>

#include "common/error.h"
#include "distributed/rendezvous.h"
#include "distributed/stop_signal.h"

namespace trainer {
namespace {

constexpr Seconds kPollInterval{0.01};
// For the other ranks to say what they saw, after one has failed.
constexpr Seconds kGraceAfterAFailure{2};
// A process that is stuck in a driver cannot be killed.
constexpr Seconds kLongestWaitForTheKilled{30};

void complain(const std::string& message) {
  std::fputs(formatted("stepfuse-train: {}\n", message).c_str(), stderr);
}

// Runs this program again, in a session of its own so that a terminal's Ctrl-C does not reach it.
// The child is killed if this process dies.
pid_t spawn_self(std::vector<char*> arguments) {
  std::string program = std::filesystem::read_symlink("/proc/self/exe");
  arguments[0] = program.data();
  arguments.push_back(nullptr);

  // The child reports a failed exec through this pipe, and a successful one closes it.
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) fail("cannot create a pipe: {}", std::strerror(errno));
  const auto [reader, writer] = ends;
  const pid_t parent = getpid();
  const pid_t child = fork();
  int cause = errno;
  if (child == 0) {
    setsid();
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    if (getppid() == parent) execv(arguments[0], arguments.data());
    cause = errno;
    [[maybe_unused]] const ssize_t written = write(writer, &cause, sizeof cause);
    _exit(1);
  }
  close(writer);
  const bool failed = child < 0 || read(reader, &cause, sizeof cause) > 0;
  close(reader);
  if (failed) fail("cannot start {}: {}", program, std::strerror(cause));
  return child;
}

class Launcher : Immovable {
 public:
  explicit Launcher(const TeamOptions& options) : options_(options), ranks_(*options.ranks) {
    // An inherited SIG_IGN would discard the children's exit statuses.
    std::signal(SIGCHLD, SIG_DFL);
    catch_stop_signals();
  }

  ~Launcher() {
    const Moment deadline = now() + kLongestWaitForTheKilled;
    for (const auto& child : children_) kill(child.first, SIGKILL);
    while (waitpid(-1, nullptr, WNOHANG) >= 0 && now() < deadline) {
      std::this_thread::sleep_for(kPollInterval);
    }
  }

  // Each rank gets the variables that torchrun would give it.
  void start(const std::vector<char*>& arguments) {
    std::optional<Listener> listener;
    if (options_.rendezvous.empty()) {
      listener = listen_on_loopback();
      set_variable("MASTER_ADDR", listener->address.host);
      set_variable("MASTER_PORT", std::to_string(listener->address.port - 1));
      set_variable(kListenerVariable, std::to_string(listener->descriptor));
    }
    if (!options_.on_gpu) {
      // BLAS reads these as it loads.
      default_variable("OMP_NUM_THREADS", std::to_string(threads_per_rank(ranks_)));
      default_variable("OMP_WAIT_POLICY", "passive");
    }
    set_variable(kJobVariable, std::to_string(std::random_device()()));
    set_variable("WORLD_SIZE", std::to_string(ranks_));
    set_variable("LOCAL_WORLD_SIZE", std::to_string(ranks_));
    for (int rank = 0; rank < ranks_; ++rank) {
      set_variable("RANK", std::to_string(rank));
      set_variable("LOCAL_RANK", std::to_string(rank));
      children_[spawn_self(arguments)] = formatted("rank {}", rank);
      // Only rank 0 inherits it.
      if (rank == 0 && listener) close(listener->descriptor);
    }
  }

  // The exit status of the first child to fail, or 0.
  int supervise() {
    while (!children_.empty()) {
      if (stop_requested()) pass_on_stop();
      if (deadline_ && now() > *deadline_) {
        for (const auto& child : children_) complain(child.second + " has not exited; killing it");
        return std::max(status_, 1);
      }
      int outcome = 0;
      const pid_t child = waitpid(-1, &outcome, WNOHANG);
      if (children_.contains(child)) {
        note_exit(children_.extract(child).mapped(), outcome);
      } else {
        std::this_thread::sleep_for(kPollInterval);
      }
    }
    return status_;
  }

 private:
  void pass_on_stop() {
    if (std::exchange(told_to_stop_, true)) return;
    for (const auto& child : children_) pass_stop_to(child.first);
  }

  void note_exit(const std::string& name, int outcome) {
    if (WIFSIGNALED(outcome)) {
      complain(formatted("{} was ended by signal {} ({})", name, WTERMSIG(outcome),
                         strsignal(WTERMSIG(outcome))));
    }
    if (status_ != 0) return;
    status_ = WIFSIGNALED(outcome) ? 1 : WEXITSTATUS(outcome);
    deadline_ = now() + (status_ == 0 ? Seconds(options_.timeout_seconds) : kGraceAfterAFailure);
  }

  const TeamOptions& options_;
  int ranks_;
  std::map<pid_t, std::string> children_;
  bool told_to_stop_ = false;
  std::optional<Moment> deadline_;
  int status_ = 0;
};

}  // namespace

std::optional<int> launch_ranks(const TeamOptions& options, int argc, char** argv) {
  // A bad address is reported once, and even where one rank would have no use for it.
  if (!options.rendezvous.empty()) read_rendezvous(options);
  if (options.ranks.value_or(1) == 1 || read_assignment(options)) return std::nullopt;
  Launcher launcher(options);
  launcher.start({argv, argv + argc});
  return launcher.supervise();
}

}  // namespace trainer
