// Factors as sums of two BF16 values, which multiply a pair of BF16 values in two instructions.
#pragma once

#include "cuda/packet.cuh"

namespace stepfuse::cuda {

// One for each value of a packet.
struct SplitFactors {
  Packet high;
  Packet low;

  // x is the high part.
  __device__ __forceinline__ static __nv_bfloat162 split(float factor) {
    const float high = widen(narrow<BF16>(factor));
    return __floats2bfloat162_rn(high, factor - high);
  }

  __device__ __forceinline__ static SplitFactors all(float factor) {
    const auto high = bit_cast<uint32_t>(__low2bfloat162(split(factor)));
    const auto low = bit_cast<uint32_t>(__high2bfloat162(split(factor)));
    return {{high, high, high, high}, {low, low, low, low}};
  }

  __device__ __forceinline__ Packet times(Packet values) const {
    const auto product = [](uint32_t pair, uint32_t first, uint32_t second) {
      const auto as_pair = [](uint32_t word) { return bit_cast<__nv_bfloat162>(word); };
      return bit_cast<uint32_t>(
          __hfma2(as_pair(pair), as_pair(first), __hmul2_rn(as_pair(pair), as_pair(second))));
    };
    return {product(values.x, high.x, low.x), product(values.y, high.y, low.y),
            product(values.z, high.z, low.z), product(values.w, high.w, low.w)};
  }
};

// In memory that has room for as many floats, in whole packets: the high parts, then the low.
class SplitVector {
 public:
  __device__ SplitVector(void* memory, int size)
      : high_(static_cast<Packet*>(memory)), low_(high_ + ceil_div<unsigned>(size, kLanes<BF16>)) {}

  __device__ __forceinline__ void set(int index, float factor) const {
    reinterpret_cast<__nv_bfloat16*>(high_)[index] = SplitFactors::split(factor).x;
    reinterpret_cast<__nv_bfloat16*>(low_)[index] = SplitFactors::split(factor).y;
  }

  __device__ __forceinline__ SplitFactors packet(int index) const {
    const auto load = [](const Packet* from) {
      Packet words;
      asm volatile("ld.global.L1::evict_last.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                   : "l"(from));
      return words;
    };
    return {load(high_ + index), load(low_ + index)};
  }

 private:
  Packet* high_;
  Packet* low_;
};

}  // namespace stepfuse::cuda
