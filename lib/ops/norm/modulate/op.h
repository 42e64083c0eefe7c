// Operators that scale and shift columns and normalise nothing: modulate, the gated residual and
// FlashNorm's fold. Their backward passes are the norms', with h = x.
#pragma once

#include <stepfuse/flash_norm.h>
#include <stepfuse/modulation.h>

#include "ops/norm/norm/op.h"

namespace stepfuse {

// y = modulation(x) + residual
struct Modulate {
  int64_t rows = 0;
  int64_t width = 0;
  Rows x;
  Rows residual;  // optional
  Modulation modulation;
  Rows y;
};

struct ModulateForward : Modulate {
  static stepfuse_modulate_forward_args defaults() { return {}; }
  static ModulateForward parse(const stepfuse_modulate_forward_args& args, Arguments& check);
};

struct ModulateBackward : NormBackward {
  static stepfuse_modulate_backward_args defaults() { return {}; }
  static ModulateBackward parse(const stepfuse_modulate_backward_args& args, Arguments& check);
};

struct GatedResidualForward : Modulate {
  static stepfuse_gated_residual_forward_args defaults() { return {}; }
  static GatedResidualForward parse(const stepfuse_gated_residual_forward_args& args,
                                    Arguments& check);
};

struct GatedResidualBackward : NormBackward {
  static stepfuse_gated_residual_backward_args defaults() { return {}; }
  static GatedResidualBackward parse(const stepfuse_gated_residual_backward_args& args,
                                     Arguments& check);
};

struct FoldForward : Modulate {
  static stepfuse_flash_norm_fold_forward_args defaults() { return {}; }
  static FoldForward parse(const stepfuse_flash_norm_fold_forward_args& args, Arguments& check);
};

struct FoldBackward : NormBackward {
  static stepfuse_flash_norm_fold_backward_args defaults() { return {}; }
  static FoldBackward parse(const stepfuse_flash_norm_fold_backward_args& args, Arguments& check);
};

void run(CpuCall call, const Modulate& op);
void run(CudaCall call, const Modulate& op);

}  // namespace stepfuse
