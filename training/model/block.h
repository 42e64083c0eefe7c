// One transformer block:
//
//   midway = input + attention_out(attention(rotary(qkv(norm(input)))))
//   output = midway + down(swiglu(gate_up(norm(midway))))
#pragma once

#include <optional>

#include "model/attention/attention.h"
#include "model/layers.h"
#include "model/layout.h"
#include "model/linear.h"
#include "model/rotary.h"

namespace trainer {

// Which GEMMs a block's backward pass runs again instead of keeping their results.
enum class Recompute : uint8_t {
  kNone,
  kMlp,  // gate_up
  kAll,  // qkv and attention_out too
};

// The inputs of attention, and the buffer that holds their q and k.
struct Rotated {
  Buffer storage;
  Heads heads;
};

// A norm, and its result as the next layer's input.
struct Normalized {
  RmsNorm norm;
  Factor y;
};

// Of each linear layer in a block.
template <class Each>
struct BlockLayers {
  Each qkv;
  Each attention_out;
  Each gate_up;
  Each down;
};

// What a forward pass leaves for the backward pass, which rebuilds any that is not given. The
// result of SwiGLU is never kept, and that of attention always is.
struct BlockActivations {
  Buffer input;
  Buffer qkv;
  Buffer attended;
  Buffer attention_statistics;
  Buffer midway;
  Buffer gate_up;
  // Cheap to rebuild.
  std::optional<Normalized> attention_norm;
  std::optional<Rotated> rotated;
  std::optional<Normalized> mlp_norm;
  std::optional<Factor> attended_factor;
  BlockLayers<Factor> weights;  // with FP8
};

struct BlockGradients {
  BlockTensors tensors;
  bool accumulate = false;
};

// Where a micro-batch's documents lie. Neither is given unless they are packed.
struct Documents {
  Tensor positions;  // [batch, seq]
  Tensor attention_index;
};

class Block {
 public:
  // F32 words for a block's FP8 scales.
  static constexpr int64_t kScaleWords = 4 * Linear::kScaleWords;

  // The GEMMs are in FP8 if `scales` is given.
  Block(Executor& executor, const Attention& attention, const Rotary& rotary, double norm_eps,
        const BlockTensors& weights, const Tensor& scales, const Documents& documents);

  // Returns the output and fills `kept`. `keeps_norms`, for a block that recomputes nothing, keeps
  // all that is cheap to rebuild.
  Buffer forward(Buffer input, Recompute recompute, bool keeps_norms, BlockActivations& kept) const;
  // Turns `dresidual` from the output's gradient into the input's, and releases what was kept.
  void backward(BlockActivations kept, const Tensor& dresidual,
                const BlockGradients& gradients) const;

 private:
  [[nodiscard]] Normalized normalize(const Tensor& x, const Tensor& weight, const Linear& next,
                                     Copies copies) const;
  [[nodiscard]] Buffer project_qkv(Factor& normalized, Factor* kept_weight) const;
  [[nodiscard]] Rotated rotate(const Tensor& qkv) const;
  void attend(BlockActivations& kept) const;
  void mlp_backward(BlockActivations& kept, const Tensor& dresidual,
                    const BlockGradients& gradients) const;
  void attention_backward(BlockActivations& kept, const Tensor& dresidual,
                          const BlockGradients& gradients) const;

  Executor& executor_;
  const Attention& attention_;
  const Rotary& rotary_;
  double norm_eps_;
  BlockTensors weights_;
  BlockLayers<Linear> layers_;
  Documents documents_;
};

}  // namespace trainer
