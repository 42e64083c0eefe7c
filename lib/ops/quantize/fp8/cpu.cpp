#include "cpu/abs_max.h"
#include "cpu/floats.h"
#include "cpu/loops.h"
#include "ops/quantize/fp8/op.h"

namespace stepfuse {
namespace {

// A row of each result, one after another.
template <class Formula>
cpu::Floats row_of_results(const Fp8Map<Formula>& op, int64_t row) {
  cpu::Floats values(Formula::kResults * op.width);
  for (int64_t column = 0; column < op.width; ++column) {
    std::array<float, Formula::kInputs> inputs{};
    for (int i = 0; i < Formula::kInputs; ++i) inputs[i] = op.inputs[i][row].get(column);
    const auto results = Formula::of(inputs);
    for (int i = 0; i < Formula::kResults; ++i) values[i * op.width + column] = results[i];
  }
  return values;
}

void store_row(const Fp8Result& result, int64_t row, std::span<const float> values) {
  if (result.dtype == DType::kNone) return;
  const Fp8Format format = Fp8Format::of(result.dtype);
  const float factor = 1 / result.scale.get(0);
  for (int64_t column = 0; column < std::ssize(values); ++column) {
    const uint8_t bits = format.narrow(values[column] * factor);
    if (result.q) result.q.pointer<uint8_t>(row)[column] = bits;
    if (result.q_transposed) result.q_transposed.pointer<uint8_t>(column)[row] = bits;
  }
}

// A delayed scale saves nothing here.
template <class Formula>
void run_map(const Fp8Map<Formula>& op) {
  const auto measured_row = [&](int64_t row) {
    cpu::Floats values = row_of_results(op, row);
    values.resize(Formula::kParts * op.width);
    return values;
  };
  const float amax =
      op.amax ? op.amax.get(0) : cpu::largest_magnitude(op.rows, op.width, measured_row);
  op.results[0].scale.set(0, Fp8Format::of(op.results[0].dtype).scale_for(amax));

  cpu::for_each_row(op.rows, op.width, [&](int64_t row) {
    const cpu::Floats values = row_of_results(op, row);
    for (int i = 0; i < Formula::kResults; ++i) {
      store_row(op.results[i], row, std::span(values).subspan(i * op.width, op.width));
    }
  });
}

}  // namespace

void run(CpuCall /*call*/, const AbsMax& op) {
  op.amax.set(0, cpu::largest_magnitude(op.rows, op.width, op.x));
}

void run(CpuCall /*call*/, const Fp8Quantize& op) { run_map(op); }
void run(CpuCall /*call*/, const Fp8SwiGluForward& op) { run_map(op); }
void run(CpuCall /*call*/, const Fp8SwiGluBackward& op) { run_map(op); }

void run(CpuCall call, const ScaledMatmul& op) {
  if (op.gemm.m > 0 && op.gemm.n > 0) run(call, op.gemm);
}

}  // namespace stepfuse
