#pragma once

#include <stepfuse/fp8.h>

#include <array>

#include "core/arguments.h"
#include "core/fp8.h"
#include "gemm/gemm.h"
#include "ops/quantize/formulas.h"

namespace stepfuse {

struct AbsMax {
  int64_t rows = 0;
  int64_t width = 0;
  Rows x;
  Values amax;

  static stepfuse_abs_max_args defaults() { return {}; }
  static AbsMax parse(const stepfuse_abs_max_args& args, Arguments& check);
};

// Either copy may be absent.
struct Fp8Result {
  DType dtype = DType::kNone;
  Rows q;
  Rows q_transposed;
  Values scale;
};

// What a pass that measures leaves for the next.
struct Fp8Measurements {
  static constexpr int kMaxBlocks = 2048;
  float* block_maxima = nullptr;
  float* delayed_scale = nullptr;  // a copy, since the scale may take its place

  static Fp8Measurements take(Workspace& workspace) {
    return {workspace.take<float>(kMaxBlocks), workspace.take<float>(1)};
  }
};

// Applies a formula to matrices of one shape, and stores its results in FP8. Its parts share the
// scale that the call chooses, and any other result is given its scale.
template <class Formula>
struct Fp8Map {
  int64_t rows = 0;
  int64_t width = 0;
  std::array<Rows, Formula::kInputs> inputs;
  std::array<Fp8Result, Formula::kResults> results;
  Values amax;
  Values delayed_scale;

  WorkspaceSize workspace(Backend backend) const {
    Workspace counter;
    if (backend == Backend::kCuda && !amax) Fp8Measurements::take(counter);
    return WorkspaceSize::exactly(counter.used());
  }
};

struct Fp8Quantize : Fp8Map<Unchanged> {
  static stepfuse_fp8_quantize_args defaults() { return {}; }
  static Fp8Quantize parse(const stepfuse_fp8_quantize_args& args, Arguments& check);
};

struct Fp8SwiGluForward : Fp8Map<SwiGluResult> {
  static stepfuse_fp8_swiglu_forward_args defaults() { return {}; }
  static Fp8SwiGluForward parse(const stepfuse_fp8_swiglu_forward_args& args, Arguments& check);
};

struct Fp8SwiGluBackward : Fp8Map<SwiGluGradients> {
  static stepfuse_fp8_swiglu_backward_args defaults() { return {}; }
  static Fp8SwiGluBackward parse(const stepfuse_fp8_swiglu_backward_args& args, Arguments& check);
};

struct ScaledMatmul {
  Gemm gemm;

  static stepfuse_scaled_matmul_args defaults() { return {}; }
  static ScaledMatmul parse(const stepfuse_scaled_matmul_args& args, Arguments& check);
  static WorkspaceSize workspace(Backend backend) {
    const size_t for_scales = backend == Backend::kCuda ? Workspace::kAlignment : 0;
    return WorkspaceSize{0, preferred_gemm_workspace(backend)}.plus(for_scales);
  }
};

void run(CpuCall call, const AbsMax& op);
void run(CpuCall call, const Fp8Quantize& op);
void run(CpuCall call, const Fp8SwiGluForward& op);
void run(CpuCall call, const Fp8SwiGluBackward& op);
void run(CpuCall call, const ScaledMatmul& op);
void run(CudaCall call, const AbsMax& op);
void run(CudaCall call, const Fp8Quantize& op);
void run(CudaCall call, const Fp8SwiGluForward& op);
void run(CudaCall call, const Fp8SwiGluBackward& op);
void run(CudaCall call, const ScaledMatmul& op);

}  // namespace stepfuse
