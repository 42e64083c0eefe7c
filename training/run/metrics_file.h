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
  // Keeps the file's lines for the steps that the job has behind it. The rest go when one is added.
  explicit MetricsFile(const Job& job);

  void add(const StepReport& report, const std::optional<RunTotals>& totals, size_t device_bytes);

 private:
  const Job& job_;
  Path path_;
  std::optional<OutputFile> file_;  // none for standard output
  std::optional<WriteLock> lock_;
  std::optional<size_t> cut_at_;
  std::string line_start_;  // a newline, if the last line that is kept lacks one
};

}  // namespace trainer
