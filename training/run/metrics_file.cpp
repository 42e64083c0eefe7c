#include "run/metrics_file.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "formats/json.h"

namespace trainer {
namespace {

// Nine significant digits identify a float, and keep the lines short.
double rounded(double value) { return std::strtod(formatted("{:.9g}", value).c_str(), nullptr); }

// Such as /dev/stdout, where the log goes to a file.
bool is_standard_output(const Path& path) {
  std::error_code unknown;
  return equivalent(path, "/proc/self/fd/1", unknown);
}

std::optional<int64_t> step_of(std::string_view line) {
  constexpr size_t kLongestLine = 4096;
  if (line.size() > kLongestLine) return std::nullopt;
  const Json json = Json::parse(line, nullptr, /*allow_exceptions=*/false);
  const bool ours = member(json, "step").is_number_integer() && json.contains("grad_norm") &&
                    json.contains("peak_bytes");
  return ours ? std::optional(json["step"].get<int64_t>()) : std::nullopt;
}

// Whether this is the start of a line that a killed run or a full disk left unfinished.
bool is_cut_short(std::string_view last_line) {
  constexpr std::string_view kLineStart = R"({"step":)";
  return (last_line.starts_with(kLineStart) || kLineStart.starts_with(last_line)) &&
         last_line.find('}') == std::string_view::npos;
}

// Where the lines up to that of `last_step` end. Throws unless every line is a step's.
size_t bytes_through_step(const Path& path, std::string_view text, int64_t last_step) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  size_t kept = 0;
  size_t start = text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0;
  for (int64_t number = 1; start < text.size(); ++number) {
    const size_t end = std::min(text.find('\n', start), text.size() - 1) + 1;
    const std::string_view line = text.substr(start, end - start);
    start = end;
    if (line.find_first_not_of(" \t\r\n") == std::string_view::npos) continue;
    if (const std::optional<int64_t> step = step_of(line)) {
      if (*step <= last_step) kept = end;
    } else if (end < text.size() || !is_cut_short(line)) {
      fail(
          "--metrics would overwrite {}, which is not a metrics file: line {} is not a step's "
          "metrics, as JSON in UTF-8",
          path.string(), number);
    }
  }
  return kept;
}

}  // namespace

void check_metrics_replaceable(const Path& path) {
  if (!is_regular_file(path) || is_standard_output(path)) return;
  bytes_through_step(path, MappedFile(path).bytes(), 0);
}

MetricsFile::MetricsFile(const Job& job) : job_(job), path_(job.options.metrics) {
  if (is_standard_output(path_)) return;
  if (!is_regular_file(path_)) file_.emplace(path_);
  if (!is_regular_file(path_)) return;  // a pipe or a device

  lock_.emplace(path_);
  const MappedFile earlier(path_);
  const size_t kept = bytes_through_step(path_, earlier.bytes(), job.start().step);
  if (kept > 0 && earlier.bytes()[kept - 1] != '\n') line_start_ += '\n';
  file_.emplace(path_, kept);
  cut_at_ = kept;
}

void MetricsFile::add(const StepReport& report, const std::optional<RunTotals>& totals,
                      size_t device_bytes) {
  // NaN and infinity are written as null.
  nlohmann::ordered_json json{
      {"step", report.step},
      {"loss", rounded(report.loss)},
      {"grad_norm", rounded(report.grad_norm)},
      {"lr", rounded(report.learning_rate)},
      {"step_ms", rounded(report.milliseconds)},
      {"tokens_per_s", rounded(static_cast<double>(report.tokens) * 1000 / report.milliseconds)},
      {"peak_bytes", job_.fitted.plan.total_bytes()},
      {"device_bytes", device_bytes},
      {"skipped", report.skipped},
      {"total_steps", job_.options.schedule.steps},
      {"epoch", rounded(report.epoch)},
      {"total_tokens", totals ? Json(totals->tokens) : Json()},
      {"elapsed_s", totals ? Json(rounded(totals->seconds)) : Json()}};
  if (report.initial_validation_loss)
    json["initial_val_loss"] = rounded(*report.initial_validation_loss);
  if (report.validation_loss) json["val_loss"] = rounded(*report.validation_loss);
  if (const auto& ranks = job_.options.projected_ranks) json["projected_ranks"] = *ranks;
  const std::string line = json.dump();
  if (!file_) return print_line(line);
  if (cut_at_) file_->resize(*std::exchange(cut_at_, std::nullopt));
  file_->write(std::exchange(line_start_, {}) + line + "\n");
}

}  // namespace trainer
