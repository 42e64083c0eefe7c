// The operators that make FP8 operands, and ConvRot.
#include "cases/common.h"

namespace bench {
namespace {

struct Fp8Form {
  bool transposed = false;  // beside the copy by row
  bool delayed_scale = true;
};

// The scale depends on every row, so no result is one of the workload's tensors by row.
Work bind_with_result(Workload& workload, auto args, stepfuse_dtype format, int64_t width,
                      Fp8Form form) {
  args.q = workload.output(format, {workload.rows(), width});
  if (form.transposed) args.q_transposed = workload.output(format, {width, workload.rows()});
  args.scale = workload.output(kF32, {});
  if (form.delayed_scale) args.guess = args.scale;  // right from the second call on
  return workload.bind(args);
}

Work fp8_quantize(Workload& workload, int64_t width, Fp8Form form) {
  auto args = BENCH_ARGS(fp8_quantize);
  args.x = workload.input(kBF16, {kRows, width});
  return bind_with_result(workload, args, STEPFUSE_DTYPE_E4M3, width, form);
}

// With the copies that the trainer asks for.
Work fp8_swiglu(Workload& workload, Pass pass, stepfuse_dtype dtype, int64_t width) {
  const stepfuse_tensor gate_up = workload.input(dtype, {kRows, 2 * width});
  if (pass == Pass::kForward) {
    auto args = BENCH_ARGS(fp8_swiglu_forward);
    args.gate_up = gate_up;
    return bind_with_result(workload, args, STEPFUSE_DTYPE_E4M3, width, {});
  }
  auto args = BENCH_ARGS(fp8_swiglu_backward);
  args.gate_up = gate_up;
  args.dy = workload.input(dtype, {kRows, width});
  args.y_scale = workload.input(kF32, {}, uniform(0.05, 0.06));
  args.y_transposed = workload.output(STEPFUSE_DTYPE_E4M3, {width, workload.rows()});
  return bind_with_result(workload, args, STEPFUSE_DTYPE_E5M2, 2 * width, {.transposed = true});
}

BENCH_CASES(200) {
  const auto add = [&](const char* op, const char* pass, int64_t rows, int64_t width,
                       const Builder& build) {
    list.add(kFp8, op, pass, kBF16, rows, std::to_string(width), build).checked_rows =
        kFp8CheckedRows;
  };
  const auto quantize = [&](const char* name, Fp8Form form) {
    add("fp8_quantize", name, 24576, 4096, builder(fp8_quantize, 4096, form));
  };
  quantize("by_row", {});
  quantize("both_copies", {.transposed = true});
  quantize("both_copies_unguessed", {.transposed = true, .delayed_scale = false});
  const int64_t width = list.shrunk(12288);
  for (const Pass pass : kPasses)
    add("fp8_swiglu", name_of(pass), 8192, width, builder(fp8_swiglu, pass, kBF16, width));
}

Work conv_rot_quantize(Workload& workload, stepfuse_dtype dtype, int64_t width) {
  auto args = BENCH_ARGS(conv_rot_quantize);
  args.x = workload.input(dtype, {kRows, width});
  args.q = workload.output(STEPFUSE_DTYPE_I8, {kRows, width});
  args.scale = workload.output(kF32, {kRows});
  return workload.bind(args);
}

Work conv_rot_dequantize(Workload& workload, stepfuse_dtype dtype, int64_t width) {
  auto args = BENCH_ARGS(conv_rot_dequantize);
  args.q = workload.input(STEPFUSE_DTYPE_I8, {kRows, width});
  args.scale = workload.input(kF32, {kRows}, uniform(0.02, 0.04));
  args.x = workload.output(dtype, {kRows, width});
  return workload.bind(args);
}

BENCH_CASES(380) {
  for (const int64_t width : {5376, 7168}) {
    list.one(kStreaming, "conv_rot", "quantize", conv_rot_quantize, 32768, width);
    list.one(kStreaming, "conv_rot", "dequantize", conv_rot_dequantize, 32768, width);
  }
}

}  // namespace
}  // namespace bench
