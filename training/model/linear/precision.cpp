#include "model/linear/precision.h"

#include <utility>

#include "device/basic.h"

namespace trainer {

void Precision::check_sizes(const ModelConfig& model, int64_t micro_batch_tokens) const {
  for (const auto& [what, size] : {std::pair{"--batch-size times --seq-len", micro_batch_tokens},
                                   {"hidden_size", model.hidden},
                                   {"intermediate_size", model.intermediate},
                                   {"head_dim", model.head_dim}}) {
    if (size % size_multiple == 0) continue;
    throw UsageError(formatted("{} needs {} to be a multiple of {}, but it is {}", flag, what,
                               size_multiple, size));
  }
}

void Precision::check_gpu(const Device& gpu) const {
  if (gpu.capability() >= least_capability) return;
  fail("{} needs a GPU of compute capability {}.{} or later, which the {} is not", flag,
       least_capability / 10, least_capability % 10, gpu.name());
}

LinearFactory::LinearFactory(LayerContext& context, const Precision& precision, bool lora,
                             int64_t layers)
    : context_(context),
      precision_(precision),
      lora_(lora),
      state_(
          context.arena().resident("tables and scalars", kF32, {layers, precision.state_words})) {}

std::unique_ptr<Linear> LinearFactory::make(const LinearSpec& spec, Recompute dropped_from) {
  const Linear::Setup setup{context_, spec, dropped_from};
  if (lora_) return precision_.make_lora_linear(setup);
  return precision_.make_linear(setup, state_.select(0, made_++));
}

void LinearFactory::clear_state() const { fill(context_.executor, state_, 0); }

}  // namespace trainer
