// Every kernel is launched from here, on the call's stream.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <tuple>

#include "core/call.h"
#include "cuda/device.h"
#include "cuda/status.h"

namespace stepfuse::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kWholeWarp = 0xffffffffU;
inline constexpr int64_t kMaxGridBlocks = 0x7fffffff;

struct LaunchShape {
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;
  int cluster_blocks = 1;
};

// On Hopper a kernel is allowed to start while the one before it drains, which hides a microsecond
// or two. So every kernel must call this before it touches global memory, and none may use __ldg,
// whose loads the compiler is free to move above the wait. The exceptions, ThinProduct::overlaps
// and group norm's tiles, come after a kernel of their own call that waits before it admits any.
__device__ __forceinline__ void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel's blocks take their places as soon as there is room, and not only when this
// kernel ends. They still wait for its results.
__device__ __forceinline__ void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

class LaunchConfig {
 public:
  LaunchConfig(const LaunchShape& shape, const CudaCall& call)
      : config_{shape.grid, shape.block, shape.shared_bytes, call.stream, attributes_, 0} {
    if (shape.cluster_blocks > 1) {
      add(cudaLaunchAttributeClusterDimension).clusterDim = {
          static_cast<unsigned>(shape.cluster_blocks), 1, 1};
    }
    if (call.device.limits().overlaps_launches) {
      add(cudaLaunchAttributeProgrammaticStreamSerialization)
          .programmaticStreamSerializationAllowed = 1;
    }
  }
  LaunchConfig(const LaunchConfig&) = delete;

  const cudaLaunchConfig_t* get() const { return &config_; }

 private:
  cudaLaunchAttributeValue& add(cudaLaunchAttributeID id) {
    attributes_[config_.numAttrs].id = id;
    return attributes_[config_.numAttrs++].val;
  }

  cudaLaunchAttribute attributes_[2]{};
  cudaLaunchConfig_t config_;
};

template <class... Parameters, class... Values>
void launch(const CudaCall& call, void (*kernel)(Parameters...), const LaunchShape& shape,
            const Values&... values) {
  check(cudaLaunchKernelEx(LaunchConfig(shape, call).get(), kernel, values...),
        "launching a kernel");
}

// How many blocks, or clusters, of this shape the device runs at once.
template <class... Parameters>
int64_t resident_count(const CudaCall& call, void (*kernel)(Parameters...),
                       const LaunchShape& shape) {
  // Asking takes a microsecond or more, and the question is usually the last one again.
  const std::tuple question{kernel, call.device.number(), shape.block.x, shape.shared_bytes,
                            shape.cluster_blocks};
  thread_local std::remove_const_t<decltype(question)> last_question;
  thread_local int last_answer = 0;
  if (question == last_question) return last_answer;

  int count = 0;
  if (shape.cluster_blocks > 1) {
    check(cudaOccupancyMaxActiveClusters(&count, kernel, LaunchConfig(shape, call).get()),
          "sizing a grid");
  } else {
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&count, kernel, shape.block.x,
                                                        shape.shared_bytes),
          "sizing a grid");
    count *= call.device.limits().multiprocessors;
  }
  last_question = question;
  return last_answer = std::max(count, 1);
}

template <class Body>
__global__ void index_kernel(int64_t count, const __grid_constant__ Body body) {
  await_earlier_kernels();
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += step) body(i);
}

// Calls body(i) for i in [0, count), a thread each.
template <class Body>
void for_each_index(const CudaCall& call, int64_t count, const Body& body) {
  constexpr int kThreads = 256;
  if (count == 0) return;
  const auto blocks = static_cast<unsigned>(std::min(ceil_div(count, kThreads), kMaxGridBlocks));
  launch(call, index_kernel<Body>, {blocks, kThreads}, count, body);
}

}  // namespace stepfuse::cuda
