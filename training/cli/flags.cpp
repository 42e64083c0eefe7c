#include "cli/flags.h"

#include <fmt/ranges.h>
#include <strings.h>

#include <cmath>
#include <cstdlib>
#include <sstream>
#include <type_traits>
#include <utility>

#include "model/config.h"

namespace trainer {
namespace {

constexpr double kMaxSeqLen = 1 << 20;
constexpr double kMaxSeed = 1e18;
constexpr double kMaxRate = 1e9;
constexpr double kMaxToken = 1 << 24;
constexpr double kMaxRanks = 1 << 16;
constexpr double kMaxBeta = 0.999999;
constexpr double kMaxLoraRank = 4096;

// CLI11's own conversion reads "" as 0 and 010 as 8, and its Range accepts NaN.
template <class Number>
Number parse_number(const std::string& text, double least, double most) {
  char* end = nullptr;
  const long double value = std::strtold(text.c_str(), &end);  // holds any seed exactly
  if (text.empty() || *end != '\0') fail("'{}' is not a number", text);
  const auto rounded = static_cast<double>(value);
  if (!(rounded >= least && rounded <= most)) {
    fail("{} is not between {} and {}", text, least, most);
  }
  if (std::is_integral_v<Number> && value != std::floor(value)) {
    fail("{} is not a whole number", text);
  }
  return static_cast<Number>(value);
}

template <class Number>
FlagValue number(Number& field, double least, double most) {
  return {std::is_integral_v<Number> ? "INT" : "FLOAT",
          [=, &field](const std::string& text) { field = parse_number<Number>(text, least, most); },
          [&field] { return formatted("{}", field); }};
}

template <class Number>
FlagValue number(std::optional<Number>& field, double least, double most) {
  return {std::is_integral_v<Number> ? "INT" : "FLOAT",
          [=, &field](const std::string& text) { field = parse_number<Number>(text, least, most); },
          [&field] { return field ? formatted("{}", *field) : "not given"; }};
}

FlagValue byte_size(size_t& field) {
  return {"SIZE", [&field](const std::string& text) { field = parse_byte_size(text); },
          [&field] { return formatted("{}B", field); }};
}

FlagValue nonempty(std::string& field, const char* type) {
  const auto set = [&field](const std::string& text) {
    if (text.empty()) fail("must not be empty");
    field = text;
  };
  return {type, set, [&field] { return field; }};
}

template <class Value>
using Choices = std::vector<std::pair<std::string, Value>>;

template <class Value>
FlagValue one_of(Value& field, const Choices<Value>& choices) {
  std::string names;
  for (const auto& choice : choices) names += (names.empty() ? "{" : ",") + choice.first;
  names += '}';
  const auto set = [=, &field](const std::string& text) {
    const auto chosen = std::ranges::find(choices, text, &std::pair<std::string, Value>::first);
    if (chosen == choices.end()) fail("{} not in {}", text, names);
    field = chosen->second;
  };
  const auto text = [=, &field] {
    return std::ranges::find(choices, field, &std::pair<std::string, Value>::second)->first;
  };
  return {names, set, text};
}

// "auto" leaves the field empty.
template <class Value>
FlagValue auto_or(std::optional<Value>& field, Choices<std::optional<Value>> choices) {
  choices.emplace(choices.begin(), "auto", std::nullopt);
  return one_of(field, choices);
}

FlagValue dtype(std::optional<DType>& field) {
  return auto_or(field, {{"fp32", kF32}, {"bf16", kBF16}});
}

FlagValue step_or_best(std::string& field) {
  const auto set = [&field](const std::string& text) {
    field = text == kBestStep ? text : std::to_string(parse_number<int64_t>(text, 0, kMaxSteps));
  };
  return {formatted("STEP|{}", kBestStep), set, [&field] { return field; }};
}

// A switch, which takes no value.
FlagValue toggle(bool& field) {
  FlagValue value = one_of(field, {{"false", false}, {"true", true}});
  value.type.clear();
  return value;
}

// The switch of one precision. Turning it off leaves any other as it is.
FlagValue choosing(const Precision*& field, const Precision* precision) {
  const auto set = [&field, precision](const std::string& text) {
    bool on = false;
    toggle(on).set(text);
    if (on || field == precision) field = on ? precision : &kDense;
  };
  return {"", set, [&field, precision] { return formatted("{}", field == precision); }};
}

// Also takes a list as Python or JSON writes it, and PEFT's name for all the targets.
std::set<std::string> parse_lora_targets(std::string text) {
  const auto separates = [](char letter) {
    return std::string_view(",[]'\"").find(letter) != std::string_view::npos;
  };
  std::ranges::replace_if(text, separates, ' ');
  const std::string known = formatted("{}, or all-linear", fmt::join(kLoraTargets, ", "));
  std::set<std::string> targets;
  std::istringstream words(text);
  for (std::string word; words >> word;) {
    const auto is = [&](const char* name) { return strcasecmp(word.c_str(), name) == 0; };
    if (is("all-linear")) {
      targets.insert(kLoraTargets.begin(), kLoraTargets.end());
    } else if (const auto* target = std::ranges::find_if(kLoraTargets, is);
               target != kLoraTargets.end()) {
      targets.insert(*target);
    } else {
      fail("'{}' is not a target; choose from {}", word, known);
    }
  }
  if (targets.empty()) fail("the list is empty; choose from {}", known);
  return targets;
}

FlagValue lora_targets(std::set<std::string>& field) {
  return {kListType, [&field](const std::string& text) { field = parse_lora_targets(text); },
          [&field] { return lora_targets_text(field); }};
}

}  // namespace

Flags flag_table(Options& options) {
  Flags table;
  std::string heading;
  const auto add = [&](const char* name, const FlagValue& value, const std::string& default_text,
                       int roles, const std::string& help) -> Flag& {
    if (!default_text.empty()) value.set(default_text);
    return table.emplace_back(Flag{name, value, default_text, roles, help, heading});
  };

  // Paths and --device are kLocal, since ranks compare what those resolve to.
  heading = "Model and data";
  add("--model", nonempty(options.model, "NAME|DIR"), "", kLocal,
      "A Hugging Face folder of Qwen3, Qwen2, Llama, Mistral, Gemma 3 or SmolLM3, or random "
      "weights: " +
          preset_names());
  add("--data", nonempty(options.data, "FILE"), "", kLocal,
      "A file from stepfuse-prepare, text, or llm.c tokens (default: random tokens)");
  add("--no-shuffle", toggle(options.no_shuffle), "", kRecorded | kFixed, "Read the data in order");
  add("--ignore-token", number(options.ignored_token, -1, kMaxToken), "-1", kRecorded,
      "Leave targets with this id out of the loss; -1 for none");
  add("--seq-len", number(options.batch.seq_len, 1, kMaxSeqLen), "", kRecorded | kFixed,
      "Tokens in a sequence (default: 2048, or fewer for small data without --steps; tiny: 128)");
  add("--batch-size", number(options.batch.batch_size, 1, kMaxMicroBatchTokens), "", kRecorded,
      "Sequences in a rank's micro-batch (default: 1; tiny: 8)");
  add("--grad-accum", number(options.batch.micro_batches, 1, kMaxStepTokens), "1", kRecorded,
      "Micro-batches in a step");

  heading = "Optimisation";
  add("--lr", number(options.schedule.peak, 0, kMaxRate), "", kRecorded,
      "Peak learning rate (default: 3e-4; tiny: 1e-3; a folder: 2e-5, or 2e-4 with LoRA)");
  add("--warmup-steps", number(options.schedule.warmup_steps, 0, kMaxSteps), "", kRecorded,
      "Steps of linear warm-up (default: a tenth of --steps)");
  add("--steps", number(options.schedule.steps, 0, kMaxSteps), "200", kRecorded,
      "Optimizer steps; with --data, the default depends on the data's size");
  add("--epochs", number(options.epochs, 1e-9, kMaxSteps), "", kAgreed,
      "Passes over the data, in place of --steps")
      .excludes = {"--steps"};
  add("--min-lr-ratio", number(options.schedule.final_ratio, 0, 1), "0.1", kRecorded,
      "The final learning rate, as a fraction of --lr");
  add("--weight-decay", number(options.adamw.weight_decay, 0, kMaxRate), "0.1", kRecorded,
      "AdamW's weight decay; norm weights and biases get none");
  add("--beta1", number(options.adamw.beta1, 0, kMaxBeta), "0.9", kRecorded,
      "Decay of AdamW's first moment");
  add("--beta2", number(options.adamw.beta2, 0, kMaxBeta), "0.95", kRecorded,
      "Decay of AdamW's second moment");
  add("--adam-eps", number(options.adamw.eps, 1e-30, kMaxRate), "1e-08", kRecorded,
      "Added to AdamW's denominator");
  add("--max-grad-norm", number(options.adamw.max_grad_norm, 0, kMaxRate), "1", kRecorded,
      "Clip the gradient to this norm; 0 turns clipping off");
  add("--seed", number(options.seed, 0, kMaxSeed), "0", kRecorded | kFixed,
      "Seed of the initial weights, the data order and stochastic rounding");

  heading = "LoRA";
  add("--lora-rank", number(options.lora_rank, 1, kMaxLoraRank), "", kFixed,
      "Freeze the model, and train adapters of this rank");
  // With a constant alpha, an update is about as large at any rank, so one --lr suits them all.
  add("--lora-alpha", number(options.lora_alpha, 1e-9, kMaxRate), "32", kFixed,
      "An adapter's result is scaled by alpha / rank");
  add("--lora-targets", lora_targets(options.lora_targets), "all-linear", kFixed,
      formatted("The layers to adapt, among {}", fmt::join(kLoraTargets, ", ")));
  add("--merge", toggle(options.merge), "", kRecorded,
      "Beside DIR/adapter, write DIR/model: the original weights with the adapters added");
  add("--base-name", nonempty(options.base_name, "NAME"), "", kLocal,
      "The hub name by which the adapter refers to --model (default: its path)");

  heading = "Validation";
  add("--validation-data", nonempty(options.validation_data, "FILE"), "", kLocal,
      "Data to validate on (default: the validation documents of --data, if any)");
  add("--validate-every", number(options.validate_every, 0, kMaxSteps), "", kAgreed,
      "Steps between validations; 0 for none (default: a tenth of the steps)");
  add("--validation-sequences", number(options.validation_sequences, 1, kMaxSteps), "", kAgreed,
      "Validate on at most this many sequences (default: all)");

  heading = "Device and memory";
  MemoryLimits& memory = options.memory;
  add("--device",
      auto_or(options.backend, {{"cpu", STEPFUSE_BACKEND_CPU}, {"cuda", STEPFUSE_BACKEND_CUDA}}),
      "", kLocal, "Where to train; auto: the GPU if there is one");
  add("--dtype", dtype(options.dtype), "", kFixed,
      "Dtype of weights and activations; auto: bf16 on a GPU, fp32 on the CPU");
  std::vector<std::string> precision_flags;
  for (const Precision* precision : kPrecisions) {
    add(precision->flag, choosing(options.precision, precision), "", kRecorded, precision->help)
        .excludes = precision_flags;
    precision_flags.emplace_back(precision->flag);
  }
  add("--optimizer-state",
      auto_or(memory.state_dtype, {{"fp32", kF32}, {"bf16", kBF16}, {"int8", kI8}}), "", kFixed,
      "Dtype of AdamW's state; auto: fp32 if it fits, or else bf16");
  add("--grad-accum-dtype", dtype(memory.accumulator_dtype), "", kAgreed,
      "Dtype of gradients accumulated over micro-batches; auto: fp32 if it fits");
  // "none" repeats no GEMM. Only "auto" spends memory on keeping the results of norms.
  add("--recompute",
      auto_or(memory.recompute, {{"none", Recompute::kNorms},
                                 {"mlp", Recompute::kMlp},
                                 {"all", Recompute::kAll},
                                 {"attention", Recompute::kAttention}}),
      "", kAgreed, "Activations to recompute; auto: as few as will fit, chosen for each block");
  add("--memory-budget", byte_size(memory.budget_bytes), "", kLocal,
      "The most device memory to use, such as 78GiB (default: all that is free)");
  add("--deterministic", toggle(options.deterministic), "", kAgreed,
      "Make GPU runs repeat bit for bit");
  add("--check-attention", toggle(options.check_attention), "", kLocal,
      "Check cuDNN's attention against the tiled one at start-up, even on Hopper");
  add("--poison-memory", toggle(options.poison_memory), "", kLocal,
      "For debugging: fill unused memory with NaN");

  heading = "Ranks";
  add("--ranks", number(options.team.ranks, 1, kMaxRanks), "", kLocal,
      "Start this many ranks on this machine");
  add("--rendezvous", nonempty(options.team.rendezvous, "HOST:PORT"), "", kLocal,
      "The address at which ranks connect (default: MASTER_ADDR, MASTER_PORT + 1)");
  add("--share-gpu", toggle(options.team.share_gpu), "", kLocal,
      "Put all ranks on one GPU, for testing");
  add("--timeout", number(options.team.timeout_seconds, 0.1, kMaxSteps), "600", kLocal,
      "Seconds that start-up, a step or a stalled rank may take");
  add("--reduce-dtype", dtype(options.reduce_dtype), "", kAgreed,
      "Dtype of the gradient reduction; auto: --dtype, or fp32 above 8 ranks");
  add("--keep-gathered", auto_or(memory.keep_gathered, {{"on", true}, {"off", false}}), "off",
      kAgreed, "Keep gathered weights for the backward pass; auto: if they fit");
  add("--project-ranks", number(options.projected_ranks, 2, kMaxRanks), "", kLocal,
      "Time one rank of a job of this many, without communication")
      .excludes = {"--ranks"};
  add("--debug-delay",
      auto_or(options.debug_delay,
              {{"compute", StreamRole::kCompute}, {"communication", StreamRole::kCommunication}}),
      "", kLocal, "For debugging: delay one stream, to expose missing synchronisation");

  heading = "Output";
  add("--output", nonempty(options.output, "DIR"), "", kLocal,
      "Write DIR/model or DIR/adapter, and DIR/checkpoints (default with --data: a new folder in "
      "runs)");
  add("--no-save", toggle(options.no_save), "", kAgreed, "Write no model and no checkpoint")
      .excludes = {"--output"};
  add("--overwrite", toggle(options.overwrite), "", kAgreed, "Replace a run that DIR holds").needs =
      "--output";
  Flag& resume = add("--resume", toggle(options.resume), "", kAgreed,
                     "Continue from DIR's latest intact checkpoint");
  resume.needs = "--output";
  resume.excludes = {"--overwrite"};
  add("--save-every", number(options.save_every, 0, kMaxSteps), "0", kRecorded,
      "Steps between checkpoints; 0 for no limit");
  add("--save-minutes", number(options.save_minutes, 0, kMaxSteps), "15", kRecorded,
      "Minutes between checkpoints; 0 for no limit, the default with --save-every");
  add("--keep-checkpoints", number(options.keep_checkpoints, 0, kMaxSteps), "2", kRecorded,
      "How many checkpoints to keep; with 0, only a run that stops early saves one");
  add("--keep-best", toggle(options.keep_best), "", kRecorded,
      "Also keep a checkpoint of the step with the lowest validation loss");
  add("--stop-after", number(options.stop_after, 1, kMaxSteps), "", kAgreed,
      "Save and stop after this step of the schedule");
  Flag& exported = add("--export", step_or_best(options.exported), "", kAgreed,
                       "Train nothing, and export a kept checkpoint to DIR/exports");
  exported.needs = "--output";
  exported.excludes = {"--overwrite"};
  add("--export-dtype",
      auto_or(options.export_dtype, {{"fp32", kF32}, {"bf16", kBF16}, {"fp16", kF16}}), "",
      kRecorded, "Dtype of DIR/model; auto: that of --model, or for a preset --dtype");
  add("--metrics", nonempty(options.metrics, "FILE"), "", kLocal,
      "Write a line of JSON for each step");
  add("--profile", toggle(options.profile), "", kLocal, "Print the last step's time by operator");
  add("--dry-run", toggle(options.dry_run), "", kAgreed,
      "Print the memory plan and stop; needs no GPU");
  return table;
}

}  // namespace trainer
