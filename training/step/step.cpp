#include "step/step.h"

#include <algorithm>
#include <optional>

#include "device/basic.h"
#include "device/trace.h"
#include "model/lora_weights.h"
#include "parameters/local_store.h"
#include "parameters/sharded_store.h"

namespace trainer {
namespace {

constexpr int64_t kResultWords = sizeof(StepResult) / sizeof(float);
constexpr int64_t kSummedResultWords = offsetof(StepResult, grad_norm) / sizeof(float);

int64_t unit_count(const ModelLayout& layout) { return std::ssize(layout.units()); }

std::unique_ptr<ParameterStore> make_store(Executor& executor, Communicator& communicator,
                                           const ModelLayout& layout, const StepSettings& settings,
                                           const MemoryChoices& choices) {
  std::optional<DType> accumulator_dtype;
  if (settings.batch.micro_batches > 1) accumulator_dtype = choices.accumulator_dtype;
  if (settings.ranks == 1) {
    return std::make_unique<LocalStore>(executor, layout, settings.dtype, accumulator_dtype,
                                        settings.seed);
  }
  return std::make_unique<ShardedStore>(
      executor, communicator, layout,
      ShardingSettings{.partition = {settings.rank, settings.ranks},
                       .dtype = settings.dtype,
                       .reduce_dtype = settings.chosen_reduce_dtype(),
                       .accumulator_dtype = accumulator_dtype,
                       .weight_order = Decoder::weight_order(settings.model, layout),
                       .keep_gathered = choices.keep_gathered,
                       .seed = settings.seed});
}

}  // namespace

TrainingStep::TrainingStep(Executor& executor, const StepSettings& settings,
                           const MemoryChoices& choices, const Attention& attention,
                           const Interconnect* interconnect)
    : executor_(executor),
      settings_(settings),
      layout_(settings.spec().layout()),
      communicator_(executor, interconnect, settings.debug_delay == StreamRole::kCommunication),
      store_(make_store(executor, communicator_, layout_, settings, choices)),
      optimizer_(executor, settings.adamw, store_->owned(), choices.state_dtype, settings.seed),
      model_(executor, settings.model, settings.spec(), settings.dtype, *settings.precision,
             attention, layout_, *store_, choices.activations),
      totals_(executor.arena().resident("tables and scalars", kF32,
                                        {unit_count(layout_) + kResultWords})),
      result_(totals_.select(0, unit_count(layout_)).data, kU8, {sizeof(StepResult)}) {
  if (settings.debug_delay == StreamRole::kCompute) executor.delay_work();
}

void TrainingStep::initialize(const InitialWeights& weights) {
  executor_.arena().run_pass("weights", [&] {
    if (!settings_.lora) return optimizer_.start(weights);
    optimizer_.start(LoraWeights(weights, settings_.model, settings_.spec(), settings_.seed));
  });
  initialize_for_restore();
}

void TrainingStep::initialize_for_restore() {
  executor_.arena().run_pass("tables", [&] { model_.build_tables(); });
}

void TrainingStep::run(int64_t step, const Batch& batch, double learning_rate,
                       const Requests* requests,
                       const std::function<void(const Tensor&)>& on_summed) {
  for (int64_t micro_batch = 0; micro_batch < settings_.batch.micro_batches; ++micro_batch) {
    const bool first = micro_batch == 0;
    const bool last = micro_batch == settings_.batch.micro_batches - 1;
    // All micro-batches between the first and the last use memory alike, and share one plan.
    executor_.arena().run_pass(formatted("micro-batch, first {}, last {}", first, last), [&] {
      if (first) fill(executor_, result_, 0);
      store_->begin_micro_batch(step, micro_batch);
      run_micro_batch(batch, micro_batch, batch.kept_targets, &Decoder::forward_backward);
      store_->end_micro_batch();
      if (last) update(learning_rate, requests, on_summed);
    });
  }
}

void TrainingStep::evaluate(const Batch& batch, int64_t micro_batch, const Requests* requests) {
  executor_.arena().run_pass("validation", [&] {
    fill(executor_, result_, 0);
    store_->begin_forward_only();
    run_micro_batch(batch, micro_batch, /*denominator=*/1, &Decoder::forward);
    sum_over_ranks(unit_count(layout_), requests);
  });
}

Tensor TrainingStep::sum_squared_weights(const Requests* requests) {
  const Tensor sums = totals_.slice(0, 0, unit_count(layout_));
  executor_.arena().run_pass("the weights' norm", [&] {
    fill(executor_, result_, 0);
    for (const StateShard& shard : state()) {
      optimizer_.sum_squares({layout_.units()[shard.unit].trained ? shard.weights : Tensor()},
                             sums.select(0, static_cast<int64_t>(shard.unit)));
    }
    sum_over_ranks(0, requests);
  });
  return sums;
}

Tensor TrainingStep::result_field(size_t offset, DType dtype) const {
  return {result_.select(0, static_cast<int64_t>(offset)).data, dtype, {}};
}

Tensor TrainingStep::request_fields() const {
  return result_.slice(0, offsetof(StepResult, requests), sizeof(Requests));
}

// A micro-batch's `count` values.
Buffer TrainingStep::upload(std::span<const int64_t> all, int64_t micro_batch, int64_t count) {
  Buffer values = executor_.arena().allocate(kI64, {count});
  executor_.upload(all.empty() ? nullptr : &all[micro_batch * count], values);
  return values;
}

void TrainingStep::run_micro_batch(const Batch& batch, int64_t micro_batch, int64_t denominator,
                                   void (Decoder::*pass)(const MicroBatch&)) {
  const int64_t tokens = settings_.batch.micro_batch_tokens();
  const Buffer inputs = upload(batch.inputs, micro_batch, tokens);
  const Buffer targets = upload(batch.targets, micro_batch, tokens);
  Buffer positions;
  Buffer offsets;
  if (settings_.documents) {
    positions = upload(batch.positions, micro_batch, tokens);
    offsets = upload(batch.offsets, micro_batch, settings_.offset_count());
  }
  std::optional<int64_t> kept_targets;
  if (settings_.documents || settings_.ignored_token) {
    const auto own =
        batch.targets.empty() ? batch.targets : batch.targets.subspan(micro_batch * tokens, tokens);
    kept_targets = tokens - std::count(own.begin(), own.end(), kIgnoredTarget);
  }
  const Buffer loss = executor_.arena().allocate(kF32, {});
  (model_.*pass)({inputs, {positions, offsets}, {targets, kept_targets, denominator, loss}});

  auto args = default_args<stepfuse_scale_add_args>();
  args.x = loss;
  args.out = args.y = result_field(offsetof(StepResult, loss), kF32);
  executor_.run(args);
}

void TrainingStep::sum_over_ranks(int64_t first_total, const Requests* requests) {
  executor_.upload(requests, request_fields());
  if (settings_.ranks == 1) return;
  const int64_t count = unit_count(layout_) + kSummedResultWords - first_total;
  communicator_.await(communicator_.all_reduce(totals_.slice(0, first_total, count)));
}

void TrainingStep::update(double learning_rate, const Requests* requests,
                          const std::function<void(const Tensor&)>& on_summed) {
  const TraceRange range("update");
  const std::vector<Tensor> gradients = store_->gradients();
  const Tensor sums = totals_.slice(0, 0, unit_count(layout_));
  for (size_t unit = 0; unit < gradients.size(); ++unit) {
    optimizer_.sum_squares(store_->norm_terms(unit, gradients[unit]),
                           sums.select(0, static_cast<int64_t>(unit)));
  }
  sum_over_ranks(0, requests);
  on_summed(request_fields());
  optimizer_.update(gradients, sums, learning_rate,
                    result_field(offsetof(StepResult, grad_norm), kF32),
                    result_field(offsetof(StepResult, skipped), kI32));
  store_->end_step();
}

}  // namespace trainer
