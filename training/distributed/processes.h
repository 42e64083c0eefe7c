// Starting this process's children.
#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

namespace trainer {

std::string own_program();

// Runs a command in a session of its own, so that a terminal's Ctrl-C does not
// reach it. It is killed if this process dies, and keeps `descriptor` open, unless that is -1.
pid_t spawn(const std::vector<std::string>& command, int descriptor);

}  // namespace trainer
