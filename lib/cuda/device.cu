#include "cuda/device.h"

#include <algorithm>
#include <bit>

#include "cuda/driver.h"
#include "cuda/row_plan.h"
#include "cuda/status.h"

namespace stepfuse::cuda {
namespace {

// Stands for all of the library's kernels when asking what the device makes of them.
__global__ void probe_kernel() {}

int attribute(cudaDeviceAttr name, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, device), "reading the GPU's properties");
  return value;
}

int largest_cluster(int shared_bytes) {
  check(cudaFuncSetAttribute(probe_kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
        "allowing large clusters");
  check(
      cudaFuncSetAttribute(probe_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
      "raising the shared memory limit");
  cudaLaunchConfig_t config{};
  config.gridDim = kMaxClusterBlocks;
  config.blockDim = kMaxRowThreads;
  config.dynamicSmemBytes = shared_bytes;
  int blocks = 1;
  check(cudaOccupancyMaxPotentialClusterSize(&blocks, probe_kernel, &config), "sizing clusters");
  return static_cast<int>(std::bit_floor<unsigned>(std::clamp(blocks, 1, kMaxClusterBlocks)));
}

}  // namespace

Device::Device(int number, bool portable_kernels) : number_(number) {
  int count = 0;
  check(cudaGetDeviceCount(&count), "looking for a GPU");
  if (number >= count)
    invalid(Fault::kValue, "device", " is ", number, ", but the GPUs are 0 to ", count - 1);
  const CurrentDevice current(number);

  cudaFuncAttributes probe{};
  const cudaError_t status = cudaFuncGetAttributes(&probe, probe_kernel);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    cudaGetLastError();
    fail(STEPFUSE_UNSUPPORTED, "this library was not built for GPU ", number,
         ", of compute capability ", attribute(cudaDevAttrComputeCapabilityMajor, number), ".",
         attribute(cudaDevAttrComputeCapabilityMinor, number));
  }
  check(status, "loading the kernels");

  limits_.multiprocessors = attribute(cudaDevAttrMultiProcessorCount, number);
  const int capability = 10 * attribute(cudaDevAttrComputeCapabilityMajor, number) +
                         attribute(cudaDevAttrComputeCapabilityMinor, number);
  limits_.multiplies_fp8 = capability >= 89;
  limits_.max_shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, number);
  // Code built for an older GPU has none of Hopper's instructions, whatever it now runs on.
  limits_.overlaps_launches = !portable_kernels && probe.ptxVersion >= 90;
  if (limits_.overlaps_launches && attribute(cudaDevAttrClusterLaunch, number)) {
    limits_.max_cluster_blocks = largest_cluster(limits_.max_shared_bytes);
  }
  limits_.has_warpgroup_products = capability == 90 && limits_.max_cluster_blocks > 1;
}

CurrentDevice::CurrentDevice(int number) {
  CUcontext context = nullptr;
  driver().cuCtxGetCurrent(&context);
  int current = -1;
  if (context != nullptr) check(cudaGetDevice(&current), "reading the current device");
  if (current == number) return;
  check(cudaSetDevice(number), "selecting the GPU");
  // A thread with no context is on device 0 already, and cuBLAS warns if it is left with none.
  switched_ = context != nullptr || number != 0;
  previous_context_ = context;
}

CurrentDevice::~CurrentDevice() {
  if (switched_) driver().cuCtxSetCurrent(static_cast<CUcontext>(previous_context_));
}

}  // namespace stepfuse::cuda
