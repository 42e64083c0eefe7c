#pragma once

#include <stepfuse/divergence.h>

#include "core/arguments.h"
#include "core/call.h"

namespace stepfuse {

struct KlDiv {
  int64_t rows = 0;
  int64_t width = 0;
  Rows x;
  Rows target;
  Values row_mask;
  bool log_target = false;
  // The divisor is fixed_divisor + divisor_per_kept_row * the rows that the mask keeps.
  double fixed_divisor = 1;
  double divisor_per_kept_row = 0;

  STEPFUSE_HOST_DEVICE bool keeps(int64_t row) const {
    return !row_mask || row_mask.get_integer(row) != 0;
  }

  STEPFUSE_HOST_DEVICE double inverse_divisor(double kept_rows) const {
    const double divisor = fixed_divisor + divisor_per_kept_row * kept_rows;
    return divisor > 0 ? 1 / divisor : 0;
  }

  // A target element, in both forms.
  struct Probability {
    float p;
    float log_p;

    STEPFUSE_HOST_DEVICE static Probability from_log(float log_p) {
      return {fast_exp(log_p), log_p};
    }
    STEPFUSE_HOST_DEVICE static Probability from_value(float p) { return {p, fast_log(p)}; }

    STEPFUSE_HOST_DEVICE float divergence(float input) const {
      return p == 0 ? 0 : p * (log_p - input);
    }
    // Of divergence(), with respect to p.
    STEPFUSE_HOST_DEVICE float slope(float input) const { return p == 0 ? 0 : log_p + 1 - input; }
  };

  STEPFUSE_HOST_DEVICE Probability probability(float target_value) const {
    return log_target ? Probability::from_log(target_value) : Probability::from_value(target_value);
  }
};

struct KlDivForward : KlDiv {
  Values loss;  // one of these two
  Rows element_loss;

  static stepfuse_kl_div_forward_args defaults() { return {}; }
  static KlDivForward parse(const stepfuse_kl_div_forward_args& args, Arguments& check);
  WorkspaceSize workspace(Backend backend) const;
};

struct KlDivBackward : KlDiv {
  Scalar dloss;
  Rows delement_loss;
  Rows dx;
  Rows dtarget;

  static stepfuse_kl_div_backward_args defaults();
  static KlDivBackward parse(const stepfuse_kl_div_backward_args& args, Arguments& check);
  WorkspaceSize workspace(Backend backend) const;
};

void run(CpuCall call, const KlDivForward& op);
void run(CpuCall call, const KlDivBackward& op);
void run(CudaCall call, const KlDivForward& op);
void run(CudaCall call, const KlDivBackward& op);

}  // namespace stepfuse
