#include "cuda/elementwise.cuh"
#include "ops/optimizer/adamw/op.h"

namespace stepfuse {
namespace {

// After a step's GEMMs the card is at its power limit and a quarter below its top clock, where
// instructions rather than memory would bound this. So all-bf16 state, which has the fewest bytes
// for them, gets a form that tests no dtype.
template <bool kAllBf16, bool kFollowsParam = false>
struct Kernel {
  static constexpr int kInputs = kFollowsParam ? AdamW::kOperands : AdamW::kRounded;
  AdamW op;

  __device__ AdamW::Coefficients begin() const {
    __shared__ AdamW::Coefficients coefficients;
    if (threadIdx.x == 0) coefficients = op.coefficients();
    __syncthreads();
    return coefficients;
  }

  template <class Chunk>
  __device__ void operator()(const AdamW::Coefficients& coefficients, const Chunk& chunk) const {
    if (coefficients.skip) return;
    constexpr int kLanes = Chunk::kLanes;
    const auto load = [&](int operand) {
      return kAllBf16 ? cuda::unpack<BF16, kLanes>(chunk.packets[operand]) : chunk.input(operand);
    };
    const auto store = [&](int operand, const cuda::Floats<kLanes>& values) {
      if (kAllBf16 && kLanes == cuda::kLanes<BF16>)
        return chunk.store_bits(operand, cuda::pack<BF16>(values));
      chunk.store(operand, values);
    };

    const auto grad = load(AdamW::kGrad);
    auto weight = load(AdamW::kWeight);
    auto m = load(AdamW::kExpAvg);
    auto v = load(AdamW::kExpAvgSq);
    if constexpr (kFollowsParam) {
      const auto param = load(AdamW::kRounded);
      cuda::unrolled<kLanes>([&](int i) { weight[i] = op.followed(weight[i], param[i]); });
    }
    const auto noise = noise_of<kLanes>(coefficients, op.first_index + chunk.index);
    cuda::unrolled<kLanes>([&](int i) {
      const AdamW::Element next =
          AdamW::rounded(op.updated(coefficients, {weight[i], m[i], v[i]}, grad[i]), noise[i],
                         kAllBf16 || op.rounds_weight(), kAllBf16 || op.rounds_moments());
      weight[i] = next.weight;
      m[i] = next.m;
      v[i] = next.v;
    });
    store(AdamW::kWeight, weight);
    store(AdamW::kExpAvg, m);
    store(AdamW::kExpAvgSq, v);
    if (!kAllBf16) chunk.store(AdamW::kRounded, weight);
  }

  template <int kLanes>
  __device__ __forceinline__ static auto noise_of(const AdamW::Coefficients& c, uint64_t first) {
    std::array<uint16_t, kLanes> noise;
    if (first % AdamW::kNoiseShares == 0) {
      cuda::unrolled<kLanes>([&](int i) {
        const int sharers = i / AdamW::kNoiseShares * AdamW::kNoiseShares;
        noise[i] = AdamW::share_of(AdamW::shared_noise(c, first + sharers), i);
      });
    } else {
      cuda::unrolled<kLanes>(
          [&](int i) { noise[i] = AdamW::share_of(AdamW::shared_noise(c, first + i), first + i); });
    }
    return noise;
  }
};

}  // namespace

void run(CudaCall call, const AdamW& op) {
  if (op.exp_avg_scale) return run_with_int8_moments(call, op);
  const bool bf16_grad = op.layout.operands[AdamW::kGrad].dtype == DType::kBF16;
  if (op.rounds_weight() && op.rounds_moments() && bf16_grad) {
    return cuda::run_elementwise(call, op.layout, Kernel<true>{op});
  }
  if (op.follows_param) return cuda::run_elementwise(call, op.layout, Kernel<false, true>{op});
  cuda::run_elementwise(call, op.layout, Kernel<false>{op});
}

}  // namespace stepfuse
