#include "cuda/sum.cuh"
#include "gemm/int8/kernels.h"

namespace stepfuse::cuda {
namespace {

struct FourSums {
  const Packet* packets;

  __device__ std::array<double, 1> operator()(int64_t /*item*/, int64_t index) const {
    const auto sums = unpack<float>(packets[index]);
    return {double{sums[0] + sums[1]} + double{sums[2] + sums[3]}};
  }
};

struct StoreRoot {
  Values norm;

  __device__ void operator()(int64_t /*item*/, const std::array<double, 1>& sum) const {
    norm.at<float>(0) = static_cast<float>(sqrt(sum[0]));
  }
};

}  // namespace

void finish_norm(const CudaCall& call, const Int8Gemm& gemm, const float* squares, int64_t warps) {
  if (!gemm.norm) return;
  sum_each<std::array<double, 1>>(call, 1, warps / kLanes<float>,
                                  FourSums{reinterpret_cast<const Packet*>(squares)},
                                  StoreRoot{gemm.norm});
}

}  // namespace stepfuse::cuda
