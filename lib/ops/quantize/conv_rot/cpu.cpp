#include "cpu/floats.h"
#include "cpu/loops.h"
#include "ops/quantize/conv_rot/op.h"

namespace stepfuse {
namespace {

cpu::Floats rotated(cpu::Floats v) {
  rotation_stage<1>(v);
  rotation_stage<4>(v);
  rotation_stage<16>(v);
  rotation_stage<64>(v);
  return v;
}

}  // namespace

void run(CpuCall /*call*/, const ConvRotQuantize& op) {
  dispatch_float(op.x.dtype, [&]<class T>(T /*element*/) {
    cpu::for_each_row(op.rows, op.width, [&](int64_t row) {
      const auto v = rotated(cpu::load(op.x[row], op.width));
      float amax = 0;
      for (const float value : v) amax = std::fmax(amax, std::fabs(value));
      const float scale = quantization_scale<T>(amax);
      op.scale.set(row, scale);
      auto* const q = op.q.pointer<int8_t>(row);
      for (int64_t i = 0; i < op.width; ++i) {
        q[i] = static_cast<int8_t>(std::nearbyint(quantization_ratio<T>(v[i], scale)));
      }
    });
  });
}

void run(CpuCall /*call*/, const ConvRotDequantize& op) {
  cpu::for_each_row(op.rows, op.width, [&](int64_t row) {
    const auto* const q = op.q.pointer<int8_t>(row);
    const float scale = op.scale.get(row);
    cpu::Floats v(op.width);
    for (int64_t i = 0; i < op.width; ++i) v[i] = static_cast<float>(q[i]) * scale;
    v = rotated(std::move(v));
    cpu::store(op.x[row], op.width, [&](int64_t i) { return with_canonical_nan(v[i]); });
  });
}

}  // namespace stepfuse
