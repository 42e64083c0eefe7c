#include "model/block.h"

#include <utility>

namespace trainer {

namespace {

BlockLayers<Linear> make_layers(Executor& executor, const BlockTensors& weights,
                                const Tensor& scales) {
  const auto layer = [&](const Tensor& weight, int64_t index) {
    constexpr int64_t kWords = Linear::kScaleWords;
    return Linear(executor, weight,
                  scales.given() ? scales.slice(0, index * kWords, kWords) : scales);
  };
  return {layer(weights.qkv, 0), layer(weights.attention_out, 1), layer(weights.gate_up, 2),
          layer(weights.down, 3)};
}

// What a backward pass needs of a layer's input.
Copies backward_copies(const Tensor& kept_output) {
  return kept_output.given() ? Copies::kByColumn : Copies::kBoth;
}

}  // namespace

Block::Block(Executor& executor, const Attention& attention, const Rotary& rotary, double norm_eps,
             const BlockTensors& weights, const Tensor& scales, const Documents& documents)
    : executor_(executor),
      attention_(attention),
      rotary_(rotary),
      norm_eps_(norm_eps),
      weights_(weights),
      layers_(make_layers(executor, weights, scales)),
      documents_(documents) {}

Normalized Block::normalize(const Tensor& x, const Tensor& weight, const Linear& next,
                            Copies copies) const {
  const bool fp8 = next.inputs().fp8();
  const Buffer amax = fp8 ? executor_.arena().allocate(kF32, {}) : Buffer();
  RmsNorm norm(executor_, x, weight, norm_eps_, amax);
  Factor y = next.inputs().of(norm.y(), copies, amax);
  if (fp8) norm.release_y();
  return {std::move(norm), std::move(y)};
}

Buffer Block::project_qkv(Factor& normalized, Factor* kept_weight) const {
  Buffer qkv = layers_.qkv.forward(normalized, /*residual=*/{}, kept_weight);
  if (weights_.qkv_bias.given()) add_bias(executor_, qkv, weights_.qkv_bias);
  return qkv;
}

Rotated Block::rotate(const Tensor& qkv) const {
  // Rows as wide as qkv's give q, k and v the same strides, though v is read where it already is.
  Buffer storage = executor_.arena().allocate_like(qkv);
  const Heads projected = attention_.shape().unpack(qkv);
  Heads heads = attention_.shape().unpack(storage);
  heads.v = projected.v;
  rotary_.forward(projected, documents_.positions, weights_, heads);
  return {std::move(storage), heads};
}

void Block::attend(BlockActivations& kept) const {
  kept.rotated.emplace(rotate(kept.qkv));
  kept.attended = executor_.arena().allocate(kept.qkv.dtype,
                                             {kept.qkv.shape[0], weights_.attention_out.shape[1]});
  kept.attention_statistics =
      attention_.forward(executor_, kept.rotated->heads, documents_.attention_index,
                         attention_.shape().split_heads(kept.attended));
}

Buffer Block::forward(Buffer input, Recompute recompute, bool keeps_norms,
                      BlockActivations& kept) const {
  const Copies copies = keeps_norms ? Copies::kBoth : Copies::kByRow;
  const auto if_kept = [&](Factor& weight) { return keeps_norms ? &weight : nullptr; };

  kept.input = std::move(input);
  kept.attention_norm.emplace(normalize(kept.input, weights_.attention_norm, layers_.qkv, copies));
  kept.qkv = project_qkv(kept.attention_norm->y, if_kept(kept.weights.qkv));
  if (!keeps_norms) kept.attention_norm.reset();
  attend(kept);
  if (!keeps_norms) kept.rotated.reset();
  if (recompute == Recompute::kAll) kept.qkv.release();
  kept.attended_factor = layers_.attention_out.inputs().of(kept.attended, copies);
  kept.midway = layers_.attention_out.forward(*kept.attended_factor, kept.input,
                                              if_kept(kept.weights.attention_out));
  if (!keeps_norms) kept.attended_factor.reset();

  kept.mlp_norm.emplace(normalize(kept.midway, weights_.mlp_norm, layers_.gate_up, copies));
  kept.gate_up =
      layers_.gate_up.forward(kept.mlp_norm->y, /*residual=*/{}, if_kept(kept.weights.gate_up));
  if (!keeps_norms) kept.mlp_norm.reset();
  Factor activated = layers_.down.inputs().of_swiglu(kept.gate_up);
  if (recompute != Recompute::kNone) kept.gate_up.release();
  Buffer output = layers_.down.forward(activated, kept.midway, if_kept(kept.weights.down));
  if (recompute == Recompute::kAll) kept.midway.release();
  return output;
}

void Block::backward(BlockActivations kept, const Tensor& dresidual,
                     const BlockGradients& gradients) const {
  mlp_backward(kept, dresidual, gradients);
  attention_backward(kept, dresidual, gradients);
}

void Block::mlp_backward(BlockActivations& kept, const Tensor& dresidual,
                         const BlockGradients& gradients) const {
  const auto& [dweights, accumulate] = gradients;
  if (!kept.midway.given()) {
    kept.attended_factor = layers_.attention_out.inputs().of(kept.attended, Copies::kBoth);
    kept.midway = layers_.attention_out.forward(*kept.attended_factor, kept.input, nullptr);
  }
  const Buffer midway = std::move(kept.midway);
  auto [norm, normalized] = kept.mlp_norm ? std::move(*kept.mlp_norm)
                                          : normalize(midway, weights_.mlp_norm, layers_.gate_up,
                                                      backward_copies(kept.gate_up));
  if (!kept.gate_up.given()) {
    kept.gate_up = layers_.gate_up.forward(normalized, /*residual=*/{}, nullptr);
  }

  Factor dgate_up;
  {
    const Factor doutput = layers_.down.gradients().of(dresidual, Copies::kBoth);
    Buffer dactivated = layers_.down.input_gradient(doutput, std::move(kept.weights.down));
    SwiGluGradients swiglu = layers_.gate_up.gradients().of_swiglu_backward(
        std::move(kept.gate_up), std::move(dactivated), layers_.down.inputs());
    layers_.down.weight_gradient(doutput, swiglu.y, {dweights.down, accumulate});
    dgate_up = std::move(swiglu.dgate_up);
  }
  layers_.gate_up.weight_gradient(dgate_up, normalized, {dweights.gate_up, accumulate});
  norm.backward(weights_.mlp_norm,
                layers_.gate_up.input_gradient(dgate_up, std::move(kept.weights.gate_up)),
                dresidual, dresidual, {dweights.mlp_norm, accumulate});
}

void Block::attention_backward(BlockActivations& kept, const Tensor& dresidual,
                               const BlockGradients& gradients) const {
  const auto& [dweights, accumulate] = gradients;
  const AttentionShape& shape = attention_.shape();
  auto [norm, normalized] = kept.attention_norm ? std::move(*kept.attention_norm)
                                                : normalize(kept.input, weights_.attention_norm,
                                                            layers_.qkv, backward_copies(kept.qkv));
  if (!kept.qkv.given()) kept.qkv = project_qkv(normalized, nullptr);

  const Linear& out = layers_.attention_out;
  const Factor doutput = out.gradients().of(dresidual, Copies::kBoth);
  if (!kept.attended_factor)
    kept.attended_factor = out.inputs().of(kept.attended, Copies::kByColumn);
  out.weight_gradient(doutput, *kept.attended_factor, {dweights.attention_out, accumulate});
  kept.attended_factor.reset();
  const Buffer dqkv = executor_.arena().allocate_like(kept.qkv);
  {
    const Buffer dattended = out.input_gradient(doutput, std::move(kept.weights.attention_out));
    const Rotated rotated = kept.rotated ? std::move(*kept.rotated) : rotate(kept.qkv);
    attention_.backward(executor_, rotated.heads, documents_.attention_index,
                        shape.split_heads(kept.attended), kept.attention_statistics,
                        shape.split_heads(dattended), shape.unpack(dqkv));
  }
  rotary_.backward(shape.unpack(kept.qkv), documents_.positions, weights_, shape.unpack(dqkv),
                   dweights, accumulate);

  if (dweights.qkv_bias.given()) bias_gradient(executor_, dqkv, {dweights.qkv_bias, accumulate});
  const Factor dprojected = layers_.qkv.gradients().of(dqkv, Copies::kBoth);
  layers_.qkv.weight_gradient(dprojected, normalized, {dweights.qkv, accumulate});
  norm.backward(weights_.attention_norm,
                layers_.qkv.input_gradient(dprojected, std::move(kept.weights.qkv)), dresidual,
                dresidual, {dweights.attention_norm, accumulate});
}

}  // namespace trainer
