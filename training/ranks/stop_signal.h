#pragma once

namespace trainer {

// From here on, SIGINT and SIGTERM only make stop_requested() true.
void catch_stop_signals();
bool stop_requested();

}  // namespace trainer
