// GEMMs in INT8: all three, or those of the backward pass. docs/int8.md has the recipe.
//
// An operand depends on its own matrix alone, so there is no state to save, and recomputing changes
// no bit. The library's linear layer quantises the weight, so a weight's operand is only a view.
#include <utility>

#include "device/basic.h"
#include "model/linear/int8_operand.h"
#include "model/linear/precision.h"
#include "model/linear/trained.h"

namespace trainer {

TRAINER_OPERATOR(int8_linear_backward);
TRAINER_OPERATOR(int8_linear_forward);

template <>
WorkDetail detail_of(const stepfuse_int8_linear_forward_args& args) {
  return product_detail(args.q.shape[0], args.weight.shape[0], args.weight.shape[1]);
}

template <>
WorkDetail detail_of(const stepfuse_int8_linear_backward_args& args) {
  const int64_t tokens = args.q.shape[0];
  const int64_t outputs = args.weight.shape[0];
  const int64_t inputs = args.weight.shape[1];
  if (args.dx.dtype == STEPFUSE_DTYPE_NONE) return product_detail(outputs, inputs, tokens);
  return product_detail(tokens, inputs, outputs);
}

namespace {

// The forward pass is in the weights' own dtype.
class Int8BackwardLinear : public TrainedLinear {
 public:
  using TrainedLinear::TrainedLinear;

 protected:
  [[nodiscard]] Operand operand(Role role, Buffer matrix, Layouts layouts) const override {
    if (role == Role::kWeight) return {{borrowed(matrix)}, {borrowed(matrix)}};
    if (role == Role::kGradient) return quantizer_.of(matrix, layouts);
    Operand x =
        layouts == Layouts::kRowwise ? Operand() : quantizer_.of(matrix, Layouts::kColumnwise);
    if (layouts != Layouts::kColumnwise) x.rowwise.values = std::move(matrix);
    return x;
  }

  // Only the forward pass comes here.
  void multiply(Gemm /*gemm*/, const OperandLayout& a, const OperandLayout& b, const Tensor& addend,
                const Tensor& out) const override {
    matmul(executor(), a.values, transposed(b.values), out, addend);
  }

  template <class Args>
  static Args with_operands(const OperandLayout& quantized, const Tensor& weight) {
    auto args = default_args<Args>();
    args.q = quantized.values;
    args.scale = quantized.scale;
    args.balance = quantized.balance;
    args.unbalanced = !quantized.balance.given();
    args.weight = weight;
    return args;
  }

 private:
  void write_input_gradient(const Operand& dy, const Tensor& dx) override {
    auto args = with_operands<stepfuse_int8_linear_backward_args>(dy.rowwise, weight().value());
    args.dx = dx;
    executor().run(args);
  }

  void weight_gradient(const Operand& dy, const Operand& x) override {
    const auto [dweight, accumulate] = weight().gradient();
    auto args = with_operands<stepfuse_int8_linear_backward_args>(dy.rowwise, weight().value());
    args.q_transposed = dy.columnwise.values;
    args.scale_transposed = dy.columnwise.scale;
    args.x_transposed = x.columnwise.values;
    args.x_scale = x.columnwise.scale;
    args.dweight = dweight;
    args.accumulate = accumulate;
    args.dweight_norm = weight().place_for_gradient_norm();
    executor().run(args);
  }

  [[nodiscard]] GatedGradients swiglu_gradients(Buffer gate_up, Buffer dy,
                                                const Linear& /*source*/) const override {
    Operand y = quantizer_.allocate(dy.sizes(), Layouts::kColumnwise);
    return {quantizer_.of_swiglu_gradient(gate_up, dy, Layouts::kBoth, y), std::move(y)};
  }

  // Balancing the gradients would take 2% of a step, and hardly lowers their error.
  Int8Quantizer quantizer_{executor(), Balance::kOff};
};

class Int8Linear final : public Int8BackwardLinear {
 public:
  using Int8BackwardLinear::Int8BackwardLinear;

 private:
  [[nodiscard]] Operand operand(Role role, Buffer matrix, Layouts layouts) const override {
    if (role == Role::kInput) return balancing_.of(matrix, layouts);
    return Int8BackwardLinear::operand(role, std::move(matrix), layouts);
  }

  void write_output(const OperandLayout& x, const OperandLayout& weight, const Tensor& bias,
                    const Tensor& residual, const Tensor& y) const override {
    auto args = with_operands<stepfuse_int8_linear_forward_args>(x, weight.values);
    args.bias = bias;
    args.addend = residual;
    args.y = y;
    executor().run(args);
  }

  [[nodiscard]] Operand norm_operand(RmsNorm& norm, Layouts layouts) const override {
    return balancing_.of_norm(norm, layouts);
  }

  [[nodiscard]] Operand swiglu_operand(const Tensor& gate_up) const override {
    return balancing_.of_swiglu(gate_up);
  }

  Int8Quantizer balancing_{executor(), Balance::kOn};
};

template <class Layer>
std::unique_ptr<Linear> make_int8_linear(const Linear::Setup& setup, const Tensor& /*state*/) {
  return std::make_unique<Layer>(setup);
}

}  // namespace

// Keeping operands saves reading their matrices again, so they get as much memory as FP8's.
const Precision kInt8{.flag = "--int8",
                      .help = "Run the blocks' GEMMs in INT8",
                      .name = "INT8",
                      .memory_share_for_norms = 0.08,
                      .int8_head_gradient = true,
                      .make_linear = make_int8_linear<Int8Linear>,
                      .make_lora_linear = make_int8_lora_linear,
                      .quantizes_frozen_weights = true};

const Precision kInt8Backward{.flag = "--int8-backward",
                              .help = "Run the blocks' GEMMs in INT8, in the backward pass only",
                              .name = "INT8 in the backward pass",
                              .memory_share_for_norms = 0.08,
                              .int8_head_gradient = true,
                              .make_linear = make_int8_linear<Int8BackwardLinear>};

}  // namespace trainer
