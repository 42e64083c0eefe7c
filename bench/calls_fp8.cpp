// Calls of the operators that make FP8 factors.
#include "calls.h"

namespace bench {
namespace {

constexpr stepfuse_dtype kF32 = STEPFUSE_DTYPE_F32;
constexpr stepfuse_dtype kBF16 = STEPFUSE_DTYPE_BF16;

// The scale depends on every row, so no result is one of the scene's tensors by row.
template <class Args>
Work bind_with_result(Scene& scene, const Operator<Args>& op, Args args, stepfuse_dtype format,
                      int64_t width, Fp8Form form) {
  args.q = scene.output(format, {scene.rows(), width});
  if (form.transposed) args.q_transposed = scene.output(format, {width, scene.rows()});
  args.scale = scene.output(kF32, {});
  if (form.guessed) args.guess = args.scale;  // right from the second call on
  return scene.bind(op, args);
}

}  // namespace

Builder fp8_quantize(int64_t width, Fp8Form form) {
  return [=](Scene& scene) {
    const auto op = BENCH_OPERATOR(fp8_quantize);
    auto args = op.defaults();
    args.x = scene.input(kBF16, {Scene::kRows, width});
    return bind_with_result(scene, op, args, STEPFUSE_DTYPE_E4M3, width, form);
  };
}

Builder fp8_swiglu(Pass pass, stepfuse_dtype dtype, int64_t width) {
  return [=](Scene& scene) {
    const stepfuse_tensor gate_up = scene.input(dtype, {Scene::kRows, 2 * width});
    if (pass == Pass::kForward) {
      const auto op = BENCH_OPERATOR(fp8_swiglu_forward);
      auto args = op.defaults();
      args.gate_up = gate_up;
      return bind_with_result(scene, op, args, STEPFUSE_DTYPE_E4M3, width, {});
    }
    const auto op = BENCH_OPERATOR(fp8_swiglu_backward);
    auto args = op.defaults();
    args.gate_up = gate_up;
    args.dy = scene.input(dtype, {Scene::kRows, width});
    args.y_scale = scene.input(kF32, {}, uniform(0.05, 0.06));
    args.y_transposed = scene.output(STEPFUSE_DTYPE_E4M3, {width, scene.rows()});
    return bind_with_result(scene, op, args, STEPFUSE_DTYPE_E5M2, 2 * width, {.transposed = true});
  };
}

Builder measured_rms_norm(int64_t width) {
  return [=](Scene& scene) {
    const auto op = BENCH_OPERATOR(rms_norm_forward);
    auto args = op.defaults();
    args.x = scene.input(kBF16, {Scene::kRows, width});
    args.weight = scene.input(kBF16, {width}, normal(1, 0.1));
    args.y = scene.output(kBF16, {Scene::kRows, width});
    args.rstd = scene.output(kF32, {Scene::kRows});
    args.amax = scene.output(kF32, {});
    return scene.bind(op, args);
  };
}

}  // namespace bench
