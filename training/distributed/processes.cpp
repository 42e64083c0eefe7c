#include "distributed/processes.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <filesystem>

#include "common/error.h"
#include "distributed/socket.h"

namespace trainer {

std::string own_program() { return std::filesystem::read_symlink("/proc/self/exe"); }

pid_t spawn(const std::vector<std::string>& command, int descriptor) {
  std::vector<char*> words;
  words.reserve(command.size() + 1);
  for (const std::string& word : command) words.push_back(const_cast<char*>(word.c_str()));
  words.push_back(nullptr);

  // The child reports a failed exec through this pipe, and a successful one closes it.
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) fail("cannot create a pipe: {}", std::strerror(errno));
  const Descriptor reader(ends[0]);
  Descriptor writer(ends[1]);
  const pid_t parent = getpid();
  const pid_t child = fork();
  int cause = errno;
  if (child == 0) {
    setsid();
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (descriptor >= 0) fcntl(descriptor, F_SETFD, 0);
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    if (getppid() == parent) execv(words[0], words.data());
    cause = errno;
    [[maybe_unused]] const ssize_t written = write(writer.number(), &cause, sizeof cause);
    _exit(1);
  }
  writer = Descriptor();
  if (child < 0 || read(reader.number(), &cause, sizeof cause) > 0) {
    fail("cannot start {}: {}", command[0], std::strerror(cause));
  }
  return child;
}

}  // namespace trainer
