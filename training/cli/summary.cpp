#include "cli/summary.h"

#include <algorithm>

#include "run/consistency.h"

namespace trainer {
namespace {

std::string precision_text(DType dtype) {
  return formatted("{}{}", dtype_name(dtype), dtype == kF32 ? "" : " (stochastic rounding)");
}

std::string recompute_text(const ActivationPolicy& policy) {
  const auto blocks_at = [&](Recompute level) {
    return std::count(policy.recompute.begin(), policy.recompute.end(), level);
  };
  std::string text = "none";
  const auto with_attention = blocks_at(Recompute::kAttention);
  if (blocks_at(Recompute::kMlp) + blocks_at(Recompute::kAll) + with_attention > 0) {
    text = formatted("blocks with {}all: {}, mlp: {}, none: {}",
                     with_attention > 0 ? formatted("attention: {}, ", with_attention) : "",
                     blocks_at(Recompute::kAll), blocks_at(Recompute::kMlp),
                     blocks_at(Recompute::kNorms));
  }
  if (blocks_at(Recompute::kNothing) > 0) {
    text += formatted("; blocks that keep their norms too: {}", blocks_at(Recompute::kNothing));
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
  print_row("", formatted("{:>11}  {}", byte_size_text(bytes), purpose));
}

void print_ranks(const Job& job) {
  const int ranks = job.settings.ranks;
  if (job.options.projected_ranks) {
    print_row("ranks", formatted("a projection: one rank's share of {}, with local copies "
                                 "in place of communication; its losses mean nothing",
                                 ranks));
  } else if (ranks > 1) {
    const bool shared = job.options.team.on_gpu && job.options.team.share_gpu;
    print_row("ranks",
              formatted("{}{}; memory is for each", ranks, shared ? ", sharing one GPU" : ""));
  }
}

void print_resume(const Job& job, const Checkpoint& checkpoint) {
  const Manifest& manifest = checkpoint.manifest;
  print_row("resume", formatted("{}: after step {}, at sequence {}", checkpoint.folder.string(),
                                manifest.step, manifest.next_sequence));
  const auto print_change = [](const std::string& key, const auto& value, const auto& saved) {
    if (value != saved) print_row("changed", formatted("--{} {} (was {})", key, value, saved));
  };
  for (const auto& [key, value] : recorded_flags(job)) {
    if (manifest.flags.contains(key)) print_change(key, value, manifest.flags.at(key));
  }
  print_change("ranks", job.settings.ranks, std::ssize(manifest.shards));
}

std::string epochs_text(const Job& job) {
  const std::optional<int64_t> epoch = job.data.training->sequences();
  if (!epoch) return "";
  const int64_t sequences =
      job.start().sequences + (job.options.schedule.steps - job.start().step) * job.settings.ranks *
                                  job.settings.batch.step_sequences();
  const double epochs = static_cast<double>(sequences) / static_cast<double>(*epoch);
  return formatted("; {} epoch{}",
                   epochs >= 100 ? formatted("{:.0f}", epochs) : formatted("{:.3g}", epochs),
                   sequences == *epoch ? "" : "s");
}

std::string output_text(const Job& job) {
  const Options& options = job.options;
  if (!job.output) return "nothing is saved";
  std::string times;
  if (options.save_every > 0) times += formatted("every {} steps, ", options.save_every);
  if (options.save_minutes > 0) times += formatted("every {:g} minutes, ", options.save_minutes);
  const char* const result = !options.lora_rank ? "the model"
                             : options.merge    ? "the adapter, the merged model"
                                                : "the adapter";
  if (options.keep_best) times += "at each best validation loss, ";
  return formatted("{}: {}, and a checkpoint {}on a stop", job.output->path().string(), result,
                   options.keep_checkpoints > 0 ? times + "at the end and " : "");
}

bool has_int8_base(const StepSettings& settings) {
  return settings.lora && settings.precision->quantizes_frozen_weights;
}

std::string model_text(const Job& job) {
  const ModelConfig& config = job.model.config;
  const std::optional<LoraSpec>& lora = job.settings.lora;
  const char* const origin = job.model.pretrained != nullptr ? "pretrained" : "random";
  std::string text =
      formatted("{}: {} {}parameters, {} layers, vocabulary {}{}, {} weights", job.options.model,
                ModelSpec(config).layout().parameter_count(), lora ? "frozen " : "", config.layers,
                config.vocab, config.tied_embeddings ? " (tied)" : "",
                job.resumed && !lora ? "the checkpoint's" : origin);
  if (!lora) return text;
  return formatted("{}{}; LoRA: {} trained parameters, rank {}, alpha {}, targets {}", text,
                   has_int8_base(job.settings) ? ", INT8 base" : "",
                   job.settings.spec().layout().parameter_count(), lora->rank, lora->alpha,
                   lora_targets_text(lora->targets));
}

// Estimates what the GPU's driver will report, which is more than the plan.
void print_driver_count(const Job& job) {
  // The context, loaded kernels and libraries' handles, as measured on Hopper with one rank.
  constexpr size_t kCudaBytes = size_t{542} << 20U;
  // NCCL's kernels and buffers for two ranks on loopback. They grow with the number of links.
  constexpr size_t kNcclBytes = size_t{400} << 20U;
  const bool nccl = job.settings.ranks > 1 && !job.options.projected_ranks;
  const size_t bytes = job.fitted.plan.total_bytes() + kCudaBytes + (nccl ? kNcclBytes : 0);
  print_row("driver",
            formatted("about {} ({} bytes) by the driver's count: the plan, {} for CUDA{}",
                      byte_size_text(bytes), bytes, byte_size_text(kCudaBytes),
                      nccl ? ", " + byte_size_text(kNcclBytes) + " for NCCL" : ""));
}

}  // namespace

void print_inputs(const Job& job) {
  print_row("model", model_text(job));
  if (job.resumed && !job.options.exported.empty()) {
    print_row("export", job.resumed->folder.string());
    return print_row("device", job.target.description);
  }
  print_row("data", job.data.training->description());
  if (job.data.validation) {
    print_row("validation",
              formatted("{}; {} of them every {} steps", job.data.validation->description(),
                        job.data.validation_sequences, job.data.validation_interval(job.options)));
  }
  const BatchShape& batch = job.settings.batch;
  const int ranks = job.settings.ranks;
  print_row("batch",
            formatted("{} tokens a step: seq-len {} x batch-size {} x grad-accum {}{}",
                      batch.step_tokens() * ranks, batch.seq_len, batch.batch_size,
                      batch.micro_batches, ranks > 1 ? formatted(" x ranks {}", ranks) : ""));
  print_row("schedule", schedule_text(job.options.schedule) + epochs_text(job));
  if (job.resumed) print_resume(job, *job.resumed);
  print_row("output", output_text(job));
  print_row("device", job.target.description);
  print_ranks(job);
  print_row("attention", job.attention->description());
}

void print_memory(const Job& job) {
  const StepSettings& settings = job.settings;
  const auto& [choices, plan] = job.fitted;
  const bool accumulates = settings.batch.micro_batches > 1;
  std::string precision = formatted("weights {}, optimizer state {}", dtype_name(settings.dtype),
                                    precision_text(choices.state_dtype));
  if (settings.lora) precision += ", adapters fp32";
  if (settings.precision != &kDense)
    precision += formatted(", the blocks' GEMMs {}", settings.precision->name);
  if (accumulates)
    precision += formatted(", gradient sums {}", precision_text(choices.accumulator_dtype));
  if (settings.ranks > 1)
    precision += formatted(", reduction {}", dtype_name(settings.chosen_reduce_dtype()));
  print_row("precision", precision);
  if (settings.ranks > 1) {
    print_row("gathering", choices.keep_gathered ? "weights are kept for the backward pass"
                                                 : "weights are gathered for each pass");
  }
  if (has_int8_base(settings)) {
    print_row("transposes", choices.activations.keeps_transposed_weights
                                ? "the INT8 base's transposed weights are kept"
                                : "the INT8 base is transposed in each backward pass");
  }
  print_row("recompute", recompute_text(choices.activations));

  const bool limited = job.budget_bytes != MemoryLimits().budget_bytes;
  print_row("memory",
            formatted("{} ({} bytes), {}", byte_size_text(plan.total_bytes()), plan.total_bytes(),
                      limited ? "of " + byte_size_text(job.budget_bytes) + " available"
                              : "with no --memory-budget to fit"));
  for (const auto& [purpose, bytes] : plan.resident_bytes_by_purpose) {
    print_memory_item(bytes, purpose);
  }
  print_memory_item(
      plan.pass_bytes,
      formatted("activations{} and workspaces (at most {} alive at once)",
                accumulates ? "" : ", gradients", byte_size_text(plan.live_pass_bytes)));
  if (settings.backend == STEPFUSE_BACKEND_CUDA) print_driver_count(job);
}

}  // namespace trainer
