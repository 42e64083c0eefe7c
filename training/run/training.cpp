#include <algorithm>
#include <cmath>
#include <exception>

#include "checkpoint/adapter.h"
#include "checkpoint/together.h"
#include "distributed/stop_signal.h"
#include "model/families/config_file.h"
#include "planner/planned_arena.h"
#include "run/consistency.h"
#include "run/loop.h"
#include "run/metrics_file.h"
#include "run/progress.h"

namespace trainer {
namespace {

// Renews the rank's deadline with each unit, since a large model on a slow disk takes long.
class PacedWeights final : public InitialWeights {
 public:
  PacedWeights(const InitialWeights& weights, Team& team) : weights_(weights), team_(team) {}

  void write(Executor& executor, const Unit& unit, const Range& range,
             const Tensor& flat) const override {
    team_.begin("loading the weights");
    weights_.write(executor, unit, range, flat);
  }

 private:
  const InitialWeights& weights_;
  Team& team_;
};

size_t export_bytes(const ModelExtras& files, const ModelLayout& layout, DType dtype) {
  size_t bytes = byte_count(dtype, {layout.parameter_count()});
  for (const auto& file : files) bytes += file.second.size();
  return bytes;
}

// What the job will write to its output folder.
WritePlan write_plan(const Job& job) {
  // The step time is not known yet. Three saves reach the peak of the default --keep-checkpoints.
  constexpr int64_t kLikelyTimedSaves = 3;
  const Options& options = job.options;
  const DType dtype = job.settings.dtype;
  const DType state = job.fitted.choices.state_dtype;
  const ModelLayout layout = job.settings.spec().layout();
  WritePlan plan{.checkpoint_bytes = checkpoint_bytes(layout, dtype, state),
                 .ranks = job.settings.ranks,
                 .kept = std::max<int64_t>(options.keep_checkpoints, 1)};

  if (options.keep_best) ++plan.kept;

  const int64_t first = job.start().step;
  const int64_t last = options.last_step();
  const bool finishes = last == options.schedule.steps;
  if (finishes && options.lora_rank)
    plan.adapter_bytes = export_bytes(job.adapter_files, layout, kF32);
  if (finishes && (!options.lora_rank || options.merge))
    plan.model_bytes =
        export_bytes(job.export_files, ModelSpec(job.model.config).layout(), job.export_dtype);
  if (last == first || (options.keep_checkpoints == 0 && finishes)) return plan;
  plan.saves = 1;
  if (options.keep_checkpoints == 0) return plan;
  if (options.save_every > 0)
    plan.saves += (last - 1) / options.save_every - first / options.save_every;
  if (options.keep_best) plan.saves += (last - first) / job.data.validation_interval(options);
  if (options.save_minutes > 0)
    plan.saves = std::max(plan.saves, std::min<int64_t>(last - first, kLikelyTimedSaves));
  return plan;
}

// A job's state on the device, from loading it to exporting the model.
class Training : Immovable {
 public:
  Training(const Job& job, Team& team)
      : job_(job),
        options_(job.options),
        team_(team),
        device_(*job.target.device),
        stream_(device_.make_stream()),
        communication_stream_(job.collectives ? device_.make_urgent_stream() : nullptr),
        interconnect_(job.collectives ? std::optional(Interconnect{device_, *communication_stream_,
                                                                   *job.collectives})
                                      : std::nullopt),
        arena_(job.fitted.plan, device_, options_.poison_memory ? stream_.get() : nullptr),
        executor_(job.settings.backend, arena_, device_, *stream_),
        step_(executor_, job.settings, job.fitted.choices, *job.attention,
              interconnect_ ? &*interconnect_ : nullptr),
        loop_(job, team, *stream_, executor_, step_),
        start_(job.start()),
        saved_step_(job.resumed ? std::optional(start_.step) : std::nullopt),
        earlier_totals_(job.resumed ? job.resumed->manifest.totals : RunTotals()),
        best_(job.resumed && options_.keep_best ? job.resumed->manifest.best : std::nullopt) {}

  void load() {
    on_first_rank(team_, [&] {
      if (!options_.metrics.empty()) metrics_.emplace(job_);
    });
    // A checkpoint holds no frozen weights.
    if (!job_.resumed || job_.settings.lora) {
      step_.initialize(PacedWeights(*job_.model.weights, team_));
    } else {
      step_.initialize_for_restore();
    }
    if (!job_.resumed) return;

    const Checkpoint& checkpoint = *job_.resumed;
    const Manifest& manifest = checkpoint.manifest;
    Transfer transfer(device_, *stream_, team_, "loading " + checkpoint.folder.string());
    on_every_rank(team_, [&] { checkpoint.files->load(step_.layout(), step_.state(), transfer); });
    stream_->copy(step_.updates_made().data, &manifest.updates_made, sizeof manifest.updates_made);
    stream_->synchronize();
    job_.output->checkpoints().set_aside_after(manifest.step);
  }

  RunPosition take_steps() {
    if (!options_.exported.empty()) return start_;
    started_ = now();
    ProgressPrinter progress(options_.schedule.steps, options_.projected_ranks.has_value());
    const auto on_step = [&](const StepReport& report) {
      trained_targets_ += report.targets;
      read_tokens_ += report.tokens;
      if (prints()) progress.add(report);
      if (metrics_ &&
          !stop_on_fault([&] { metrics_->add(report, totals(), device_.used_bytes()); })) {
        metrics_.reset();
      }
      if (!is_best(report)) return false;
      unsaved_best_ = {report.step, *report.validation_loss, job_.data.validation_identity()};
      return true;
    };
    const auto on_save = [&](const RunPosition& at) { save(at, loop_.check_weights()); };
    const RunPosition end = loop_.run(start_, on_step, on_save);
    if (prints()) progress.finish();
    if (prints() && loop_.profile()) print_profile(loop_.profile()->rows());
    return end;
  }

  // Saves and exports what it can before it reports an error.
  void finish(const RunPosition& end) {
    const bool stopped = end.step < options_.schedule.steps;
    const bool moved = end.step > start_.step;
    if (moved && (!stopped || loop_.too_many_bad_steps())) check_something_was_trained();
    const Health health = moved && job_.output ? loop_.check_weights() : Health::kSound;
    // One step at a huge learning rate is not divergence: users read a gradient off its export.
    const bool ruined =
        health == Health::kNotFinite || (health != Health::kSound && options_.schedule.steps > 1);
    const bool diverged = ruined || (loop_.too_many_bad_steps() && !options_.projected_ranks);

    std::exception_ptr failed_save;
    const bool saves = stopped || diverged || options_.keep_checkpoints > 0;
    try {
      if (job_.output && moved && saves && saved_step_ != end.step) save(end, health);
    } catch (const SharedError&) {
      if (stopped || diverged) throw;
      failed_save = std::current_exception();  // the model is smaller, and may still be written
    }
    if (diverged) throw SharedError(divergence_text(end));
    if (stopped) {
      say(formatted("stopped at step {}; {}", end.step, resume_text()));
    } else if (job_.output) {
      export_result(end.step);
    }
    if (failed_save) std::rethrow_exception(failed_save);
    on_every_rank(team_, [] {
      if (!fault_behind_stop().empty()) throw Error(fault_behind_stop());
    });
  }

 private:
  [[nodiscard]] bool prints() const { return team_.placement().rank == 0; }

  void say(const std::string& line) const {
    if (prints()) print_line(line);
  }

  // Unknown after a resume from a checkpoint that has none.
  [[nodiscard]] std::optional<RunTotals> totals() const {
    if (!earlier_totals_) return std::nullopt;
    return RunTotals{earlier_totals_->tokens + read_tokens_,
                     earlier_totals_->seconds + Seconds(now() - started_).count()};
  }

  [[nodiscard]] bool is_best(const StepReport& report) const {
    const std::optional<double>& loss = report.validation_loss;
    return options_.keep_best && loss && std::isfinite(*loss) && (!best_ || *loss < best_->loss);
  }

  void check_something_was_trained() {
    if (updates_made() == 0) {
      throw SharedError(
          "no step had a finite gradient, so nothing was trained; check the model's weights");
    }
    if (trained_targets_ == 0 && start_.step == 0 && job_.output) {
      throw SharedError("no step had a token to train on, so nothing was trained");
    }
  }

  // A resume would take weights that have diverged for its baseline, so they are never saved.
  void save(const RunPosition& position, Health health) {
    if (health != Health::kSound) {
      return say(formatted("step {} is not saved: its weights have diverged", position.step));
    }
    Transfer transfer(device_, *stream_, team_, formatted("saving step {}", position.step));
    if (unsaved_best_ && unsaved_best_->step == position.step) best_ = unsaved_best_;
    const Manifest manifest{.step = position.step,
                            .updates_made = updates_made(),
                            .next_sequence = position.sequences,
                            .data = job_.data_fingerprint,
                            .identities = job_.identities,
                            .config_json = job_.export_files.at(kConfigFileName),
                            .dtype = job_.settings.dtype,
                            .state_dtype = job_.fitted.choices.state_dtype,
                            .flags = recorded_flags(job_),
                            .shards = {},
                            .lora = job_.settings.lora,
                            .totals = totals(),
                            .best = best_};
    job_.output->save(manifest, step_.layout(), step_.state(), transfer,
                      std::max<int64_t>(options_.keep_checkpoints, 1));
    saved_step_ = position.step;
    say("saved " + job_.output->checkpoints().path_of(position.step).string());
  }

  void export_result(int64_t step) {
    OutputFolder& output = *job_.output;
    const auto trained = [&](const ModelExtras& files) {
      return job_.exporter->trained_export(files, executor_, step_.layout(), step_.state(), step);
    };
    if (!job_.settings.lora) {
      write(output.model(), trained(job_.export_files));
      retire(output.adapter());
    } else {
      write(output.adapter(), with_peft_names(trained(job_.adapter_files)));
      export_merged_model();
    }
    if (options_.keep_checkpoints == 0) output.checkpoints().keep_latest(0);
  }

  // Leaves DIR/model as the merge of DIR/adapter, or with no model.
  void export_merged_model() {
    const ExportFolder& model = job_.output->model();
    // Only rank 0 reads it, and so only rank 0 merges: the disk sets the pace.
    std::optional<StoredAdapter> adapter;
    bool merged_already = false;
    on_first_rank(team_, [&] {
      adapter.emplace(job_.output->adapter().path());
      merged_already = model.origin() == adapter->identity();
      if (job_.merger) check_base_is_unchanged();
    });
    if (job_.merger) {
      write(model, job_.merger->merged_export(job_.export_files, executor_,
                                              adapter ? &*adapter : nullptr));
      return;
    }
    if (options_.overwrite || !on_any_rank(team_, merged_already)) retire(model);
    if (options_.model_is_preset) {
      say(formatted("its base is random: --model {} --seed {} --steps 0, without LoRA, writes that",
                    options_.model, options_.seed));
    }
  }

  // Its files are mapped, so they show whatever has been written over them since the start.
  void check_base_is_unchanged() const {
    const auto on_progress = [&] { team_.begin("checking " + options_.model); };
    if (job_.model.identity(on_progress) == job_.identities.at("model")) return;
    fail("--merge: the weights in {} have changed during the run, so only the adapter was written",
         options_.model);
  }

  void write(const ExportFolder& folder, const Export& contents) {
    const std::string path = folder.path();
    Transfer transfer(device_, *stream_, team_, "writing " + path);
    for (const Path& file : job_.output->write(folder, contents, transfer))
      say("kept a file that was in the way as " + file.string());
    say("wrote " + path);
  }

  void retire(const ExportFolder& folder) {
    if (const std::optional<std::string> note = job_.output->retire(folder)) say(*note);
  }

  [[nodiscard]] std::string resume_text() const {
    if (!saved_step_) return "nothing was saved";
    return formatted("to go on, run the same command with --resume{}",
                     options_.output.empty() ? " --output " + job_.output->path().string()
                     : options_.overwrite    ? " in place of --overwrite"
                                             : "");
  }

  [[nodiscard]] std::string divergence_text(const RunPosition& end) const {
    const std::string symptom =
        loop_.too_many_bad_steps()
            ? formatted("{} steps in a row had a gradient that is not finite or a huge loss",
                        DivergenceWatch::kMostBadStepsInARow)
            : "the latest weights are huge, not finite, or far worse than at the start";
    const std::string remains = saved_step_
                                    ? "The last good checkpoint is " +
                                          job_.output->checkpoints().path_of(*saved_step_).string()
                                    : "No checkpoint was saved";
    return formatted(
        "step {}: training has diverged, so no model was written: {}. {}. Try a lower --lr",
        end.step, symptom, remains);
  }

  int64_t updates_made() {
    int64_t count = 0;
    stream_->copy(&count, step_.updates_made().data, sizeof count);
    stream_->synchronize();
    return count;
  }

  const Job& job_;
  const Options& options_;
  Team& team_;
  Device& device_;
  std::unique_ptr<Stream> stream_;
  std::unique_ptr<Stream> communication_stream_;  // null with one rank
  std::optional<Interconnect> interconnect_;
  PlannedArena arena_;
  Executor executor_;
  TrainingStep step_;
  TrainingLoop loop_;
  RunPosition start_;
  std::optional<int64_t> saved_step_;  // of this run's latest checkpoint
  std::optional<RunTotals> earlier_totals_;
  std::optional<BestStep> best_;          // among the steps that were saved
  std::optional<BestStep> unsaved_best_;  // a step whose weights have diverged stays unsaved
  Moment started_ = now();
  int64_t read_tokens_ = 0;
  int64_t trained_targets_ = 0;
  std::optional<MetricsFile> metrics_;
};

}  // namespace

void train(Job& job, Team& team) {
  team.begin("setting up");
  if (job.output) job.output->claim(write_plan(job), job.settings.lora.has_value());
  Training training(job, team);
  training.load();
  job.resumed.reset();  // a file that is still mapped keeps its disk space when it is deleted
  training.finish(training.take_steps());
}

}  // namespace trainer
