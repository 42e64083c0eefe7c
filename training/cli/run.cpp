#include "cli/run.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "checkpoint/config_file.h"
#include "checkpoint/output_folder.h"
#include "checkpoint/pretrained.h"
#include "cli/progress.h"
#include "cli/summary.h"
#include "memory/planned_arena.h"
#include "step/loop.h"

namespace trainer {
namespace {

struct ModelSource {
  ModelConfig config;
  std::unique_ptr<InitialWeights> weights;
  std::optional<std::string> config_json{};  // a folder's own
};

ModelSource open_model(const Options& options) {
  if (model_presets().contains(options.model)) {
    return {model_presets().at(options.model), std::make_unique<RandomWeights>(options.seed)};
  }
  if (!is_directory(Path(options.model))) {
    fail("--model {} is neither a folder nor a preset ({})", options.model, preset_names());
  }
  auto pretrained = std::make_unique<PretrainedModel>(options.model);
  ModelSource source{pretrained->config(), nullptr, pretrained->config_json()};
  source.weights = std::move(pretrained);
  return source;
}

struct Target {
  stepfuse_backend backend;
  std::unique_ptr<Device> device;  // null in a dry run for a GPU that is not there
  std::string description;
};

Target open_target(const Options& options) {
  if (options.backend == STEPFUSE_BACKEND_CPU) return {STEPFUSE_BACKEND_CPU, open_cpu(), "CPU"};
  const std::optional<std::string> obstacle = why_no_gpu();
  if (!obstacle) {
    Target gpu{STEPFUSE_BACKEND_CUDA, open_gpu(0), ""};
    gpu.description = gpu.device->name();
    return gpu;
  }
  if (!options.backend) {
    return {STEPFUSE_BACKEND_CPU, open_cpu(), formatted("CPU (no usable GPU: {})", *obstacle)};
  }
  if (!options.dry_run) fail("--device cuda: no usable GPU: {}", *obstacle);
  return {STEPFUSE_BACKEND_CUDA, nullptr, formatted("a GPU that is not here ({})", *obstacle)};
}

StepSettings step_settings(const Options& options, const ModelConfig& config,
                           stepfuse_backend backend) {
  const DType dtype = options.dtype.value_or(backend == STEPFUSE_BACKEND_CUDA ? kBF16 : kF32);
  if (dtype == kF32 && options.memory.accumulator_dtype == kBF16) {
    throw UsageError("--grad-accum-dtype bf16 needs --dtype bf16");
  }
  return {.model = config,
          .batch = options.batch,
          .backend = backend,
          .dtype = dtype,
          .adamw = options.adamw,
          .seed = static_cast<uint64_t>(options.seed),
          .deterministic = options.deterministic};
}

// A dry run takes --memory-budget at its word, so that it can plan for a larger device.
MemoryLimits memory_limits(const Options& options, const Device* device) {
  MemoryLimits limits = options.memory;
  const bool hypothetical = options.dry_run && limits.budget_bytes != MemoryLimits().budget_bytes;
  if (device != nullptr && !hypothetical) {
    limits.budget_bytes = std::min(limits.budget_bytes, device->available_bytes());
  }
  return limits;
}

// Members are opened in order: the files first, so that a mistake in them is reported at once.
class Run {
 public:
  explicit Run(const Options& options)
      : options_(options),
        model_(open_model(options)),
        dataset_(options.data.empty() ? random_dataset(model_.config.vocab, options.seed)
                                      : open_dataset(options.data, options.batch.seq_len,
                                                     options.shuffle, options.seed)),
        output_(options.output.empty()
                    ? nullptr
                    : std::make_unique<OutputFolder>(options.output, options.overwrite)),
        target_(open_target(options)),
        settings_(step_settings(options, model_.config, target_.backend)),
        attention_(target_.device ? make_attention(settings_.attention_request())
                                  : make_dry_attention(settings_.attention_request())) {}

  [[nodiscard]] FittedStep plan() const {
    print_model(options_.model, model_.config, model_.config_json.has_value());
    print_summary_row("data", dataset_->description());
    print_schedule(options_.batch, options_.schedule);
    print_summary_row("device", target_.description);
    print_summary_row("attention", attention_->description());
    const MemoryLimits limits = memory_limits(options_, target_.device.get());
    FittedStep fitted = fit_step(settings_, limits, *attention_, *model_.weights);
    print_memory(settings_, fitted, limits.budget_bytes);
    return fitted;
  }

  void train(const FittedStep& fitted) const {
    if (output_) output_->create();
    Device& device = *target_.device;
    const std::unique_ptr<Stream> stream = device.make_stream();
    PlannedArena arena(fitted.plan, device, options_.poison_memory ? stream.get() : nullptr);
    Executor executor(settings_.backend, arena, device, *stream);
    TrainingStep step(executor, settings_, fitted.choices, *attention_);
    step.initialize(*model_.weights);

    take_steps(step, *stream, fitted.plan.total_bytes());
    stream->synchronize();
    if (!output_) return;
    output_->export_model(
        config_text(model_.config, settings_.dtype, model_.config_json.value_or("{}")),
        step.layout(), settings_.dtype, step.store(), *stream);
    print_line("wrote " + output_->model_path().string());
  }

 private:
  void take_steps(TrainingStep& step, Stream& stream, size_t peak_bytes) const {
    const int64_t step_tokens = settings_.batch.step_tokens();
    std::optional<MetricsFile> metrics;
    if (!options_.metrics.empty()) metrics.emplace(options_.metrics, step_tokens, peak_bytes);
    ProgressPrinter progress(options_.schedule.steps, step_tokens);
    TrainingLoop loop(*target_.device, stream, step, settings_, *dataset_);
    loop.run(options_.schedule, [&](const StepReport& report) {
      progress.add(report);
      if (metrics) metrics->add(report, target_.device->used_bytes());
    });
    progress.finish();
  }

  const Options& options_;
  ModelSource model_;
  std::unique_ptr<Dataset> dataset_;
  std::unique_ptr<OutputFolder> output_;
  Target target_;
  StepSettings settings_;
  std::unique_ptr<Attention> attention_;
};

}  // namespace

void run(const Options& options) {
  const Run prepared(options);
  const FittedStep fitted = prepared.plan();
  if (!options.dry_run) prepared.train(fitted);
}

}  // namespace trainer
