#include "distributed/stop_signal.h"

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <string_view>

#include "common/error.h"

namespace trainer {
namespace {

std::atomic<bool> requested = false;
std::atomic<volatile float*> mirror = nullptr;
static_assert(std::atomic<bool>::is_always_lock_free && decltype(mirror)::is_always_lock_free,
              "a signal handler uses them");

std::string& first_fault() {
  static std::string fault;
  return fault;
}

// Returns whether this is the first request.
bool request_stop() {
  const bool first = !requested.exchange(true);
  if (volatile float* const flag = mirror) *flag = 1;
  return first;
}

void on_signal(int /*number*/, siginfo_t* sender, void* /*context*/) {
  constexpr std::string_view kNotice = "stepfuse-train: stopping after the step in hand\n";
  if (!request_stop() || sender->si_code == SI_QUEUE) return;
  const int interrupted_errno = errno;
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kNotice.data(), kNotice.size());
  errno = interrupted_errno;
}

}  // namespace

void catch_stop_signals() {
  struct sigaction action = {};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_RESTART | SA_SIGINFO;
  for (const int number : {SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU}) {
    sigaction(number, &action, nullptr);
  }
  // Under nohup, the run is meant to outlive its terminal.
  struct sigaction inherited = {};
  sigaction(SIGHUP, nullptr, &inherited);
  if (inherited.sa_handler != SIG_IGN) sigaction(SIGHUP, &action, nullptr);
}

bool stop_requested() { return requested; }

void pass_stop_to(pid_t process) { sigqueue(process, SIGTERM, {}); }

bool stop_on_fault(const std::function<void()>& work) {
  try {
    work();
    return true;
  } catch (const Error& error) {
    if (first_fault().empty()) first_fault() = error.what();
    request_stop();
    return false;
  }
}

const std::string& fault_behind_stop() { return first_fault(); }

StopMirror::StopMirror(float& flag) {
  flag = 0;
  mirror = &flag;
  if (requested) flag = 1;
}

StopMirror::~StopMirror() { mirror = nullptr; }

}  // namespace trainer
