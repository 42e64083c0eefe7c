#pragma once

#include <cstddef>

#include "attention/attention.h"
#include "data/batch.h"
#include "model/initial_weights.h"
#include "model/model.h"
#include "optimizer/adamw.h"
#include "optimizer/local_store.h"

namespace trainer {

// What a step computes, and where.
struct StepSettings {
  ModelConfig model;
  BatchShape batch;
  stepfuse_backend backend = STEPFUSE_BACKEND_CPU;
  DType dtype = kF32;  // of weights, activations and one micro-batch's gradients
  AdamWSettings adamw;
  uint64_t seed = 0;
  bool deterministic = false;

  [[nodiscard]] AttentionRequest attention_request() const {
    return {.shape = {batch.batch_size, batch.seq_len, model.heads, model.kv_heads, model.head_dim},
            .backend = backend,
            .dtype = dtype,
            .deterministic = deterministic};
  }
};

// How it spends memory.
struct MemoryChoices {
  DType state_dtype = kF32;
  DType accumulator_dtype = kF32;  // of gradients summed over micro-batches
  ActivationPolicy activations;
};

// What a step leaves on the device for the host to read later.
struct StepResult {
  float loss;
  float grad_norm;
  int32_t skipped;
  int32_t invalid_tokens;
};

// The model, its optimizer and all their device state. No method waits for the device.
class TrainingStep : Immovable {
 public:
  TrainingStep(Executor& executor, const StepSettings& settings, const MemoryChoices& choices,
               const Attention& attention);

  void initialize(const InitialWeights& weights);
  // Steps count from 1. The batch must stay as it is until the device has finished the step.
  void run(int64_t step, const Batch& batch, double learning_rate);

  // The bytes of the latest step's StepResult.
  [[nodiscard]] const Tensor& result() const { return result_; }
  [[nodiscard]] const ModelLayout& layout() const { return layout_; }
  UnitStore& store() { return store_; }

 private:
  [[nodiscard]] Tensor result_field(size_t offset, DType dtype) const;
  Buffer upload_tokens(std::span<const int64_t> step_tokens, int64_t micro_batch);
  void run_micro_batch(const Batch& batch, int64_t micro_batch);
  void update(double learning_rate);

  Executor& executor_;
  BatchShape shape_;
  ModelLayout layout_;
  LocalStore store_;
  AdamW optimizer_;
  Model model_;
  Tensor result_;
};

}  // namespace trainer
