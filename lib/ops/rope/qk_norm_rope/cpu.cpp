#include "cpu/floats.h"
#include "cpu/loops.h"
#include "ops/rope/qk_norm_rope/op.h"

namespace stepfuse {

void run(CpuCall /*call*/, const QkNormRopeForward& op) {
  const int64_t head_dim = op.rotary.head_dim;
  for (const auto& side : op.sides) {
    if (side.x.count == 0) continue;
    const cpu::RmsRows norm(side.gain, op.rotary.dtype, head_dim);
    const DType intermediate_dtype = side.gain.llama_rounding ? op.rotary.dtype : DType::kF32;
    cpu::for_each_row(op.rotary.tokens(), side.x.count * head_dim, [&](int64_t token) {
      const cpu::Rotation rotate(op.rotary, token, Direction::kForward);
      for (int64_t head = 0; head < side.x.count; ++head) {
        const auto x = cpu::load(side.x.at(rotate.token(), head), head_dim);
        auto normed = norm.forward(x, cpu::reciprocal_rms(x, op.eps));
        for (float& value : normed) value = round_to(intermediate_dtype, value);
        cpu::store(side.y.at(rotate.token(), head), rotate(std::move(normed)));
      }
    });
  }
}

void run(CpuCall /*call*/, const QkNormRopeBackward& op) {
  const int64_t head_dim = op.rotary.head_dim;
  for (const auto& side : op.sides) {
    if (!side.dx && !side.dweight) continue;
    const cpu::RmsRows norm(side.gain, op.rotary.dtype, head_dim);
    const auto backward_token = [&](int64_t token, std::span<double> dweight) {
      const cpu::Rotation rotate(op.rotary, token, Direction::kBackward);
      for (int64_t head = 0; head < side.x.count; ++head) {
        const auto x = cpu::load(side.x.at(rotate.token(), head), head_dim);
        const auto dnormed = rotate(cpu::load(side.dy.at(rotate.token(), head), head_dim));
        cpu::store(side.dx.at(rotate.token(), head),
                   norm.backward(dnormed, x, cpu::reciprocal_rms(x, op.eps), dweight));
      }
    };
    cpu::store(side.dweight,
               cpu::sum_over_rows(op.rotary.tokens(), side.dweight ? head_dim : 0, backward_token));
  }
}

}  // namespace stepfuse
