// LoRA on a weight in the model's own dtype.
#include <utility>

#include "model/linear/lora.h"
#include "model/linear/precision.h"

namespace trainer {

TRAINER_OPERATOR(lora_linear_backward);
TRAINER_OPERATOR(lora_linear_forward);

template <>
WorkDetail detail_of(const stepfuse_lora_linear_forward_args& args) {
  return product_detail(args.y.shape[0], args.weight.shape[0], args.weight.shape[1]);
}

template <>
WorkDetail detail_of(const stepfuse_lora_linear_backward_args& args) {
  return product_detail(args.dy.shape[0], args.weight.shape[1], args.weight.shape[0]);
}

namespace {

class DenseLoraLinear final : public LoraLinear {
 public:
  explicit DenseLoraLinear(const Setup& setup)
      : LoraLinear(setup, setup.context.dtype), weight_(context().groups, spec().weight) {}

 private:
  [[nodiscard]] Operand operand(Role /*role*/, Buffer matrix, Layouts /*layouts*/) const override {
    return {{std::move(matrix)}, {}};
  }

  void write_output(const OperandLayout& x, const Tensor& residual, const Tensor& y) override {
    auto args = forward_args<stepfuse_lora_linear_forward_args>(residual, y);
    args.x = x.values;
    args.weight = weight_.value();
    executor().run(args);
  }

  void write_gradients(const OperandLayout& dy, const OperandLayout& x, const Tensor& dx) override {
    auto args = backward_args<stepfuse_lora_linear_backward_args>(dx);
    args.dy = dy.values;
    args.x = x.values;
    args.weight = weight_.value();
    executor().run(args);
  }

  Weight weight_;
};

}  // namespace

std::unique_ptr<Linear> make_dense_lora_linear(const Linear::Setup& setup) {
  return std::make_unique<DenseLoraLinear>(setup);
}

}  // namespace trainer
