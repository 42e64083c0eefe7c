#include <algorithm>
#include <vector>

#include "cpu/floats.h"
#include "cpu/loops.h"
#include "ops/norm/rms.h"
#include "ops/quantize/int8/op.h"

namespace stepfuse {
namespace {

void round_to_bf16(cpu::Floats& values) {
  for (float& value : values) value = widen(narrow<BF16>(value));
}

template <class Formula>
cpu::Floats source_row(const Int8Source<Formula>& source, int64_t row) {
  std::array<cpu::Floats, Formula::kInputs> inputs;
  for (int i = 0; i < Formula::kInputs; ++i)
    inputs[i] = cpu::load(source.inputs[i][row], source.part_width);
  cpu::Floats values(source.width());
  for (int64_t column = 0; column < source.part_width; ++column) {
    std::array<float, Formula::kInputs> elements{};
    for (int i = 0; i < Formula::kInputs; ++i) elements[i] = inputs[i][column];
    const auto results = source.results(row, column, elements);
    for (int i = 0; i < Formula::kParts; ++i) values[i * source.part_width + column] = results[i];
  }
  round_to_bf16(values);
  return values;
}

// Returns the scale, and writes row `index` of `out` if that is given.
float quantize_line(cpu::Floats v, const Int8Rows& out, int64_t index) {
  v.resize(padded_to_runs(std::ssize(v)));
  rotation_stage<1>(v);
  rotation_stage<16>(v);
  round_to_bf16(v);
  rotation_stage<4>(v);
  rotation_stage<64>(v);

  // Magnitudes order as their bits do, and NaN is the largest.
  int32_t amax = 0;
  for (const float value : v) amax = std::max(amax, bit_cast<int32_t>(std::fabs(value)));
  const float scale = int8_scale(bit_cast<float>(amax));
  if (!out) return scale;
  out.scale.set(index, scale);
  const float reciprocal = 1 / scale;
  std::ranges::transform(v, out.q.pointer<int8_t>(index), [=](float value) {
    return static_cast<int8_t>(bit_cast<int32_t>(value * reciprocal + kRoundingShift));
  });
  return scale;
}

}  // namespace

template <class Formula>
void quantize(CpuCall /*call*/, const QuantizeRows<Formula>& op) {
  const int64_t width = op.source.width();
  cpu::Floats multipliers = cpu::load(op.balance, width, 1);
  for (float& factor : multipliers) factor = 1 / factor;
  cpu::for_each_row(op.source.rows, width, [&](int64_t row) {
    cpu::Floats values = source_row(op.source, row);
    for (int64_t i = 0; i < width; ++i) values[i] *= multipliers[i];
    round_to_bf16(values);
    quantize_line(std::move(values), op.out, row);
  });
}

template <class Formula>
void quantize(CpuCall call, const QuantizeColumns<Formula>& op) {
  const int64_t rows = op.source.rows;
  const int64_t width = op.source.width();
  // An odd number of cache lines from row to row keeps a column in the cache for its neighbours.
  const int64_t stride = round_up(width, 64) + 32;
  std::vector<BF16> memory(rows * stride);
  const Rows matrix{memory.data(), DType::kBF16, stride};
  cpu::for_each_row(rows, width,
                    [&](int64_t row) { cpu::store(matrix[row], source_row(op.source, row)); });
  cpu::for_each_row(width, rows, [&](int64_t column) {
    const Values values{&memory[column], DType::kBF16, stride};
    op.balance.set(column, balance_for(quantize_line(cpu::load(values, rows), op.out, column)));
  });
  if constexpr (Formula::kResults > Formula::kParts) {
    if (op.last_result) quantize(call, last_result_of(op));
  }
}

STEPFUSE_FOR_EACH_FORMULA(CpuCall, QuantizeRows);
STEPFUSE_FOR_EACH_FORMULA(CpuCall, QuantizeColumns);

void run(CpuCall /*call*/, const ReciprocalRms& op) {
  cpu::for_each_row(op.rows, op.width, [&](int64_t row) {
    op.rstd.set(row, cpu::reciprocal_rms(cpu::load(op.x[row], op.width), op.eps));
  });
}

}  // namespace stepfuse
