// What the two INT8 kernels call of each other.
#pragma once

#include "gemm/int8/product.h"

namespace stepfuse::cuda {

void run_on_hopper(CudaCall call, const Int8Gemm& gemm);

// Writes gemm.norm, if it is wanted, from the sums of this many warps, a multiple of 4.
void finish_norm(const CudaCall& call, const Int8Gemm& gemm, const float* squares, int64_t warps);

}  // namespace stepfuse::cuda
