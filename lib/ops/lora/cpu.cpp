#include <vector>

#include "cpu/floats.h"
#include "cpu/loops.h"
#include "ops/lora/thin_product.h"

namespace stepfuse {
namespace {

float read(const Repack& job, int64_t rank, int64_t position) {
  if (!job.from.has(rank, position)) return 0;
  float sum = 0;
  for (int part = 0; part < job.parts; ++part)
    sum += job.from.flat().get_or(part * job.part_stride + job.from.offset(rank, position), 1);
  for (const Values& factors : job.position_factors) sum *= factors.get_or(position, 1);
  return sum * job.factor;
}

void write(const Repack& job, int64_t rank, int64_t position, float value) {
  if (!job.to.has(rank, position)) return;
  const int64_t offset = job.to.offset(rank, position);
  job.to.flat().set(offset, job.accumulate ? job.to.flat().get(offset) + value : value);
}

}  // namespace

void run(CpuCall /*call*/, const Repacks& repacks) {
  for (const Repack& job : std::span(repacks.jobs).first(repacks.count)) {
    const Interval span = job.to.span.whole_runs();
    cpu::for_each_row(job.to.ranks, span.size(), [&](int64_t rank) {
      cpu::Floats values(span.size());
      for (int64_t i = 0; i < span.size(); ++i) values[i] = read(job, rank, span.begin + i);
      if (job.rotates) {
        rotation_stage<1>(values);
        rotation_stage<4>(values);
        rotation_stage<16>(values);
        rotation_stage<64>(values);
      }
      for (int64_t i = 0; i < span.size(); ++i) write(job, rank, span.begin + i, values[i]);
    });
  }
}

int multiply_in_parts(CpuCall call, const ThinProduct& product) {
  if (product.matrix.dtype != DType::kI8) return multiply_by_gemm(call, product);
  // BF16 holds every I8 exactly.
  std::vector<BF16> values(product.rows * product.width);
  ThinProduct widened = product;
  widened.matrix = {values.data(), DType::kBF16, product.width};
  cpu::for_each_row(product.rows, product.width, [&](int64_t row) {
    const int8_t* q = product.matrix.pointer<int8_t>(row);
    cpu::store(widened.matrix[row], product.width, [&](int64_t i) { return q[i]; });
  });
  return multiply_by_gemm(call, widened);
}

}  // namespace stepfuse
