// Four neighbouring lanes, a quad, rotate a run of 256 columns in their registers.
//
// A lane starts with 64 adjacent columns, so the first three stages are its own. The quad then
// transposes pieces of 16 with shuffles, which makes the last stage each lane's own too. Piece p of
// lane l ends as columns 64 p + 16 l onwards.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/packet.cuh"
#include "ops/quantize/conv_rot/op.h"

namespace stepfuse::cuda {

inline constexpr int kQuad = 4;
inline constexpr int kQuarterColumns = kRotatedRun / kQuad;
inline constexpr int kPieceColumns = kQuarterColumns / kQuad;
using Quarter = Floats<kQuarterColumns>;

__device__ __forceinline__ int quad_lane() { return threadIdx.x % kQuad; }

enum class Steps {
  kLiteral,
  // Halves nothing and lets zeros lose their sign, in two thirds of the instructions. Times
  // unhalved_factor(), the result is the literal one unless a sum overflowed or a half would have
  // underflowed.
  kUnhalved,
};

// The last lane's unhalved results are negated, too.
__device__ __forceinline__ float unhalved_factor() {
  return quad_lane() == kQuad - 1 ? -1.0F / 16 : 1.0F / 16;
}

template <Steps kSteps, int kStride>
__device__ __forceinline__ void own_stage(Quarter& v, float difference_sign = 1) {
  unrolled<kQuarterColumns / 4>([&](int step) {
    const int i = step / kStride * 4 * kStride + step % kStride;
    float& a = v[i];
    float& b = v[i + kStride];
    float& c = v[i + 2 * kStride];
    float& d = v[i + 3 * kStride];
    if constexpr (kSteps == Steps::kLiteral) {
      rotate_four(a, b, c, d);
    } else {
      const float sum = a + b;
      const float difference = a - b;
      a = sum + c - d;
      b = sum - c + d;
      const float third = fmaf(difference, difference_sign, c) + d;
      d = fmaf(difference, -difference_sign, c) + d;
      c = third;
    }
  });
}

// The third stage, leaving in piece p the output that lane l ^ p needs. A shuffle takes the same
// register from every lane, and choosing by signs costs nothing where choosing registers would.
template <Steps kSteps>
__device__ __forceinline__ void stage_for_neighbours(Quarter& v) {
  const int lane = quad_lane();
  const float b_sign = lane < 2 ? 1 : -1;
  const float c_sign = lane % 2 == 0 ? 1 : -1;
  const float d_sign = -b_sign * c_sign;
  unrolled<kPieceColumns>([&](int i) {
    const auto in = generate<kQuad>([&](int piece) { return v[piece * kPieceColumns + i]; });
    unrolled<kQuad>([&](int piece) {
      // With a's sign fixed at +, the last output comes out negated.
      const float flip = kSteps == Steps::kLiteral && (lane ^ piece) == kQuad - 1 ? -1 : 1;
      float sum = fmaf(in[1], flip * (piece < 2 ? b_sign : -b_sign), flip * in[0]);
      sum = fmaf(in[2], flip * (piece % 2 == 0 ? c_sign : -c_sign), sum);
      sum = fmaf(in[3], flip * (piece % 3 == 0 ? d_sign : -d_sign), sum);
      v[piece * kPieceColumns + i] = kSteps == Steps::kLiteral ? rounded_product(0.5F, sum) : sum;
    });
  });
}

// Afterwards piece p is what lane p made for this one. Unhalved, the first two are left as they
// came, swapped in odd lanes, which the last stage undoes with a sign.
template <Steps kSteps>
__device__ __forceinline__ void exchange_pieces(Quarter& v) {
  unrolled<kPieceColumns>([&](int i) {
    auto got = generate<kQuad>([&](int piece) {
      const float own = v[piece * kPieceColumns + i];
      return piece == 0 ? own : __shfl_xor_sync(kWholeWarp, own, piece);
    });
    const auto swap_if = [&](bool swaps, int first, int second) {
      const float kept = got[first];
      got[first] = swaps ? got[second] : kept;
      got[second] = swaps ? kept : got[second];
    };
    swap_if(quad_lane() >= 2, 0, 2);
    swap_if(quad_lane() >= 2, 1, 3);
    if (kSteps == Steps::kLiteral) swap_if(quad_lane() % 2 == 1, 0, 1);
    swap_if(quad_lane() % 2 == 1, 2, 3);
    unrolled<kQuad>([&](int piece) { v[piece * kPieceColumns + i] = got[piece]; });
  });
}

// The whole warp must call.
template <Steps kSteps>
__device__ __forceinline__ void rotate_run(Quarter& v) {
  own_stage<kSteps, 1>(v);
  own_stage<kSteps, 4>(v);
  stage_for_neighbours<kSteps>(v);
  exchange_pieces<kSteps>(v);
  own_stage<kSteps, kPieceColumns>(v, quad_lane() % 2 == 0 ? 1 : -1);
}

// Whole packets of adjacent elements, moved one element at a time unless aligned.
template <class T>
__device__ __forceinline__ Packet load_packet(const T* from, bool aligned) {
  if (aligned) return *reinterpret_cast<const Packet*>(from);
  std::array<T, kLanes<T>> elements;
  unrolled<kLanes<T>>([&](int i) { elements[i] = from[i]; });
  return bit_cast<Packet>(elements);
}

template <class T>
__device__ __forceinline__ void store_packet(T* to, Packet packet, bool aligned) {
  if (aligned) {
    *reinterpret_cast<Packet*>(to) = packet;
  } else {
    const auto elements = bit_cast<std::array<T, kLanes<T>>>(packet);
    unrolled<kLanes<T>>([&](int i) { to[i] = elements[i]; });
  }
}

}  // namespace stepfuse::cuda
