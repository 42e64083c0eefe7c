// Hopper's copy engine, which moves a box of a tensor to shared memory, with zeros where the box
// lies outside.
#pragma once

#include <array>

#include "cuda/barrier.cuh"
#include "cuda/driver.h"

namespace stepfuse::cuda {

// One of the dimensions that a matrix's rows are split into.
struct RowAxis {
  int64_t size;
  int64_t stride;  // in rows
  int box;
};

// A box's rows are 64 or 128 bytes, and are swizzled to match. `axes` start with the innermost.
template <size_t kAxes>
CUtensorMap map_matrix(const Rows& matrix, int64_t width, int box_width,
                       const std::array<RowAxis, kAxes>& axes) {
  const int element = size_of(matrix.dtype);
  std::array<cuuint64_t, kAxes + 1> sizes{static_cast<cuuint64_t>(width)};
  std::array<cuuint64_t, kAxes> strides{};
  std::array<cuuint32_t, kAxes + 1> box{static_cast<cuuint32_t>(box_width)};
  std::array<cuuint32_t, kAxes + 1> steps{};
  steps.fill(1);
  for (size_t i = 0; i < kAxes; ++i) {
    sizes[i + 1] = axes[i].size;
    strides[i] = axes[i].stride * matrix.stride * element;
    box[i + 1] = axes[i].box;
  }
  const int row_bytes = box_width * element;
  CUtensorMap map;
  const CUresult status = driver().cuTensorMapEncodeTiled(
      &map, element == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
      kAxes + 1, matrix.data, sizes.data(), strides.data(), box.data(), steps.data(),
      CU_TENSOR_MAP_INTERLEAVE_NONE,
      row_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
      row_bytes == 128 ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    fail(STEPFUSE_BACKEND_FAILURE, "CUDA failed while describing a matrix: error ", status);
  return map;
}

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  STEPFUSE_CLUSTER_ASM("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Starts bringing whole, aligned packets into the L2 cache.
__device__ __forceinline__ void prefetch_bytes(const void* from, int bytes) {
  STEPFUSE_CLUSTER_ASM("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// Orders this thread's stores to shared memory before copies that start after the next barrier.
__device__ __forceinline__ void fence_before_copy() {
  STEPFUSE_CLUSTER_ASM("fence.proxy.async.shared::cta;" ::: "memory");
}

// These copy the box at these coordinates, and its bytes count towards `barrier`.

__device__ __forceinline__ void copy_box(void* to, const CUtensorMap& map, int2 at,
                                         Barrier& barrier) {
  STEPFUSE_CLUSTER_ASM(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4}], [%2];" ::"r"(shared_address(to)),
      "l"(&map), "r"(shared_address(&barrier)), "r"(at.x), "r"(at.y)
      : "memory");
}

__device__ __forceinline__ void copy_box(void* to, const CUtensorMap& map, int3 at,
                                         Barrier& barrier) {
  STEPFUSE_CLUSTER_ASM(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5}], [%2];" ::"r"(shared_address(to)),
      "l"(&map), "r"(shared_address(&barrier)), "r"(at.x), "r"(at.y), "r"(at.z)
      : "memory");
}

}  // namespace stepfuse::cuda
