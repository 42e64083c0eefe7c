// FlashNorm's linear layer: GEMMs and a row factor, in steps that both back ends share. The fold is
// in ops/modulate.
#pragma once

#include <stepfuse/flash_norm.h>

#include <algorithm>

#include "core/move_rows.h"
#include "gemm/gemm.h"
#include "ops/norm/norm/op.h"

namespace stepfuse {

// out = rstd * source + bias. Given x, rstd is made from its rows, and stored if it has a place.
struct ScaleByRstd {
  int64_t rows = 0;
  int64_t width = 0;
  Rows source{};  // of any float dtype; may be out
  Rows out{};
  Values rstd{};
  Values bias{};  // optional
  Rows x{};       // optional
  int64_t x_width = 0;
  float eps = 0;
};

void run(CpuCall call, const ScaleByRstd& op);
void run(CudaCall call, const ScaleByRstd& op);

struct FlashNormLinear {
  int64_t rows = 0;
  int64_t inputs = 0;
  int64_t outputs = 0;
  Rows x;
  Rows weight;
  Values rstd;
};

struct FlashNormForward : FlashNormLinear {
  Values bias;
  float eps = 0;
  Rows y;

  static stepfuse_flash_norm_linear_forward_args defaults();
  static FlashNormForward parse(const stepfuse_flash_norm_linear_forward_args& args,
                                Arguments& check);
  WorkspaceSize workspace(Backend backend) const;

  // Before it is scaled, the product may be beyond F16's range.
  bool keeps_f32_product() const { return x.dtype == DType::kF16 && outputs > 0; }
  // How many rows of that product fit, beside the GEMM's own scratch if there is room for both.
  int64_t product_rows(size_t workspace_bytes, Backend backend) const;
};

struct FlashNormBackward : FlashNormLinear {
  Rows dy;
  Rows dx;
  Rows dweight;
  ParameterGradient dbias;
  bool accumulate = false;

  static stepfuse_flash_norm_linear_backward_args defaults() { return {}; }
  static FlashNormBackward parse(const stepfuse_flash_norm_linear_backward_args& args,
                                 Arguments& check);
  WorkspaceSize workspace(Backend backend) const;

  Rows take_normalized(Workspace& workspace) const;
  NormBackward bias_step() const;
  NormBackward norm_step() const;
};

template <class Call>
void multiply_then_scale(Call call, const FlashNormForward& op) {
  int64_t chunk = op.rows;
  Rows scratch;
  if (op.keeps_f32_product()) {
    chunk = op.product_rows(call.workspace.left(), Call::kBackend);
    scratch = {call.workspace.template take<float>(chunk * op.outputs), DType::kF32, op.outputs};
  }
  for (int64_t first = 0; first < op.rows; first += chunk) {
    const int64_t rows = std::min(chunk, op.rows - first);
    const Rows x = op.x.from(first);
    const Rows y = op.y.from(first);
    const Rows product = scratch ? scratch : y;
    if (op.outputs > 0) {
      run(call, Gemm{.m = rows,
                     .n = op.outputs,
                     .k = op.inputs,
                     .a = {x},
                     .b = {op.weight, true},
                     .out = {product}});
    }
    run(call, ScaleByRstd{rows, op.outputs, product, y, op.rstd.from(first), op.bias, x, op.inputs,
                          op.eps});
  }
}

void run(CpuCall call, const FlashNormForward& op);
void run(CudaCall call, const FlashNormForward& op);

template <class Call>
void run(Call call, const FlashNormBackward& op) {
  run(call, op.bias_step());
  if (op.rows == 0 || op.outputs == 0) {
    if (op.dx) run(call, MoveRows::fill(op.dx, op.rows, op.inputs, 0));
    if (op.dweight && !op.accumulate)
      run(call, MoveRows::fill(op.dweight, op.outputs, op.inputs, 0));
    return;
  }
  if (op.dweight) {
    const Rows h = op.take_normalized(call.workspace);
    run(call, ScaleByRstd{op.rows, op.inputs, op.x, h, op.rstd});
    run(call, Gemm{.m = op.outputs,
                   .n = op.inputs,
                   .k = op.rows,
                   .a = {op.dy, true},
                   .b = {h},
                   .addend = {op.accumulate ? op.dweight : Rows{}},
                   .out = {op.dweight}});
  }
  if (op.dx) {
    run(call, Gemm{.m = op.rows,
                   .n = op.inputs,
                   .k = op.outputs,
                   .a = {op.dy},
                   .b = {op.weight},
                   .out = {op.dx}});
    run(call, op.norm_step());
  }
}

}  // namespace stepfuse
