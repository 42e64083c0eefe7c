#include "run/progress.h"

#include <string>

#include "common/text.h"

namespace trainer {

void ProgressPrinter::add(const StepReport& report) {
  if (report.initial_validation_loss) print_validation(0, *report.initial_validation_loss);
  ++taken_steps_;
  taken_tokens_ += report.tokens;
  if (report.skipped) {
    ++skipped_steps_;
    print_line(
        formatted("step {}: the gradient is not finite, so the update was skipped", report.step));
  }
  ++window_.steps;
  window_.tokens += report.tokens;
  window_.targets += report.targets;
  if (report.targets > 0) window_.loss_sum += report.loss * static_cast<double>(report.targets);
  window_.milliseconds += report.milliseconds;
  const bool due = Clock::now() - window_.opened >= std::chrono::seconds(1);
  if (!due && taken_steps_ != 1 && report.step != steps_ && !report.validation_loss) return;

  const auto count = static_cast<double>(window_.steps);
  const double step_ms = window_.milliseconds / count;
  const std::string loss =
      window_.targets == 0
          ? "none"
          : formatted("{:.4f}", window_.loss_sum / static_cast<double>(window_.targets));
  print_line(formatted(
      "step {:>{}}/{}  loss {}  grad norm {:6.3f}  lr {:.2e}  {:.1f} ms  {:.0f} tokens/s{}  "
      "{} left",
      report.step, std::to_string(steps_).size(), steps_, loss, report.grad_norm,
      report.learning_rate, step_ms,
      static_cast<double>(window_.tokens) * 1000 / window_.milliseconds, label_,
      duration_text(static_cast<double>(steps_ - report.step) * step_ms / 1000)));
  if (report.validation_loss) print_validation(report.step, *report.validation_loss);
  window_ = Window();
}

void ProgressPrinter::print_validation(int64_t step, double loss) const {
  print_line(formatted("step {:>{}}/{}  validation loss {:.4f}", step,
                       std::to_string(steps_).size(), steps_, loss));
}

void ProgressPrinter::finish() const {
  const std::chrono::duration<double> elapsed = Clock::now() - started_;
  print_line(
      formatted("trained {} steps on {} tokens in {}{}{}", taken_steps_, taken_tokens_,
                duration_text(elapsed.count()), label_,
                skipped_steps_ > 0 ? formatted("; updates skipped: {}", skipped_steps_) : ""));
}

void print_profile(const std::vector<Profile::Row>& rows) {
  double total = 0;
  for (const Profile::Row& row : rows) total += row.milliseconds;
  print_line(formatted("\n{:<32} {:>6} {:>10} {:>7} {:>8}", "operator, matmul as [m, n, k]",
                       "calls", "ms", "share", "TFLOP/s"));
  for (const Profile::Row& row : rows) {
    const std::string speed =
        row.flops > 0 ? formatted(" {:>8.1f}", row.flops / row.milliseconds / 1e9) : "";
    print_line(formatted("{:<32} {:>6} {:>10.3f} {:>6.1f}%{}", row.label, row.calls,
                         row.milliseconds, 100 * row.milliseconds / total, speed));
  }
  print_line(formatted("{:<39} {:>10.3f}", "total", total));
}

}  // namespace trainer
