#include "cli/flags.h"

#include <cmath>
#include <cstdlib>
#include <type_traits>
#include <utility>
#include <vector>

#include "model/config.h"

namespace trainer {
namespace {

constexpr double kMaxSeqLen = 1 << 20;
constexpr double kMaxSeed = 1e18;
constexpr double kMaxRate = 1e9;
constexpr double kMaxToken = 1 << 24;
constexpr double kMaxRanks = 1 << 16;
constexpr double kMaxBeta = 0.999999;

// Left alone, CLI11 reads "" as 0 and 010 as 8, and its Range lets NaN pass.
CLI::Validator number_within(double least, double most, bool whole) {
  return {[=](std::string& text) -> std::string {
            char* end = nullptr;
            // Wide enough to hold any seed exactly.
            const long double value = std::strtold(text.c_str(), &end);
            if (text.empty() || *end != '\0') return formatted("'{}' is not a number", text);
            const auto rounded = static_cast<double>(value);
            if (std::isnan(rounded) || rounded < least || rounded > most) {
              return formatted("{} is not between {} and {}", text, least, most);
            }
            if (!whole) return "";
            if (value != std::floor(value)) return formatted("{} is not a whole number", text);
            text = std::to_string(static_cast<int64_t>(value));
            return "";
          },
          ""};
}

// Adds flags under one heading of the help.
class FlagGroup {
 public:
  FlagGroup(CLI::App& app, const std::string& heading) : app_(app) {
    app.option_defaults()->group(heading);
  }

  CLI::Option* path(const char* flag, const char* kind, std::string& value,
                    const std::string& help) {
    return app_.add_option(flag, value, help)->type_name(kind)->check([](const std::string& text) {
      return text.empty() ? "must not be empty" : "";
    });
  }

  template <class Number>
  CLI::Option* number(const char* flag, Number& value, double least, double most,
                      const char* help) {
    return app_.add_option(flag, value, help)
        ->transform(number_within(least, most, std::is_integral_v<Number>));
  }

  template <class Number>
  CLI::Option* number(const char* flag, std::optional<Number>& value, double least, double most,
                      const char* help) {
    const auto set = [&value](const Number& given) { value = given; };
    return app_.add_option_function<Number>(flag, set, help)
        ->transform(number_within(least, most, std::is_integral_v<Number>));
  }

  // "auto" leaves the value unset.
  template <class Value>
  void choice(const char* flag, std::optional<Value>& value,
              const std::vector<std::pair<std::string, Value>>& choices, const char* help) {
    std::vector<std::string> names{"auto"};
    for (const auto& named : choices) names.push_back(named.first);
    const auto choose = [&value, choices](const std::string& name) {
      value.reset();
      for (const auto& named : choices) {
        if (named.first == name) value = named.second;
      }
    };
    app_.add_option_function<std::string>(flag, choose, help)
        ->type_name("")
        ->check(CLI::IsMember(names));
  }

 private:
  CLI::App& app_;
};

void add_model_flags(CLI::App& app, Options& options) {
  FlagGroup group(app, "Model and data");
  group.path(
      "--model", "NAME|DIR", options.model,
      "A Hugging Face folder of Qwen3, Qwen2 or Llama, or random weights: " + preset_names());
  group.path("--data", "FILE", options.data,
             "From stepfuse-prepare, or text, or llm.c tokens (default: random tokens)");
  app.add_flag_callback(
      "--no-shuffle", [&] { options.shuffle = false; }, "Read the data in order");
  group.number("--ignore-token", options.ignored_token, -1, kMaxToken,
               "As a target, this id adds nothing to the loss (default: -1, none)");
  group.number("--seq-len", options.batch.seq_len, 1, kMaxSeqLen,
               "Tokens in a sequence (default: 2048, or less for little data; tiny: 128)");
  group.number("--batch-size", options.batch.batch_size, 1, kMaxMicroBatchTokens,
               "Sequences in a rank's micro-batch (default: 1; tiny: 8)");
  group
      .number("--grad-accum", options.batch.micro_batches, 1, kMaxStepTokens,
              "Micro-batches in a step")
      ->capture_default_str();
}

void add_optimizer_flags(CLI::App& app, Options& options) {
  FlagGroup group(app, "Optimisation");
  Schedule& schedule = options.schedule;
  AdamWSettings& adamw = options.adamw;
  group.number("--lr", schedule.peak, 0, kMaxRate,
               "Peak learning rate (default: 3e-4; tiny: 1e-3; a folder: 2e-5)");
  group.number("--warmup-steps", options.warmup_steps, 0, kMaxSteps,
               "Steps of linear warm-up (default: a tenth of --steps)");
  CLI::Option* steps =
      group.number("--steps", schedule.steps, 0, kMaxSteps,
                   "Optimizer steps (default: as many as --data needs; without it, 200)");
  group
      .number("--epochs", options.epochs, 1e-9, kMaxSteps,
              "Passes over the data, in place of --steps")
      ->excludes(steps);
  for (CLI::Option* option : {
           group.number("--min-lr-ratio", schedule.final_ratio, 0, 1,
                        "The cosine decay ends at this times --lr"),
           group.number("--weight-decay", adamw.weight_decay, 0, kMaxRate,
                        "For matrices; norm weights and biases get none"),
           group.number("--beta1", adamw.beta1, 0, kMaxBeta, "Decay of AdamW's first moment"),
           group.number("--beta2", adamw.beta2, 0, kMaxBeta, "Decay of AdamW's second moment"),
           group.number("--adam-eps", adamw.eps, 1e-30, kMaxRate, "Added to AdamW's denominator"),
           group.number("--max-grad-norm", adamw.max_grad_norm, 0, kMaxRate,
                        "Clip the gradient to this norm; 0 turns clipping off"),
           group.number("--seed", options.seed, 0, kMaxSeed,
                        "Keys weights, data order and rounding"),
       }) {
    option->capture_default_str();
  }
}

void add_device_flags(CLI::App& app, Options& options) {
  FlagGroup group(app, "Device and memory");
  const std::vector<std::pair<std::string, DType>> dtypes{{"fp32", kF32}, {"bf16", kBF16}};
  group.choice("--device", options.backend,
               {{"cpu", STEPFUSE_BACKEND_CPU}, {"cuda", STEPFUSE_BACKEND_CUDA}},
               "auto: the GPU if there is one");
  group.choice("--dtype", options.dtype, dtypes,
               "Of weights and activations; auto: bf16 on a GPU, fp32 on the CPU");
  app.add_flag("--fp8", options.fp8, "Run the blocks' GEMMs in FP8");
  group.choice("--optimizer-state", options.memory.state_dtype, dtypes, "auto: fp32 where it fits");
  group.choice("--grad-accum-dtype", options.memory.accumulator_dtype, dtypes,
               "Of gradients summed over micro-batches; auto: fp32 where it fits");
  group.choice("--recompute", options.memory.recompute,
               {{"none", Recompute::kNone}, {"mlp", Recompute::kMlp}, {"all", Recompute::kAll}},
               "auto: the least that fits, block by block");
  app.add_option_function<std::string>(
         "--memory-budget",
         [&](const std::string& text) {
           try {
             options.memory.budget_bytes = parse_byte_size(text);
           } catch (const Error& error) {
             throw CLI::ValidationError("--memory-budget", error.what());
           }
         },
         "Plan for at most this much, as in 78GiB (default: what is free)")
      ->type_name("SIZE");
  app.add_flag("--deterministic", options.deterministic, "Make GPU runs repeat bit for bit");
  app.add_flag("--check-attention", options.check_attention,
               "Compare fused attention with plain at start-up on Hopper too");
  app.add_flag("--poison-memory", options.poison_memory, "For debugging: keep unused memory NaN");
}

void add_rank_flags(CLI::App& app, Options& options) {
  FlagGroup group(app, "Ranks");
  TeamOptions& team = options.team;
  CLI::Option* ranks =
      group.number("--ranks", team.ranks, 1, kMaxRanks, "Start this many ranks on this machine");
  group.path("--rendezvous", "HOST:PORT", team.rendezvous,
             "Where ranks meet (default: MASTER_ADDR, MASTER_PORT + 1)");
  app.add_flag("--share-gpu", team.share_gpu, "Put all ranks on one GPU, for testing");
  group
      .number("--timeout", team.timeout_seconds, 0.1, kMaxSteps,
              "Seconds that start-up, a step or a stalled rank may take")
      ->capture_default_str();
  group.choice("--reduce-dtype", options.reduce_dtype, {{"fp32", kF32}, {"bf16", kBF16}},
               "In which gradients are summed over ranks; auto: fp32 above 8 ranks");
  options.memory.keep_gathered = false;
  group.choice("--keep-gathered", options.memory.keep_gathered, {{"on", true}, {"off", false}},
               "Keep whole weights for the backward pass (default: off); auto: if they fit");
  group
      .number("--project-ranks", options.projected_ranks, 2, kMaxRanks,
              "Time one rank's share of so many, with no communication")
      ->excludes(ranks);
  group.choice("--debug-delay", options.debug_delay,
               {{"compute", StreamRole::kCompute}, {"communication", StreamRole::kCommunication}},
               "For debugging: hold one stream back");
}

void add_output_flags(CLI::App& app, Options& options) {
  FlagGroup group(app, "Output");
  CLI::Option* output =
      group.path("--output", "DIR", options.output,
                 "Write DIR/model and DIR/checkpoints (default with --data: a new folder in runs)");
  app.add_flag("--no-save", options.no_save, "Write no model and no checkpoint")->excludes(output);
  CLI::Option* overwrite =
      app.add_flag("--overwrite", options.overwrite, "Replace a run that DIR holds")->needs(output);
  app.add_flag("--resume", options.resume, "Go on from DIR's last whole checkpoint")
      ->excludes(overwrite)
      ->needs(output);
  group.number("--save-every", options.save_every, 0, kMaxSteps,
               "Steps between checkpoints (default: 0, not by steps)");
  group.number("--save-minutes", options.save_minutes, 0, kMaxSteps,
               "Most minutes between checkpoints (default: 15; with --save-every: 0, no limit)");
  group
      .number("--keep-checkpoints", options.keep_checkpoints, 0, kMaxSteps,
              "Delete all but the latest so many; 0 saves one only on a stop")
      ->capture_default_str();
  group.number("--stop-after", options.stop_after, 1, kMaxSteps,
               "Save and stop after this step of the schedule");
  group.path("--metrics", "FILE", options.metrics, "Write a line of JSON for each step");
  app.add_flag("--profile", options.profile, "Print the last step's time by operator");
  app.add_flag("--dry-run", options.dry_run, "Print the memory plan and stop; needs no GPU");
}

void add_validation_flags(CLI::App& app, Options& options) {
  FlagGroup group(app, "Validation");
  group.path("--validation-data", "FILE", options.validation_data,
             "(default: the validation documents of --data, if it has any)");
  group.number("--validate-every", options.validate_every, 0, kMaxSteps,
               "Steps between validations; 0 for none (default: a tenth of the steps)");
  group.number("--validation-sequences", options.validation_sequences, 1, kMaxSteps,
               "Take only the first so many (default: all)");
}

}  // namespace

void add_flags(CLI::App& app, Options& options) {
  app.option_defaults()->take_last();
  FlagGroup(app, "Options")
      .path("--config", "FILE", options.options_file,
            "Read flags from a TOML file; the command line's win");
  add_model_flags(app, options);
  add_optimizer_flags(app, options);
  add_validation_flags(app, options);
  add_device_flags(app, options);
  add_rank_flags(app, options);
  add_output_flags(app, options);
}

}  // namespace trainer
