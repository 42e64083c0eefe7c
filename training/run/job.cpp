#include "run/job.h"

#include <utility>

#include "checkpoint/adapter.h"
#include "checkpoint/together.h"
#include "model/families/config_file.h"
#include "run/consistency.h"
#include "run/data_checks.h"
#include "run/metrics_file.h"

namespace trainer {
namespace {

ExistingRun existing_run(const Options& options) {
  if (options.resume) return ExistingRun::kResume;
  return options.overwrite ? ExistingRun::kOverwrite : ExistingRun::kRefuse;
}

// A dry run or a projection plans for ranks that were not started.
int planned_ranks(const Options& options, const Placement& place) {
  return options.projected_ranks.value_or(options.team.ranks.value_or(place.ranks));
}

void read_inputs(Job& job, Team& team) {
  const Options& options = job.options;
  const auto on_progress = [&] { team.begin("opening the model and the data"); };
  on_progress();
  on_every_rank(team, [&] {
    if (team.placement().rank == 0) check_metrics_replaceable(options.metrics);
    job.model = ModelSource::open(options);
    job.data = JobData::read(options, on_progress);
    if (job.data.has_documents()) job.model.tokenizer = {job.model.extras, options.model};
  });
  check_ranks_agree(job, team);
  if (options.saves()) {
    job.output = std::make_unique<OutputFolder>(
        options.output.empty() ? OutputFolder::fresh_path(team) : Path(options.output),
        existing_run(options), options.lora_rank.has_value(), team,
        Seconds(options.team.timeout_seconds));
  }
  if (options.resume || team.placement().ranks > 1 || (options.saves() && !options.dry_run)) {
    identify_inputs(job, team, on_progress);
  }
}

Checkpoint open_latest(const Job& job, const Team& team) {
  return job.output->checkpoints().open_latest([&](const std::string& fault) {
    if (team.placement().rank == 0) print_row("damaged", fault);
  });
}

// The run's own folder is only read, so the run may still be going.
void open_for_export(Job& job, Team& team) {
  const Options& options = job.options;
  const auto best_step = [&] {
    if (const std::optional<BestStep> best = open_latest(job, team).manifest.best)
      return best->step;
    throw SharedError("--export best: {} has no best checkpoint, which --keep-best saves",
                      options.output);
  };
  const int64_t step = options.exported == kBestStep ? best_step() : std::stoll(options.exported);
  job.resumed = job.output->checkpoints().open_kept(step);
  job.output = std::make_unique<OutputFolder>(
      job.output->path() / "exports" / job.resumed->folder.filename(), ExistingRun::kResume,
      job.resumed->manifest.lora.has_value(), team, Seconds(options.team.timeout_seconds));
}

void open_checkpoint(Job& job, Team& team) {
  if (job.options.exported.empty()) {
    // Lock first, or a run that is still exiting could save a later checkpoint than the one opened.
    if (!job.options.dry_run) job.output->lock_if_present();
    job.resumed = open_latest(job, team);
  } else {
    open_for_export(job, team);
  }
  on_every_rank(team, [&] {
    // --model may name the run's own export, which has newer weights but the same other files.
    // With LoRA that holds the adapters already, and restoring the options refuses it.
    const Settings& saved = job.resumed->manifest.identities;
    if (saved.contains("model") && job.options.model_is_own_export()) {
      job.identities["model"] = saved.at("model");
    }
    restore_options(job);
    // A preset's weights follow the seed, which may only now be known.
    if (job.options.model_is_preset) job.model.weights = ModelSource::open(job.options).weights;
  });
}

void check_best_can_be_kept(const Job& job) {
  if (!job.data.validation) {
    throw UsageError("--keep-best needs validation, and this run has none");
  }
  if (!job.resumed) return;
  const std::optional<BestStep>& best = job.resumed->manifest.best;
  if (!best || best->measured_on == job.data.validation_identity()) return;
  fail(
      "--resume: the best step so far was validated on {}, and this run would take {}; give the "
      "same again, or --keep-best=false",
      best->measured_on, job.data.validation_identity());
}

void open_data(Job& job, int ranks) {
  Options& options = job.options;
  options.batch.seq_len = job.data.choose_seq_len(options, ranks);
  // A resume cannot change its training data, so only its --validation-data is checked.
  if (!job.resumed) {
    check_data_suits_model(job.data, job.model, options);
    check_chats_fit(job.data, options.batch.seq_len);
  } else if (!options.validation_data.empty() && job.data.validation_part.corpus) {
    const JobData validation{.validation_part = job.data.validation_part};
    check_data_suits_model(validation, job.model, options);
    check_chats_fit(validation, options.batch.seq_len);
  }
  job.data.open_datasets(options, job.model.config.vocab);

  if (!options.exported.empty()) return options.set_steps(job.start().step);
  if (options.keep_best) check_best_can_be_kept(job);
  if (options.epochs || !(options.data.empty() || options.gave("--steps"))) {
    options.set_steps(job.data.choose_steps(options, job.start(), ranks));
  }
  if (job.resumed) check_steps_remain(options, *job.resumed);
}

// Empty for a preset, which cannot be loaded.
std::string base_name(const Options& options) {
  if (!options.base_name.empty() || options.model_is_preset) return options.base_name;
  return canonical(Path(options.model));
}

// Built before training, so that a bad file cannot fail the export of a trained model.
void build_export_files(Job& job) {
  const std::string original = job.model.original_config();
  job.export_files = std::move(job.model.extras);
  add_stop_tokens(job.export_files, job.data.stop_tokens(job.model.tokenizer),
                  parse_json_object(original, kConfigFileName), job.options.model);
  if (const auto& lora = job.settings.lora) {
    job.adapter_files = job.export_files;
    job.adapter_files[kAdapterConfigFileName] = adapter_config_text(*lora, base_name(job.options));
  }
  const std::string& config = job.export_files[kConfigFileName] =
      config_text(job.model.config, job.export_dtype, original);
  parse_config(config, "the exported config.json");
}

StepSettings step_settings(const Job& job, const Placement& place) {
  const Options& options = job.options;
  const DType dtype = options.dtype.value_or(options.team.on_gpu ? kBF16 : kF32);
  if (dtype == kF32 && options.memory.accumulator_dtype == kBF16) {
    throw UsageError("--grad-accum-dtype bf16 needs --dtype bf16");
  }
  if (dtype == kF32 && options.reduce_dtype == kBF16) {
    throw UsageError("--reduce-dtype bf16 needs --dtype bf16");
  }
  options.precision->check_sizes(job.model.config, options.batch.micro_batch_tokens());
  StepSettings settings;
  settings.precision = options.precision;
  settings.model = job.model.config;
  settings.batch = options.batch;
  settings.backend = options.team.on_gpu ? STEPFUSE_BACKEND_CUDA : STEPFUSE_BACKEND_CPU;
  settings.dtype = dtype;
  settings.adamw = options.adamw;
  settings.seed = static_cast<uint64_t>(options.seed);
  settings.deterministic = options.deterministic;
  settings.rank = place.rank;
  settings.ranks = planned_ranks(options, place);
  settings.reduce_dtype = options.reduce_dtype;
  settings.lora = options.lora();
  if (options.ignored_token >= 0) settings.ignored_token = options.ignored_token;
  settings.debug_delay = options.debug_delay;
  settings.documents = job.data.document_bounds(options.batch.seq_len);
  return settings;
}

void open_device(Job& job, Team& team) {
  team.begin("opening the device");
  on_every_rank(team, [&] {
    job.target = open_target(job.options, team.placement());
    AttentionRequest request = job.settings.attention_request();
    request.always_check = job.options.check_attention;
    job.attention = std::make_unique<Attention>(request, job.target.device.get());
  });
  if (job.options.dry_run) return;
  if (job.options.projected_ranks) {
    job.collectives = projected_collectives();
  } else if (job.settings.ranks > 1) {
    job.collectives = open_collectives(team, job.settings.backend);
  }
}

}  // namespace

void prepare(Job& job, Team& team) {
  // The files first, so that a mistake in them is reported at once.
  read_inputs(job, team);
  if (job.options.resume) open_checkpoint(job, team);
  on_every_rank(team, [&] { open_data(job, planned_ranks(job.options, team.placement())); });
  // Again, since a rank may have taken an omitted flag from the checkpoint or the data.
  check_ranks_agree(job, team);
  job.settings = step_settings(job, team.placement());
  job.export_dtype = job.options.export_dtype.value_or(
      job.model.pretrained != nullptr ? job.model.pretrained->dtype() : job.settings.dtype);
  if (job.output) on_every_rank(team, [&] { build_export_files(job); });
  open_device(job, team);
}

void plan_memory(Job& job, Team& team) {
  team.begin("planning memory");
  MemoryLimits limits = agree_on_limits(job.options, job.target, team);
  for (const Flag& flag : job.flags) {
    if (job.resumed && (flag.roles & kFixed) != 0) limits.fixed_flags.insert(flag.name);
  }
  job.budget_bytes = limits.budget_bytes;
  on_every_rank(team, [&] {
    job.fitted = fit_step(job.settings, limits, *job.attention, *job.model.weights);
    job.exporter.emplace(job.settings.backend, job.settings.lora ? kF32 : job.export_dtype,
                         job.settings.seed, job.fitted.plan);
    if (!job.options.merge) return;
    job.merger.emplace(job.settings, *job.model.weights, job.export_dtype);
    job.merger->plan(job.fitted.plan, limits.budget_bytes);
  });
  check_plans_agree(job, team);
}

}  // namespace trainer
