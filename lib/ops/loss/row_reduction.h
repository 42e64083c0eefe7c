// The total of a loss over the rows that a mask keeps, and its divisor.
#pragma once

#include <cstdint>

#include "core/arguments.h"
#include "core/call.h"

namespace stepfuse {

struct RowReduction {
  int64_t rows = 0;
  Values mask;
  // The divisor is fixed_divisor + divisor_per_kept_row * the rows that the mask keeps.
  double fixed_divisor = 1;
  double divisor_per_kept_row = 0;

  // A plain sum over the rows of `x`.
  static RowReduction parse(const Tensor& row_mask, const Tensor& x);
  // Makes it a mean, whose divisor shrinks by the share of the rows that are dropped.
  void divide_by(int64_t divisor);

  STEPFUSE_HOST_DEVICE bool keeps(int64_t row) const { return !mask || mask.get_integer(row) != 0; }

  STEPFUSE_HOST_DEVICE double inverse_divisor(double kept_rows) const {
    const double divisor = fixed_divisor + divisor_per_kept_row * kept_rows;
    return divisor > 0 ? 1 / divisor : 0;
  }

  // For a mask in host memory.
  double count_kept_rows() const;
};

struct InverseDivisor {
  float known = 0;
  const float* counted = nullptr;  // in its place, when a mask on the device decides

  STEPFUSE_HOST_DEVICE float get() const { return counted != nullptr ? *counted : known; }
};

// Steps, which take their scratch when they are made.

struct InvertDivisor {
  InvertDivisor(const RowReduction& of, Workspace& workspace, Backend backend);

  RowReduction reduction;
  float* counted = nullptr;
  double* partials = nullptr;
};

// Writes the sum of the rows' losses over the divisor.
struct TotalLoss {
  TotalLoss(const RowReduction& of, const Values& wanted_row_loss, const Values& wanted_loss,
            Workspace& workspace, Backend backend);

  RowReduction reduction;
  Values row_loss;  // F32, for earlier steps to fill: the caller's if given, or else scratch
  Values loss;
  double* partials = nullptr;
};

InverseDivisor run(CpuCall call, const InvertDivisor& step);
InverseDivisor run(CudaCall call, const InvertDivisor& step);
void run(CpuCall call, const TotalLoss& step);
void run(CudaCall call, const TotalLoss& step);

}  // namespace stepfuse
