// A block's linear layer, and the one place where precisions differ. It runs three GEMMs:
//
//   y = x weight^T + bias + residual      dx = dy weight      dweight = dy^T x
//
// This class orders them and saves their operands. A subclass says how a matrix becomes an operand
// and how two are multiplied, and may fuse the layer that produces x into making its operand.
#pragma once

#include <variant>

#include "model/layers/norm.h"
#include "model/layers/swiglu.h"

namespace trainer {

// Where a linear layer's input comes from: a matrix, or a layer that has not yet run.
using Producer = std::variant<Activation*, RmsNorm*, SwiGlu>;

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

  explicit Linear(const Setup& setup);
  virtual ~Linear() = default;

  // The GEMM adds the residual, if there is one. The forward pass must then be done with that, and
  // with the producer's input, unless the producer is a norm.
  Activation& forward(const Producer& x, Activation* residual = nullptr);

  // These write the parameters' gradients, and return dx.
  Buffer backward(const Tensor& dy);
  Buffer backward(const Operand& dy);
  // For a layer whose producer is SwiGLU. Returns the gradient of SwiGLU's input, as an operand of
  // `source`, which is the layer that made that input and has no bias.
  Operand backward_through_swiglu(const Tensor& dy, const Linear& source);

 protected:
  enum class Role : uint8_t { kInput, kWeight, kGradient };
  enum class Gemm : uint8_t { kForward, kInputGradient, kWeightGradient };

  struct SwiGluGradients {
    Operand dgate_up;
    Operand y;  // columnwise
  };

  [[nodiscard]] Executor& executor() const { return context_.executor; }

  [[nodiscard]] virtual Operand operand(Role role, Buffer matrix, Layouts layouts) const = 0;
  // out = a b^T + addend
  virtual void multiply(Gemm gemm, const OperandLayout& a, const OperandLayout& b,
                        const Tensor& addend, const Tensor& out) const = 0;
  // Unless a subclass fuses them, this multiplies and then adds the bias.
  virtual void write_output(const OperandLayout& x, const OperandLayout& weight, const Tensor& bias,
                            const Tensor& residual, const Tensor& y) const;

  // Unless a subclass fuses them, these run the producer and then make operands of its results.
  [[nodiscard]] virtual Operand norm_operand(RmsNorm& norm, Layouts layouts) const;
  [[nodiscard]] virtual Operand swiglu_operand(const Tensor& gate_up) const;
  [[nodiscard]] virtual SwiGluGradients swiglu_gradients(Buffer gate_up, Buffer dy,
                                                         const Linear& source) const;

  // Unless a subclass has operators for them, these are calls of multiply().
  virtual Buffer input_gradient(const Operand& dy);
  virtual void weight_gradient(const Operand& dy, const Operand& x);
  [[nodiscard]] const Weight& weight() const { return weight_; }

 private:
  Operand input_operand(Layouts layouts);
  Buffer compute_output(Layouts weight_layouts);
  void bias_gradient(const Tensor& dy);

  LayerContext& context_;
  Weight weight_;
  Weight bias_;
  Producer producer_;
  Activation* residual_ = nullptr;
  Activation y_;
  Saved<Operand> x_columnwise_;
  Saved<Operand> weight_columnwise_;
};

}  // namespace trainer
