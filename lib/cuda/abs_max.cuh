// The largest magnitude in a tensor, as a row kernel finds it. NaN wins.
#pragma once

#include "cuda/reduce.cuh"

namespace stepfuse::cuda {

// One thread's part. Magnitudes order as their bits do, and a maximum is the same in any order.
class RunningAbsMax {
 public:
  // Before the kernel.
  static void clear(const CudaCall& call, Values amax) {
    for_each_index(call, 1, [=] __device__(int64_t /*only*/) { amax.at<float>(0) = 0; });
  }

  // Most rows have nothing to add to what is there, and one address serves atomics slowly.
  template <class Row>
  __device__ RunningAbsMax(const Row& row, const Values& amax)
      : amax_(&amax.at<unsigned>(0)),
        earlier_(row.leader() ? *static_cast<volatile unsigned*>(amax_) : 0) {}

  template <class Slot>
  __device__ __forceinline__ void add(const Slot& slot, const typename Slot::Lanes& values) {
    slot.each([&](int i) { largest_ = MaxOrNaN{}(largest_, fabsf(values[i])); });
  }

  // As the row's dtype holds it. Every thread of the block must call.
  template <class Row>
  __device__ __forceinline__ void finish(Row& row) const {
    const float largest = widen(narrow<typename Row::Element>(row.reduce(largest_, MaxOrNaN{})));
    const unsigned bits = __float_as_uint(largest);
    if (row.leader() && bits > earlier_) atomicMax(amax_, bits);
  }

 private:
  unsigned* amax_;
  unsigned earlier_;
  float largest_ = 0;
};

}  // namespace stepfuse::cuda
