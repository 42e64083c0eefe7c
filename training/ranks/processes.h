// Starting and finding this process's children.
#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

namespace trainer {

std::string own_program();

// Runs a command, found on PATH, in a session of its own, so that a terminal's Ctrl-C does not
// reach it. It gets `orphan_signal` if this process dies, and keeps `descriptor` open.
pid_t spawn(const std::vector<std::string>& command, int orphan_signal, int descriptor = -1);

// Children, their children, and so on.
std::vector<pid_t> descendants();
bool runs_own_program(pid_t process);

}  // namespace trainer
