#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "data/batch.h"
#include "distributed/communicator.h"
#include "model/attention.h"
#include "model/decoder.h"
#include "optimizer/adamw.h"
#include "parameters/initial_weights.h"
#include "parameters/parameter_store.h"
#include "parameters/state_shard.h"

namespace trainer {

enum class StreamRole : uint8_t { kCompute, kCommunication };

// What a step computes, and where.
struct StepSettings {
  ModelConfig model;
  BatchShape batch;  // of one rank
  stepfuse_backend backend = STEPFUSE_BACKEND_CPU;
  DType dtype = kF32;  // of weights, activations and one micro-batch's gradients
  AdamWSettings adamw;
  uint64_t seed = 0;
  bool deterministic = false;
  int rank = 0;
  int ranks = 1;
  std::optional<DType> reduce_dtype{};        // F32 or `dtype`, if it is asked for
  std::optional<int64_t> ignored_token{};     // as a target, it adds nothing to the loss
  std::optional<StreamRole> debug_delay{};    // stalls that stream, to expose a missing event
  std::optional<DocumentBounds> documents{};  // given if they are packed
  const Precision* precision = &kDense;
  std::optional<LoraSpec> lora{};  // its adapters, their gradients and their state are all F32

  // In which ranks sum gradients.
  [[nodiscard]] DType chosen_reduce_dtype() const {
    // NCCL rounds a bf16 sum at every hop, so its error grows with the number of ranks.
    constexpr int kMostRanksSummingInBf16 = 8;
    return lora ? kF32 : reduce_dtype.value_or(ranks > kMostRanksSummingInBf16 ? kF32 : dtype);
  }

  [[nodiscard]] ModelSpec spec() const {
    return ModelSpec(model, lora, precision->quantizes_frozen_weights);
  }

  // Of a micro-batch's documents.
  [[nodiscard]] int64_t offset_count() const {
    return documents ? documents->offset_count(batch.batch_size) : 0;
  }

  [[nodiscard]] AttentionRequest attention_request() const {
    return {.shape = {batch.batch_size, batch.seq_len, model.heads, model.kv_heads, model.head_dim,
                      documents},
            .kinds = spec().attention_kinds(),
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
  bool keep_gathered = false;  // whole weights stay from a unit's forward pass to its backward pass
};

// What a rank asks of all ranks: 1 or 0. A step sums these beside its loss.
struct Requests {
  float stop = 0;
  float save = 0;
};

// What a step leaves on the device for the host to read later. It is the same on every rank.
struct StepResult {
  float loss;
  Requests requests;
  float grad_norm;
  int32_t skipped;
};

// One rank's part of the model, its optimizer and all their device state. No method waits for the
// device, and each leaves the compute stream ordered after all that it gave to any other.
class TrainingStep : Immovable {
 public:
  // One rank, or a dry executor, needs no interconnect.
  TrainingStep(Executor& executor, const StepSettings& settings, const MemoryChoices& choices,
               const Attention& attention, const Interconnect* interconnect = nullptr);

  // Call one of these two first. After the second, fill all of state() and updates_made(). A run
  // with LoRA always needs the first, for its frozen weights.
  void initialize(const InitialWeights& weights);
  void initialize_for_restore();

  // Steps count from 1. The batch must stay as it is until the device has finished the step.
  // The device reads `requests`, which is pinned, only once the gradient is done. `on_summed` can
  // queue work on their sum before the update.
  void run(int64_t step, const Batch& batch, double learning_rate, const Requests* requests,
           const std::function<void(const Tensor&)>& on_summed);
  // Leaves the sum of one micro-batch's losses, over all ranks, in the result, and changes nothing
  // else.
  void evaluate(const Batch& batch, int64_t micro_batch, const Requests* requests);

  // Returns one F32 for each unit, over all ranks, and 0 if it is frozen. The next step reuses
  // them.
  Tensor sum_squared_weights(const Requests* requests);

  // The bytes of the latest step's StepResult.
  [[nodiscard]] const Tensor& result() const { return result_; }
  [[nodiscard]] const ModelLayout& layout() const { return layout_; }
  // One for each unit.
  [[nodiscard]] std::vector<StateShard> state() const { return optimizer_.state(); }
  // One I64: the steps that were not skipped.
  [[nodiscard]] const Tensor& updates_made() const { return optimizer_.updates_made(); }

 private:
  [[nodiscard]] Tensor result_field(size_t offset, DType dtype) const;
  [[nodiscard]] Tensor request_fields() const;
  Buffer upload(std::span<const int64_t> all, int64_t micro_batch, int64_t count);
  void run_micro_batch(const Batch& batch, int64_t micro_batch, int64_t denominator,
                       void (Decoder::*pass)(const MicroBatch&));
  void sum_over_ranks(int64_t first_total, const Requests* requests);
  void update(double learning_rate, const Requests* requests,
              const std::function<void(const Tensor&)>& on_summed);

  Executor& executor_;
  StepSettings settings_;
  ModelLayout layout_;
  Communicator communicator_;
  std::unique_ptr<ParameterStore> store_;
  AdamW optimizer_;
  Decoder model_;
  // F32: each unit's sum of squared gradients, then the StepResult. One all-reduce covers the sums
  // and the fields before grad_norm.
  Tensor totals_;
  Tensor result_;
};

}  // namespace trainer
