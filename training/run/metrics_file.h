#pragma once

#include <optional>
#include <string>

#include "common/files.h"
#include "run/loop.h"

namespace trainer {

// Refuses a path that holds anything but an earlier run's metrics. Changes nothing.
void check_metrics_replaceable(const Path& path);

// JSON Lines, one object a step. Each line is in the file as soon as its step is known.
class MetricsFile {
 public:
  // Keeps the file's lines for the first `steps_done` steps. The rest go when a line is added.
  MetricsFile(Path path, int64_t steps_done, size_t peak_bytes, std::optional<int> projected_ranks);

  void add(const StepReport& report, size_t device_bytes);

 private:
  Path path_;
  std::optional<OutputFile> file_;  // none for standard output
  std::optional<WriteLock> lock_;
  std::optional<size_t> cut_at_;
  std::string line_start_;  // a newline, if the last line that is kept lacks one
  size_t peak_bytes_;
  std::optional<int> projected_ranks_;
};

}  // namespace trainer
