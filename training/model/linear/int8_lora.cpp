// LoRA on a weight that was quantised to INT8 as it was loaded.
//
// The input's gradient needs the weight's transpose. That is made from the quantised weight, so it
// has the same bits whether it is kept for the whole run or made at each use.
#include "model/linear/int8_operand.h"
#include "model/linear/lora.h"
#include "model/linear/precision.h"

namespace trainer {

TRAINER_OPERATOR(conv_rot_dequantize);
TRAINER_OPERATOR(int8_lora_linear_backward);
TRAINER_OPERATOR(int8_lora_linear_forward);

template <>
WorkDetail detail_of(const stepfuse_int8_lora_linear_forward_args& args) {
  return product_detail(args.y.shape[0], args.y.shape[1], args.q.shape[1]);
}

template <>
WorkDetail detail_of(const stepfuse_int8_lora_linear_backward_args& args) {
  return product_detail(args.dx.shape[0], args.dx.shape[1], args.q.shape[1]);
}

namespace {

class Int8LoraLinear final : public LoraLinear {
 public:
  explicit Int8LoraLinear(const Setup& setup)
      : LoraLinear(setup, kBF16),
        // A balance would have to be applied to the weight before it is quantised.
        quantizer_(executor(), Balance::kOff),
        weight_(context().groups, spec().quantized),
        matrix_{spec().outputs(), spec().inputs()},
        transpose_{spec().inputs(), spec().outputs()} {
    if (context().keeps_transposed_weights)
      kept_transpose_ = context().arena().resident("transposed weights", kI8, {transpose_.bytes()});
  }

  void prepare() override {
    if (kept_transpose_.given()) write_transpose(kept_transpose_);
  }

 private:
  void write_transpose(const Tensor& bytes) const {
    const Tensor values = matrix_.values_in(weight_.value());
    const Buffer restored = context().arena().allocate(kBF16, values.sizes());
    auto args = default_args<stepfuse_conv_rot_dequantize_args>();
    args.q = values;
    args.scale = matrix_.scales_in(weight_.value());
    args.x = restored;
    executor().run(args);
    quantizer_.write(
        restored.slice(1, 0, matrix_.columns),
        {{}, {borrowed(transpose_.values_in(bytes)), borrowed(transpose_.scales_in(bytes))}});
  }

  [[nodiscard]] Buffer transpose() const {
    if (kept_transpose_.given()) return borrowed(kept_transpose_);
    Buffer bytes = context().arena().allocate(kI8, {transpose_.bytes()});
    write_transpose(bytes);
    return bytes;
  }

  [[nodiscard]] Operand operand(Role /*role*/, Buffer matrix, Layouts layouts) const override {
    return quantizer_.of(matrix, layouts);
  }

  [[nodiscard]] Operand norm_operand(RmsNorm& norm, Layouts layouts) const override {
    return quantizer_.of_norm(norm, layouts);
  }

  [[nodiscard]] Operand swiglu_operand(const Tensor& gate_up) const override {
    return quantizer_.of_swiglu(gate_up);
  }

  [[nodiscard]] Operand swiglu_gradient(Buffer gate_up, const Tensor& dy) const override {
    return quantizer_.of_swiglu_gradient(gate_up, dy, Layouts::kRowwise);
  }

  void write_output(const OperandLayout& x, const Tensor& residual, const Tensor& y) override {
    auto args = forward_args<stepfuse_int8_lora_linear_forward_args>(residual, y);
    args.q = x.values;
    args.scale = x.scale;
    args.weight_q = matrix_.values_in(weight_.value());
    args.weight_scale = matrix_.scales_in(weight_.value());
    executor().run(args);
  }

  void write_gradients(const OperandLayout& dy, const OperandLayout& x, const Tensor& dx) override {
    const Buffer bytes = transpose();
    auto args = backward_args<stepfuse_int8_lora_linear_backward_args>(dx);
    args.q = dy.values;
    args.scale = dy.scale;
    args.x_q = x.values;
    args.x_scale = x.scale;
    args.weight_transposed = transpose_.values_in(bytes);
    args.weight_scale = transpose_.scales_in(bytes);
    executor().run(args);
  }

  Int8Quantizer quantizer_;
  Weight weight_;
  QuantizedMatrix matrix_;
  QuantizedMatrix transpose_;
  Tensor kept_transpose_;
};

}  // namespace

std::unique_ptr<Linear> make_int8_lora_linear(const Linear::Setup& setup) {
  return std::make_unique<Int8LoraLinear>(setup);
}

}  // namespace trainer
