// A block's linear layer, and the one place where precisions and LoRA differ:
//
//   y = x weight^T + bias + residual
//
// This class finds the input and holds the result. A subclass says how a matrix becomes an operand,
// runs the GEMMs, and may fuse the layer that produces x into making its operand.
#pragma once

#include <variant>

#include "model/layers/gated_activation.h"
#include "model/layers/norm.h"

namespace trainer {

// Where a linear layer's input comes from: a matrix, or a layer that has not yet run.
using Producer = std::variant<Activation*, RmsNorm*, GatedActivation>;

struct OperandLayout {
  Buffer values;
  Buffer scale{};    // of quantised values
  Buffer balance{};  // what their columns were divided by, if anything
};

// A matrix as GEMMs read it. Each GEMM sums along the last dimension of both its operands, since
// 8-bit tensor cores can do nothing else, so a sum down columns needs the transpose.
struct Operand {
  OperandLayout rowwise;     // the matrix
  OperandLayout columnwise;  // its transpose
};

enum class Layouts : uint8_t { kRowwise, kColumnwise, kBoth };

class Linear : Immovable {
 public:
  struct Setup {
    LayerContext& context;
    LinearSpec spec;
    Recompute dropped_from;  // the level at which the backward pass computes y again
  };

  enum class Role : uint8_t { kInput, kWeight, kGradient };

  explicit Linear(const Setup& setup);
  virtual ~Linear() = default;

  // Fills what the layer holds beside its parameters, once those have been loaded.
  virtual void prepare() {}

  // The GEMM adds the residual, if there is one. The forward pass must then be done with that, and
  // with the producer's input, unless the producer is a norm.
  Activation& forward(const Producer& x, Activation* residual = nullptr);

  // These write the parameters' gradients, and return dx.
  virtual Buffer backward(const Tensor& dy) = 0;
  virtual Buffer backward(const Operand& dy) = 0;
  // For a layer whose producer is a gated activation. Returns the gradient of gate_up, as an
  // operand of `source`, which is the layer that made gate_up and has no bias.
  virtual Operand backward_through_gate(const Tensor& dy, const Linear& source) = 0;

  [[nodiscard]] virtual Operand operand(Role role, Buffer matrix, Layouts layouts) const = 0;

 protected:
  [[nodiscard]] LayerContext& context() const { return context_; }
  [[nodiscard]] Executor& executor() const { return context_.executor; }
  [[nodiscard]] bool reads_gate() const {
    return std::holds_alternative<GatedActivation>(producer_);
  }
  [[nodiscard]] const GatedActivation& gated() const {
    return std::get<GatedActivation>(producer_);
  }
  Operand input_operand(Layouts layouts);

  // Returns y. When the backward pass is `repeating` this, memory is short.
  virtual Buffer output(const Tensor& residual, bool repeating) = 0;

  // Unless a subclass fuses them, these run the producer and then make an operand of its result.
  // Of the gated activations, only SwiGLU has fused operators.
  [[nodiscard]] virtual Operand norm_operand(RmsNorm& norm, Layouts layouts) const;
  [[nodiscard]] virtual Operand swiglu_operand(const Tensor& gate_up) const;

 private:
  Buffer compute(bool repeating);
  [[nodiscard]] Operand unfused_gated_operand(const Tensor& gate_up) const;

  LayerContext& context_;
  Producer producer_;
  Activation* residual_ = nullptr;
  Activation y_;
};

}  // namespace trainer
