// GEMMs in FP8, with one scale for each tensor. docs/fp8.md has the recipe.
//
// A scale stays on the device from one step to the next, as the library's delayed scale. The
// library checks it and quantises again if it was wrong, so it changes no result: there is no
// state to save, and recomputing changes no bit.
#include <utility>

#include "model/linear/precision.h"
#include "model/linear/trained.h"

namespace trainer {

TRAINER_OPERATOR(fp8_quantize);
TRAINER_OPERATOR(fp8_swiglu_backward);
TRAINER_OPERATOR(fp8_swiglu_forward);
TRAINER_OPERATOR(scaled_matmul);

template <>
WorkDetail detail_of(const stepfuse_scaled_matmul_args& args) {
  return product_detail(args.a.shape[0], args.b.shape[0], args.a.shape[1]);
}

template <>
WorkDetail detail_of(const stepfuse_fp8_quantize_args& args) {
  return {.sizes = {args.x.shape[0], args.x.shape[1]}};
}

namespace {

// One scale for each role. They are 16 bytes apart, since a GEMM must copy one that is not aligned.
constexpr int64_t kScaleStride = 4;
constexpr int64_t kStateWords = 3 * kScaleStride;

class Fp8Linear final : public TrainedLinear {
 public:
  Fp8Linear(const Setup& setup, const Tensor& scales) : TrainedLinear(setup), scales_(scales) {}

 private:
  [[nodiscard]] Tensor scale(Role role) const {
    return scales_.select(0, static_cast<int64_t>(role) * kScaleStride);
  }

  [[nodiscard]] Operand allocate(Role role, const Shape& shape, Layouts layouts) const {
    // Gradients span more orders of magnitude, and need fewer digits.
    const DType format = role == Role::kGradient ? STEPFUSE_DTYPE_E5M2 : STEPFUSE_DTYPE_E4M3;
    const auto layout = [&](bool wanted, const Shape& sizes) {
      return OperandLayout{wanted ? executor().arena().allocate(format, sizes) : Buffer(),
                           borrowed(scale(role))};
    };
    return {layout(layouts != Layouts::kColumnwise, shape),
            layout(layouts != Layouts::kRowwise, {shape[1], shape[0]})};
  }

  // Runs any of the library's operators that write FP8.
  template <class Args>
  Operand quantize(Args args, Operand result) const {
    args.q = result.rowwise.values;
    args.q_transposed = result.columnwise.values;
    args.scale = result.rowwise.scale;
    executor().run(args);
    return result;
  }

  [[nodiscard]] Operand operand(Role role, Buffer matrix, Layouts layouts) const override {
    auto args = default_args<stepfuse_fp8_quantize_args>();
    args.x = matrix;
    args.guess = scale(role);
    return quantize(args, allocate(role, matrix.sizes(), layouts));
  }

  void multiply(Gemm gemm, const OperandLayout& a, const OperandLayout& b, const Tensor& addend,
                const Tensor& out) const override {
    auto args = default_args<stepfuse_scaled_matmul_args>();
    args.a = a.values;
    args.b = b.values;
    args.a_scale = a.scale;
    args.b_scale = b.scale;
    args.addend = addend;
    args.out = out;
    // Fast accumulation loses bits on long sums, and the weight gradient's runs over all tokens.
    args.fast_sums = gemm != Gemm::kWeightGradient;
    executor().run(args);
  }

  // The norm finds the largest magnitude as it goes, so no delayed scale is needed.
  [[nodiscard]] Operand norm_operand(RmsNorm& norm, Layouts layouts) const override {
    const Buffer amax = executor().arena().allocate(kF32, {});
    const Buffer x = norm.forward(amax);
    auto args = default_args<stepfuse_fp8_quantize_args>();
    args.x = x;
    args.amax = amax;
    return quantize(args, allocate(Role::kInput, x.sizes(), layouts));
  }

  [[nodiscard]] Operand swiglu_operand(const Tensor& gate_up) const override {
    auto args = default_args<stepfuse_fp8_swiglu_forward_args>();
    args.gate_up = gate_up;
    args.guess = scale(Role::kInput);
    const Shape shape{gate_up.shape[0], gate_up.shape[1] / 2};
    return quantize(args, allocate(Role::kInput, shape, Layouts::kRowwise));
  }

  [[nodiscard]] GatedGradients swiglu_gradients(Buffer gate_up, Buffer dy,
                                                const Linear& source) const override {
    Operand y = allocate(Role::kInput, dy.sizes(), Layouts::kColumnwise);
    Operand dgate_up = dynamic_cast<const Fp8Linear&>(source).allocate(
        Role::kGradient, gate_up.sizes(), Layouts::kBoth);
    auto args = default_args<stepfuse_fp8_swiglu_backward_args>();
    args.dy = dy;
    args.gate_up = gate_up;
    args.guess = dgate_up.rowwise.scale;
    args.y_scale = y.columnwise.scale;
    args.y_transposed = y.columnwise.values;
    return {quantize(args, std::move(dgate_up)), std::move(y)};
  }

  Tensor scales_;
};

std::unique_ptr<Linear> make_fp8_linear(const Linear::Setup& setup, const Tensor& state) {
  return std::make_unique<Fp8Linear>(setup, state);
}

}  // namespace

// Keeping operands saves quantising every weight a second time, which earns it more memory.
const Precision kFp8{.flag = "--fp8",
                     .help = "Run the blocks' GEMMs in FP8",
                     .name = "FP8",
                     .size_multiple = 16,
                     .least_capability = 89,
                     .memory_share_for_norms = 0.08,
                     .state_words = kStateWords,
                     .make_linear = make_fp8_linear};

}  // namespace trainer
