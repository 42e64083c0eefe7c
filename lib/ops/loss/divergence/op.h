// KL divergence, JSD and TVD, which differ only in their Formula: one of ops/loss/divergences.h.
#pragma once

#include <stepfuse/divergence.h>

#include "core/arguments.h"
#include "core/call.h"
#include "ops/loss/divergences.h"
#include "ops/loss/row_reduction.h"

namespace stepfuse {

template <class Formula>
struct Divergence {
  RowReduction reduction;
  int64_t width = 0;
  Rows x;
  Rows target;
  Formula formula;
};

template <class Formula>
struct DivergenceForward : Divergence<Formula> {
  Values loss;  // one of these two
  Rows element_loss;
};

template <class Formula>
struct DivergenceBackward : Divergence<Formula> {
  Scalar dloss;
  Rows delement_loss;
  Rows dx;
  Rows dtarget;
};

template <class Formula>
void run(CpuCall call, const DivergenceForward<Formula>& op);
template <class Formula>
void run(CpuCall call, const DivergenceBackward<Formula>& op);
template <class Formula>
void run(CudaCall call, const DivergenceForward<Formula>& op);
template <class Formula>
void run(CudaCall call, const DivergenceBackward<Formula>& op);

}  // namespace stepfuse
