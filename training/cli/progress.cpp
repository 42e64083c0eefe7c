#include "cli/progress.h"

#include <cmath>
#include <string>

namespace trainer {
namespace {

double tokens_per_second(int64_t tokens, double milliseconds) {
  return static_cast<double>(tokens) * 1000 / milliseconds;
}

// JSON has no NaN or infinity.
std::string json_number(double value) {
  return std::isfinite(value) ? formatted("{:.9g}", value) : "null";
}

}  // namespace

void ProgressPrinter::add(const StepReport& report) {
  if (report.skipped) {
    ++skipped_steps_;
    print_line(
        formatted("step {}: the gradient is not finite, so the update was skipped", report.step));
  }
  ++window_.steps;
  window_.loss_sum += report.loss;
  window_.milliseconds += report.milliseconds;
  const bool due = Clock::now() - window_.opened >= std::chrono::seconds(1);
  if (!due && report.step != 1 && report.step != steps_) return;

  const auto count = static_cast<double>(window_.steps);
  const double step_ms = window_.milliseconds / count;
  print_line(formatted(
      "step {:>{}}/{}  loss {:.4f}  grad norm {:6.3f}  lr {:.2e}  {:.1f} ms  {:.0f} tokens/s  {} "
      "left",
      report.step, std::to_string(steps_).size(), steps_, window_.loss_sum / count,
      report.grad_norm, report.learning_rate, step_ms, tokens_per_second(step_tokens_, step_ms),
      duration_text(static_cast<double>(steps_ - report.step) * step_ms / 1000)));
  window_ = Window();
}

void ProgressPrinter::finish() const {
  if (steps_ > 0 && skipped_steps_ == steps_) {
    fail("no step had a finite gradient, so nothing was trained; check the model's weights");
  }
  const std::chrono::duration<double> elapsed = Clock::now() - started_;
  print_line(
      formatted("trained {} steps on {} tokens in {}{}", steps_, steps_ * step_tokens_,
                duration_text(elapsed.count()),
                skipped_steps_ > 0 ? formatted("; updates skipped: {}", skipped_steps_) : ""));
}

void MetricsFile::add(const StepReport& report, size_t device_bytes) {
  file_.write(formatted(
      R"({{"step": {}, "loss": {}, "grad_norm": {}, "lr": {}, "step_ms": {}, "tokens_per_s": {}, )"
      R"("peak_bytes": {}, "device_bytes": {}, "skipped": {}}})"
      "\n",
      report.step, json_number(report.loss), json_number(report.grad_norm),
      json_number(report.learning_rate), json_number(report.milliseconds),
      json_number(tokens_per_second(step_tokens_, report.milliseconds)), peak_bytes_, device_bytes,
      report.skipped));
}

}  // namespace trainer
