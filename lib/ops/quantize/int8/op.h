// Rotating and quantising to INT8, alone or as the last step of another operator.
#pragma once

#include <stepfuse/int8.h>

#include <array>
#include <cmath>

#include "core/arguments.h"
#include "gemm/int8/product.h"
#include "ops/quantize/formulas.h"
#include "ops/quantize/rotation.h"

namespace stepfuse {

constexpr int64_t padded_to_runs(int64_t size) { return round_up(size, kRotatedRun); }

STEPFUSE_HOST_DEVICE float int8_scale(float amax) {
  return std::isfinite(amax) ? std::fmax(amax, 0x1p-100F) * (1.0F / 127) : kNaN;
}

STEPFUSE_HOST_DEVICE float balance_for(float column_scale) {
  return std::isnan(column_scale) ? 1 : std::sqrt(column_scale);
}

// Added to a small float, it leaves the nearest integer in the low bits.
inline constexpr float kRoundingShift = 0x1.8p23F;

// The matrix that is quantised: a formula's first kParts results side by side, rounded to BF16.
template <class Formula>
struct Int8Source {
  int64_t rows = 0;
  int64_t part_width = 0;
  std::array<Rows, Formula::kInputs> inputs{};
  Formula formula{};
  // Optional F32 factors of the first input's rows, and the dtype that the products are rounded to.
  Values row_factor{};
  DType product_dtype = DType::kF32;
  // The same for its columns, only where rows are quantised and there is no formula. A weight is
  // scaled before it is rounded: F32 weights that began as BF16 would otherwise round back to where
  // they began, and hide small updates from the forward pass.
  Values column_factor{};

  STEPFUSE_HOST_DEVICE int64_t width() const { return Formula::kParts * part_width; }

  // Of the inputs' elements at one place.
  STEPFUSE_HOST_DEVICE auto results(int64_t row, int64_t column,
                                    std::array<float, Formula::kInputs> values) const {
    if (row_factor) values[0] = round_to(product_dtype, values[0] * row_factor.at<float>(row));
    if (column_factor) values[0] *= column_factor.at<float>(column);
    return formula.of(values);
  }
};

// What a GPU keeps for each column.
struct ColumnScratch {
  unsigned* maxima;    // the bits of its largest magnitude, if it is too long to keep on chip
  float* reciprocals;  // of the balance, which the rows multiply by

  template <class Formula>
  static ColumnScratch take(Workspace& workspace, const Int8Source<Formula>& source) {
    return {workspace.take<unsigned>(Formula::kResults * source.part_width),
            workspace.take<float>(padded_to_runs(source.width()))};
  }
};

// Quantises each row.
template <class Formula>
struct QuantizeRows {
  Int8Source<Formula> source;
  Int8Rows out;
  Values balance{};  // optional divisors, which QuantizeColumns has just made in this workspace
};

// Quantises each column. Every output is optional.
template <class Formula>
struct QuantizeColumns {
  Int8Source<Formula> source;
  Int8Rows out;
  Values balance{};
  Int8Rows last_result{};  // of a formula that has one beyond its parts

  WorkspaceSize workspace(Backend backend) const {
    Workspace counter;
    if (backend == Backend::kCuda) ColumnScratch::take(counter, source);
    return WorkspaceSize::exactly(counter.used());
  }
};

struct ReciprocalRms {
  int64_t rows = 0;
  int64_t width = 0;
  Rows x;
  float eps = 0;
  Values rstd;
};

// Each back end instantiates these for the four formulas. Neither size is 0.
template <class Formula>
void quantize(CpuCall call, const QuantizeRows<Formula>& op);
template <class Formula>
void quantize(CpuCall call, const QuantizeColumns<Formula>& op);
template <class Formula>
void quantize(CudaCall call, const QuantizeRows<Formula>& op);
template <class Formula>
void quantize(CudaCall call, const QuantizeColumns<Formula>& op);
void run(CpuCall call, const ReciprocalRms& op);
void run(CudaCall call, const ReciprocalRms& op);

#define STEPFUSE_FOR_EACH_FORMULA(Call, Op)              \
  template void quantize(Call, const Op<Unchanged>&);    \
  template void quantize(Call, const Op<Gain>&);         \
  template void quantize(Call, const Op<SwiGluResult>&); \
  template void quantize(Call, const Op<SwiGluGradients>&)

// Both directions. The columns come first, since the rows need their balance.
template <class Formula>
struct Int8Map {
  QuantizeColumns<Formula> columns;
  Int8Rows rowwise;

  WorkspaceSize workspace(Backend backend) const { return columns.workspace(backend); }
};

struct Int8Quantize : Int8Map<Unchanged> {
  static stepfuse_int8_quantize_args defaults() { return {}; }
  static Int8Quantize parse(const stepfuse_int8_quantize_args& args, Arguments& check);
};

struct Int8RmsNorm : Int8Map<Gain> {
  ReciprocalRms norm;

  static stepfuse_int8_rms_norm_args defaults();
  static Int8RmsNorm parse(const stepfuse_int8_rms_norm_args& args, Arguments& check);
};

struct Int8SwiGluForward : Int8Map<SwiGluResult> {
  static stepfuse_int8_swiglu_forward_args defaults() { return {}; }
  static Int8SwiGluForward parse(const stepfuse_int8_swiglu_forward_args& args, Arguments& check);
};

struct Int8SwiGluBackward : Int8Map<SwiGluGradients> {
  static stepfuse_int8_swiglu_backward_args defaults() { return {}; }
  static Int8SwiGluBackward parse(const stepfuse_int8_swiglu_backward_args& args, Arguments& check);
};

// The forward pass's columns, for a back end that does not make them along with the gradients'.
inline QuantizeColumns<SwiGluResult> last_result_of(const QuantizeColumns<SwiGluGradients>& op) {
  const auto& from = op.source;
  return {{from.rows, from.part_width, {from.inputs[0], from.inputs[1]}}, op.last_result};
}

}  // namespace stepfuse
