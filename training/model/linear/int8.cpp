// GEMMs in INT8: all three, or those of the backward pass. docs/int8.md has the recipe.
//
// An operand depends on its own matrix alone, so there is no state to save, and recomputing changes
// no bit. The library's linear layer quantises the weight, so a weight's operand is only a view.
#include <utility>

#include "device/basic.h"
#include "model/linear/precision.h"

namespace trainer {

TRAINER_OPERATOR(int8_linear_backward);
TRAINER_OPERATOR(int8_linear_forward);
TRAINER_OPERATOR(int8_quantize);
TRAINER_OPERATOR(int8_rms_norm);
TRAINER_OPERATOR(int8_swiglu_backward);
TRAINER_OPERATOR(int8_swiglu_forward);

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

template <>
WorkDetail detail_of(const stepfuse_int8_quantize_args& args) {
  return {.sizes = {args.x.shape[0], args.x.shape[1]}};
}

namespace {

// The forward pass is in the weights' own dtype.
class Int8BackwardLinear : public Linear {
 public:
  using Linear::Linear;

 protected:
  [[nodiscard]] Operand allocate(const Shape& shape, Layouts layouts) const {
    constexpr int64_t kRotatedRun = 256;
    Arena& arena = executor().arena();
    const auto quantized = [&](int64_t rows, int64_t width) {
      const int64_t padded = (width + kRotatedRun - 1) / kRotatedRun * kRotatedRun;
      return OperandLayout{arena.allocate(STEPFUSE_DTYPE_I8, {rows, padded}),
                           arena.allocate(kF32, {rows})};
    };
    Operand result;
    if (layouts != Layouts::kColumnwise) {
      result.rowwise = quantized(shape[0], shape[1]);
      result.rowwise.balance = arena.allocate(kF32, {shape[1]});
    }
    if (layouts != Layouts::kRowwise) result.columnwise = quantized(shape[1], shape[0]);
    return result;
  }

  // Runs any of the library's operators that write INT8.
  template <class Args>
  Operand quantize(Args args, const Shape& shape, Layouts layouts) const {
    Operand result = allocate(shape, layouts);
    args.q = result.rowwise.values;
    args.scale = result.rowwise.scale;
    args.balance = result.rowwise.balance;
    args.q_transposed = result.columnwise.values;
    args.scale_transposed = result.columnwise.scale;
    executor().run(args);
    return result;
  }

  [[nodiscard]] Operand quantized(const Tensor& matrix, Layouts layouts) const {
    auto args = default_args<stepfuse_int8_quantize_args>();
    args.x = matrix;
    return quantize(args, matrix.sizes(), layouts);
  }

  [[nodiscard]] Operand operand(Role role, Buffer matrix, Layouts layouts) const override {
    if (role == Role::kWeight) return {{borrowed(matrix)}, {borrowed(matrix)}};
    if (role == Role::kGradient) return quantized(matrix, layouts);
    Operand x = layouts == Layouts::kRowwise ? Operand() : quantized(matrix, Layouts::kColumnwise);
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
    args.weight = weight;
    return args;
  }

 private:
  Buffer input_gradient(const Operand& dy) override {
    const Tensor value = weight().value();
    Buffer dx =
        executor().arena().allocate(value.dtype, {dy.rowwise.values.shape[0], value.shape[1]});
    auto args = with_operands<stepfuse_int8_linear_backward_args>(dy.rowwise, value);
    args.dx = dx;
    executor().run(args);
    return dx;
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

  [[nodiscard]] SwiGluGradients swiglu_gradients(Buffer gate_up, Buffer dy,
                                                 const Linear& /*source*/) const override {
    Operand y = allocate(dy.sizes(), Layouts::kColumnwise);
    auto args = default_args<stepfuse_int8_swiglu_backward_args>();
    args.dy = dy;
    args.gate_up = gate_up;
    args.y_transposed = y.columnwise.values;
    args.y_scale = y.columnwise.scale;
    return {quantize(args, gate_up.sizes(), Layouts::kBoth), std::move(y)};
  }
};

class Int8Linear final : public Int8BackwardLinear {
 public:
  using Int8BackwardLinear::Int8BackwardLinear;

 private:
  [[nodiscard]] Operand operand(Role role, Buffer matrix, Layouts layouts) const override {
    if (role == Role::kInput) return quantized(matrix, layouts);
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
    return norm.forward_with<stepfuse_int8_rms_norm_args>(
        [&](const auto& args, const Tensor& x) { return quantize(args, x.sizes(), layouts); });
  }

  [[nodiscard]] Operand swiglu_operand(const Tensor& gate_up) const override {
    auto args = default_args<stepfuse_int8_swiglu_forward_args>();
    args.gate_up = gate_up;
    return quantize(args, {gate_up.shape[0], gate_up.shape[1] / 2}, Layouts::kRowwise);
  }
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
                      .make_linear = make_int8_linear<Int8Linear>};

const Precision kInt8Backward{.flag = "--int8-backward",
                              .help = "Run the blocks' GEMMs in INT8, in the backward pass only",
                              .name = "INT8 in the backward pass",
                              .memory_share_for_norms = 0.08,
                              .make_linear = make_int8_linear<Int8BackwardLinear>};

}  // namespace trainer
