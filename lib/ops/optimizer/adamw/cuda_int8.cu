// AdamW with 8-bit moments, in one pass. Eight lanes hold a block of moments in registers, 16
// elements each, and find its two maxima by shuffles. They take its packets in turn, so that each
// access covers whole sectors.
#include "cuda/launch.cuh"
#include "cuda/packet.cuh"
#include "cuda/reduce.cuh"
#include "ops/optimizer/adamw/int8_moments.h"

namespace stepfuse {
namespace {

using cuda::Packet;
using cuda::unrolled;
using int8_moments::kBlockSize;

constexpr int kThreads = 256;
constexpr int kLanesPerBlock = 8;
constexpr int kPerLane = kBlockSize / kLanesPerBlock;
constexpr int kPerWarp = cuda::kWarp * kPerLane;
// A large tensor's threads take this many blocks each, which share the wait for the coefficients.
constexpr int kRounds = 4;
// Beside this eps, the root of a denormal v counts for nothing.
constexpr float kEpsAboveDenormals = 1e-10F;

// kCount adjacent codes.
template <int kCount>
struct alignas(kCount) Codes {
  using Word = std::conditional_t<kCount == 1, uint8_t, uint32_t>;
  Word words[ceil_div(kCount, 4)];

  // A dot product extends a byte's sign in one instruction.
  __device__ int operator[](int i) const {
    return __dp4a(static_cast<int>(words[i / 4]), 1 << (i % 4 * 8), 0);
  }

  // Packs the second byte of each code(i).
  template <class Code>
  __device__ static Codes of(const Code& code) {
    Codes codes;
    if constexpr (kCount == 1) {
      codes.words[0] = int8_moments::byte_of(code(0));
    } else {
      const auto pair = [&](int i) { return __byte_perm(code(i), code(i + 1), 0x51); };
      unrolled<kCount / 4>(
          [&](int i) { codes.words[i] = __byte_perm(pair(4 * i), pair(4 * i + 2), 0x5410); });
    }
    return codes;
  }
};

// One lane's part of a block, in packets of kCount. Packets of 8 are for bf16 weights and gradients
// with no master, and test no dtype. Only with packets of 1 may `end` come before the block's end.
template <int kCount>
__device__ __forceinline__ void update_block(const AdamW& op,
                                             const AdamW::Coefficients& coefficients, int64_t block,
                                             int64_t end) {
  constexpr bool kAllBf16 = kCount == 8;
  constexpr int kPackets = kPerLane / kCount;
  constexpr int kStride = kLanesPerBlock * kCount;
  using Access = cuda::AnyPacket<kCount>;

  const int lane = threadIdx.x % kLanesPerBlock;
  const int64_t first = block * kBlockSize + lane * kCount;
  const auto for_each_packet = [&](const auto& body) {
    unrolled<kPackets>([&](int packet) {
      if (kCount > 1 || first + packet * kStride < end) body(packet);
    });
  };
  const auto floats_at = [&](int operand, int packet) {
    const Values& all = op.layout.operands[operand];
    return Values{all.data, kAllBf16 ? DType::kBF16 : all.dtype}.from(first).from(packet * kStride);
  };
  const auto codes_at = [&](int operand, int packet) -> Codes<kCount>& {
    auto* const codes = static_cast<int8_t*>(op.layout.operands[operand].data) + first;
    return reinterpret_cast<Codes<kCount>*>(codes)[packet * kLanesPerBlock];
  };
  float* const m_scale = static_cast<float*>(op.exp_avg_scale.data) + block;
  float* const v_scale = static_cast<float*>(op.exp_avg_sq_scale.data) + block;
  const bool follows_param = !kAllBf16 && op.follows_param;

  struct {
    Packet weight, grad, param;
    Codes<kCount> m, v;
  } loaded[kPackets];
  const bool has_elements = kCount > 1 || first < end;
  const auto scales =
      has_elements ? int8_moments::Scales{*m_scale, *v_scale} : int8_moments::Scales{};
  for_each_packet([&](int packet) {
    loaded[packet].weight = Access::load(floats_at(AdamW::kWeight, packet));
    loaded[packet].grad = Access::load(floats_at(AdamW::kGrad, packet));
    if (follows_param) loaded[packet].param = Access::load(floats_at(AdamW::kRounded, packet));
    loaded[packet].m = codes_at(AdamW::kExpAvg, packet);
    loaded[packet].v = codes_at(AdamW::kExpAvgSq, packet);
  });
  // Without this, the compiler saves registers by putting off loads, and each is waited for in
  // turn.
  __syncwarp();

  const cuda::MaxOrNaN larger;
  cuda::Floats<kCount> m[kPackets];
  cuda::Floats<kCount> v[kPackets];
  uint16_t noise[kPackets][kCount];
  float largest = 0;
  for_each_packet([&](int packet) {
    const auto unpack = [&](int operand, Packet bits) {
      return Access::to_floats(floats_at(operand, packet).dtype, bits);
    };
    const auto grad = unpack(AdamW::kGrad, loaded[packet].grad);
    auto weight = unpack(AdamW::kWeight, loaded[packet].weight);
    if (follows_param) {
      const auto param = unpack(AdamW::kRounded, loaded[packet].param);
      unrolled<kCount>([&](int i) { weight[i] = op.followed(weight[i], param[i]); });
    }
    const uint64_t place = op.first_index + first;
    unrolled<kCount>([&](int i) {
      // A wider packet starts at a multiple of kNoiseShares.
      const int later = (packet * kStride + i) / AdamW::kNoiseShares;
      noise[packet][i] =
          AdamW::share_of(AdamW::shared_noise(coefficients, place, later), kCount == 1 ? place : i);
      const AdamW::Element old =
          int8_moments::decoded(weight[i], loaded[packet].m[i], loaded[packet].v[i], scales);
      const AdamW::Element exact = kAllBf16
                                       ? op.updated<int8_moments::root>(coefficients, old, grad[i])
                                       : op.updated(coefficients, old, grad[i]);
      const AdamW::Element next = AdamW::rounded(exact, noise[packet][i],
                                                 kAllBf16 || op.rounds_weight(), /*moments=*/false);
      weight[i] = next.weight;
      m[packet][i] = next.m;
      v[packet][i] = next.v;
      largest = larger(largest, next.v);
    });
    Access::store_floats(floats_at(AdamW::kWeight, packet), weight);
    if (!kAllBf16 && op.layout.operands[AdamW::kRounded])
      Access::store_floats(floats_at(AdamW::kRounded, packet), weight);
  });

  const int8_moments::SecondMoments second(cuda::reduce_lanes(largest, kLanesPerBlock, larger));
  cuda::Floats<kCount> ratio[kPackets];
  largest = 0;
  for_each_packet([&](int packet) {
    unrolled<kCount>([&](int i) {
      v[packet][i] = second.rounded(v[packet][i], noise[packet][i]);
      ratio[packet][i] = m[packet][i] * int8_moments::inverse_root(v[packet][i]);
      largest = larger(largest, fabsf(ratio[packet][i]));
    });
    codes_at(AdamW::kExpAvgSq, packet) =
        Codes<kCount>::of([&](int i) { return second.code(v[packet][i]); });
  });

  const int8_moments::FirstMoments first_moments(
      cuda::reduce_lanes(largest, kLanesPerBlock, larger));
  for_each_packet([&](int packet) {
    codes_at(AdamW::kExpAvg, packet) = Codes<kCount>::of(
        [&](int i) { return first_moments.code(ratio[packet][i], noise[packet][i]); });
  });
  if (lane == 0 && has_elements) {
    *m_scale = first_moments.scale();
    *v_scale = second.scale();
  }
}

// The bf16 form needs about 80 registers, which lets a multiprocessor hold three thread blocks.
template <int kCount>
__global__ void __launch_bounds__(kThreads, kCount == 8 ? 3 : (kCount == 4 ? 2 : 1))
    int8_adamw_kernel(const __grid_constant__ AdamW op, int64_t first, int64_t end) {
  cuda::await_earlier_kernels();
  __shared__ AdamW::Coefficients shared_coefficients;
  if (threadIdx.x == 0) shared_coefficients = op.coefficients();
  __syncthreads();
  const AdamW::Coefficients coefficients = shared_coefficients;
  if (coefficients.skip) return;

  // The shuffles need whole warps, so these bounds are the warp's.
  const int64_t warp = int64_t{blockIdx.x} * (kThreads / cuda::kWarp) + threadIdx.x / cuda::kWarp;
  const int64_t step = int64_t{gridDim.x} * (kThreads * kPerLane);
  const int own_block = threadIdx.x % cuda::kWarp / kLanesPerBlock;
  for (int64_t start = first + warp * kPerWarp; start < end; start += step)
    update_block<kCount>(op, coefficients, static_cast<uint64_t>(start) / kBlockSize + own_block,
                         end);
}

// The widest packet that every operand allows.
int packet_size(const AdamW& op) {
  const auto& operands = op.layout.operands;
  const bool all_bf16 = op.rounds_weight() && operands[AdamW::kGrad].dtype == DType::kBF16;
  uintptr_t offsets = 0;  // in elements
  for (const Values& operand : operands) {
    if (operand) offsets |= reinterpret_cast<uintptr_t>(operand.data) / size_of(operand.dtype);
  }
  if (all_bf16 && offsets % 8 == 0 && op.eps >= kEpsAboveDenormals) return 8;
  return offsets % 4 == 0 ? 4 : 1;
}

}  // namespace

void run_with_int8_moments(CudaCall call, const AdamW& op) {
  const auto run_range = [&](int size, int64_t first, int64_t end) {
    if (first == end) return;
    cuda::dispatch_lanes(size, [&]<int kCount>(std::integral_constant<int, kCount>) {
      auto* const kernel = int8_adamw_kernel<kCount>;
      const int64_t one_round = ceil_div(end - first, kThreads * kPerLane);
      const int64_t resident = cuda::resident_count(call, kernel, {1, kThreads});
      const int64_t grid = std::clamp(resident, ceil_div(one_round, kRounds), one_round);
      cuda::launch(call, kernel, {static_cast<unsigned>(grid), kThreads}, op, first, end);
    });
  };
  const int64_t in_whole_warps = op.layout.count() / kPerWarp * kPerWarp;
  run_range(packet_size(op), 0, in_whole_warps);
  run_range(1, in_whole_warps, op.layout.count());
}

}  // namespace stepfuse
