#include "cli/summary.h"

#include <algorithm>

namespace trainer {
namespace {

const char* precision_text(DType dtype) {
  return dtype == kF32 ? "fp32" : "bf16 (stochastic rounding)";
}

std::string recompute_text(const ActivationPolicy& policy) {
  const auto blocks_at = [&](Recompute level) {
    return std::count(policy.recompute.begin(), policy.recompute.end(), level);
  };
  std::string text = "none";
  if (blocks_at(Recompute::kMlp) + blocks_at(Recompute::kAll) > 0) {
    text = formatted("blocks with all: {}, mlp: {}, none: {}", blocks_at(Recompute::kAll),
                     blocks_at(Recompute::kMlp), blocks_at(Recompute::kNone));
  }
  return policy.loss_workspace_share < 1 ? text + "; the loss has a reduced workspace" : text;
}

std::string schedule_text(const Schedule& schedule) {
  if (schedule.steps == 0) return "0 steps";
  const double last_rate = schedule.learning_rate(schedule.steps);
  if (schedule.steps <= schedule.warmup_steps) {
    return formatted("{} steps, all of them warm-up, to {:g}", schedule.steps, last_rate);
  }
  return formatted("{} steps: {} of warm-up to {:g}, then cosine to {:g}", schedule.steps,
                   schedule.warmup_steps, schedule.peak, last_rate);
}

void print_memory_item(size_t bytes, const std::string& purpose) {
  print_summary_row("", formatted("{:>11}  {}", byte_size_text(bytes), purpose));
}

}  // namespace

void print_summary_row(const std::string& label, const std::string& text) {
  print_line(formatted("{:<11}{}", label, text));
}

void print_model(const std::string& name, const ModelConfig& config, bool pretrained) {
  print_summary_row("model", formatted("{}: {} parameters, {} layers, vocabulary {}{}, {} weights",
                                       name, ModelLayout(config).parameter_count(), config.layers,
                                       config.vocab, config.tied_embeddings ? " (tied)" : "",
                                       pretrained ? "pretrained" : "random"));
}

void print_schedule(const BatchShape& batch, const Schedule& schedule) {
  print_summary_row(
      "batch",
      formatted("{} tokens a step: seq-len {} x batch-size {} x grad-accum {}", batch.step_tokens(),
                batch.seq_len, batch.batch_size, batch.micro_batches));
  print_summary_row("schedule", schedule_text(schedule));
}

void print_memory(const StepSettings& settings, const FittedStep& fitted, size_t budget_bytes) {
  const auto& [choices, plan] = fitted;
  const bool accumulates = settings.batch.micro_batches > 1;
  std::string precision =
      formatted("weights {}, optimizer state {}", settings.dtype == kF32 ? "fp32" : "bf16",
                precision_text(choices.state_dtype));
  if (accumulates)
    precision += formatted(", gradient sums {}", precision_text(choices.accumulator_dtype));
  print_summary_row("precision", precision);
  print_summary_row("recompute", recompute_text(choices.activations));

  const bool limited = budget_bytes != MemoryLimits().budget_bytes;
  print_summary_row(
      "memory",
      formatted("{} ({} bytes), {}", byte_size_text(plan.total_bytes()), plan.total_bytes(),
                limited ? "of " + byte_size_text(budget_bytes) + " available"
                        : "with no --memory-budget to fit"));
  for (const auto& [purpose, bytes] : plan.resident_bytes_by_purpose) {
    print_memory_item(bytes, purpose);
  }
  print_memory_item(
      plan.pass_bytes,
      formatted("activations{} and workspaces (at most {} alive at once)",
                accumulates ? "" : ", gradients", byte_size_text(plan.live_pass_bytes)));
}

}  // namespace trainer
