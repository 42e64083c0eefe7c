#include "step/step.h"

#include <optional>

#include "ops/basic.h"

namespace trainer {

TrainingStep::TrainingStep(Executor& executor, const StepSettings& settings,
                           const MemoryChoices& choices, const Attention& attention)
    : executor_(executor),
      shape_(settings.batch),
      layout_(settings.model),
      store_(executor, layout_, settings.dtype,
             shape_.micro_batches > 1 ? std::optional(choices.accumulator_dtype) : std::nullopt,
             settings.seed),
      optimizer_(executor, settings.adamw, store_.owned(), choices.state_dtype, settings.seed),
      model_(executor, settings.model, layout_, attention, store_, choices.activations),
      result_(executor.arena().resident("tables and scalars", kU8, {sizeof(StepResult)})) {}

void TrainingStep::initialize(const InitialWeights& weights) {
  executor_.arena().run_pass("initialize", [&] {
    for (size_t unit = 0; unit < layout_.units().size(); ++unit) {
      weights.write(executor_, layout_.units()[unit], optimizer_.exact_weights(unit));
    }
    optimizer_.start();
    model_.build_tables();
  });
}

void TrainingStep::run(int64_t step, const Batch& batch, double learning_rate) {
  for (int64_t micro_batch = 0; micro_batch < shape_.micro_batches; ++micro_batch) {
    const bool first = micro_batch == 0;
    const bool last = micro_batch == shape_.micro_batches - 1;
    // All micro-batches between the first and the last use memory alike, and share one plan.
    executor_.arena().run_pass(formatted("micro-batch, first {}, last {}", first, last), [&] {
      if (first) fill(executor_, result_, 0);
      store_.begin_micro_batch(step, micro_batch);
      run_micro_batch(batch, micro_batch);
      if (last) update(learning_rate);
    });
  }
}

Tensor TrainingStep::result_field(size_t offset, DType dtype) const {
  return {result_.select(0, static_cast<int64_t>(offset)).data, dtype, {}};
}

Buffer TrainingStep::upload_tokens(std::span<const int64_t> step_tokens, int64_t micro_batch) {
  const int64_t count = shape_.micro_batch_tokens();
  Buffer tokens = executor_.arena().allocate(kI64, {count});
  executor_.upload(step_tokens.empty() ? nullptr : &step_tokens[micro_batch * count], tokens);
  return tokens;
}

void TrainingStep::run_micro_batch(const Batch& batch, int64_t micro_batch) {
  const Buffer inputs = upload_tokens(batch.inputs, micro_batch);
  const Buffer targets = upload_tokens(batch.targets, micro_batch);
  const Buffer loss = executor_.arena().allocate(kF32, {});
  model_.forward_backward(
      {.inputs = inputs,
       .targets = targets,
       .step_targets = batch.kept_targets,
       .loss = loss,
       .invalid_count = result_field(offsetof(StepResult, invalid_tokens), kI32)});

  auto args = default_args<stepfuse_scale_add_args>();
  args.x = loss;
  args.out = args.y = result_field(offsetof(StepResult, loss), kF32);
  executor_.run(args);
}

void TrainingStep::update(double learning_rate) {
  optimizer_.update(store_.gradients(), learning_rate,
                    result_field(offsetof(StepResult, grad_norm), kF32),
                    result_field(offsetof(StepResult, skipped), kI32));
  store_.end_step();
}

}  // namespace trainer
