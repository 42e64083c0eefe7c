// RMSNorm and LayerNorm, each with an optional modulation.
#pragma once

#include <stepfuse/norm.h>

#include "core/arguments.h"
#include "core/call.h"
#include "ops/norm/modulation.h"
#include "ops/norm/rms.h"

namespace stepfuse {

enum class NormKind {
  kRms,
  kLayer,
  kNone,  // h is x. For backward passes that only scale columns and sum them
};

// y = modulation(h * gain + bias), where h is the normalised x.
struct Norm {
  NormKind kind = NormKind::kNone;
  int64_t rows = 0;
  int64_t width = 0;
  Rows x;
  RmsGain gain;
  Values bias;
  Modulation modulation;
  Values mean;
  Values rstd;
};

struct NormForward : Norm {
  Rows residual;  // RMSNorm only
  float eps = 0;
  Rows y;
  Rows sum;
  Values amax;  // RMSNorm only
};

struct NormBackward : Norm {
  Rows dy;
  Rows dsum;  // added to dx
  Rows dx;
  ParameterGradient dweight;
  ParameterGradient dbias;
  Rows dscale;
  Rows dshift;

  // With no norm, no modulation and no outputs as yet.
  static NormBackward of(const Rows& dy, int64_t rows, int64_t width) {
    NormBackward op;
    op.rows = rows;
    op.width = width;
    op.modulation.sample_rows = rows;
    op.dy = dy;
    return op;
  }

  // Every other gradient follows from a sample's sums of dy * h and of dy.
  constexpr bool sums_products() const { return dweight || dscale; }
  constexpr bool sums_dy() const { return dbias || dshift || (dscale && bias); }
  constexpr bool is_modulated() const { return modulation.scale || dshift; }
  bool has_work() const { return dx || sums_products() || sums_dy(); }
  // RMSNorm alone is worth a kernel with only the first sum.
  int column_sums() const { return kind == NormKind::kRms && !sums_dy() ? 1 : 2; }
  // Whether the gradients are other than those sums themselves, stored densely.
  bool combines_sums() const;

  WorkspaceSize workspace(Backend backend) const;
};

struct RmsNormForward : NormForward {
  static stepfuse_rms_norm_forward_args defaults();
  static RmsNormForward parse(const stepfuse_rms_norm_forward_args& args, Arguments& check);
};

struct RmsNormBackward : NormBackward {
  static stepfuse_rms_norm_backward_args defaults() { return {}; }
  static RmsNormBackward parse(const stepfuse_rms_norm_backward_args& args, Arguments& check);
};

struct LayerNormForward : NormForward {
  static stepfuse_layer_norm_forward_args defaults();
  static LayerNormForward parse(const stepfuse_layer_norm_forward_args& args, Arguments& check);
};

struct LayerNormBackward : NormBackward {
  static stepfuse_layer_norm_backward_args defaults() { return {}; }
  static LayerNormBackward parse(const stepfuse_layer_norm_backward_args& args, Arguments& check);
};

void run(CpuCall call, const NormForward& op);
void run(CpuCall call, const NormBackward& op);
void run(CudaCall call, const NormForward& op);
void run(CudaCall call, const NormBackward& op);

}  // namespace stepfuse
