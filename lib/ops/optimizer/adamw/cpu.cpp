#include "cpu/abs_max.h"
#include "cpu/floats.h"
#include "cpu/loops.h"
#include "ops/optimizer/adamw/int8_moments.h"
#include "ops/optimizer/adamw/op.h"

namespace stepfuse {
namespace {

using int8_moments::kBlockSize;
using Operands = std::array<Values, AdamW::kOperands>;

struct Moments {
  cpu::Floats m;
  cpu::Floats v;
};

// Here and below, `operands` start at element `first`, which starts a block.
Moments load_moments(const AdamW& op, const Operands& operands, int64_t first, int64_t count) {
  const Values& m = operands[AdamW::kExpAvg];
  const Values& v = operands[AdamW::kExpAvgSq];
  if (!op.exp_avg_scale) return {cpu::load(m, count), cpu::load(v, count)};
  Moments moments{cpu::Floats(count), cpu::Floats(count)};
  for (int64_t i = 0; i < count; ++i) {
    const int64_t block = (first + i) / kBlockSize;
    const AdamW::Element element = int8_moments::decoded(
        0, m.at<int8_t>(i), v.at<int8_t>(i),
        {op.exp_avg_scale.at<float>(block), op.exp_avg_sq_scale.at<float>(block)});
    moments.m[i] = element.m;
    moments.v[i] = element.v;
  }
  return moments;
}

void store_int8_moments(const AdamW& op, const Operands& operands, int64_t first,
                        const Moments& moments, std::span<const uint16_t> noise) {
  for (int64_t begin = 0; begin < std::ssize(noise); begin += kBlockSize) {
    const int64_t end = std::min(begin + kBlockSize, std::ssize(noise));
    const int8_moments::SecondMoments second(
        cpu::largest_magnitude({moments.v.begin() + begin, moments.v.begin() + end}));
    cpu::Floats ratios(end - begin);
    for (int64_t i = begin; i < end; ++i) {
      const float v = second.rounded(moments.v[i], noise[i]);
      operands[AdamW::kExpAvgSq].at<int8_t>(i) = int8_moments::byte_of(second.code(v));
      ratios[i - begin] = moments.m[i] * int8_moments::inverse_root(v);
    }
    const int8_moments::FirstMoments first_moments(cpu::largest_magnitude(ratios));
    for (int64_t i = begin; i < end; ++i) {
      operands[AdamW::kExpAvg].at<int8_t>(i) =
          int8_moments::byte_of(first_moments.code(ratios[i - begin], noise[i]));
    }
    const int64_t block = (first + begin) / kBlockSize;
    op.exp_avg_scale.at<float>(block) = first_moments.scale();
    op.exp_avg_sq_scale.at<float>(block) = second.scale();
  }
}

}  // namespace

void run(CpuCall /*call*/, const AdamW& op) {
  const AdamW::Coefficients coefficients = op.coefficients();
  if (coefficients.skip) return;
  // The tensors are dense, so every run but the last is a whole number of blocks.
  cpu::for_each_run(op.layout, [&](const Operands& operands, int64_t first, int64_t count) {
    const auto grad = cpu::load(operands[AdamW::kGrad], count);
    auto weight = cpu::load(operands[AdamW::kWeight], count);
    Moments moments = load_moments(op, operands, first, count);
    auto& [m, v] = moments;
    if (op.follows_param) {
      const auto param = cpu::load(operands[AdamW::kRounded], count);
      for (int64_t i = 0; i < count; ++i) weight[i] = op.followed(weight[i], param[i]);
    }
    std::vector<uint16_t> noise(count);
    for (int64_t i = 0; i < count; ++i) {
      const uint64_t place = op.first_index + first + i;
      noise[i] = AdamW::share_of(AdamW::shared_noise(coefficients, place), place);
      const AdamW::Element next =
          AdamW::rounded(op.updated(coefficients, {weight[i], m[i], v[i]}, grad[i]), noise[i],
                         op.rounds_weight(), op.rounds_moments());
      weight[i] = next.weight;
      m[i] = next.m;
      v[i] = next.v;
    }
    cpu::store(operands[AdamW::kWeight], weight);
    cpu::store(operands[AdamW::kRounded], weight);
    if (op.exp_avg_scale) return store_int8_moments(op, operands, first, moments, noise);
    cpu::store(operands[AdamW::kExpAvg], m);
    cpu::store(operands[AdamW::kExpAvgSq], v);
  });
}

}  // namespace stepfuse
