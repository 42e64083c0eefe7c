#include <cuda_runtime_api.h>

#include <cstdint>
#include <limits>
#include <stdexcept>

#include "machine.h"

namespace bench {
namespace {

void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

std::string version_text(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

class CudaMachine final : public Machine {
 public:
  CudaMachine() : Machine(STEPFUSE_BACKEND_CUDA) {
    check_cuda(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
    check_cuda(cudaEventCreate(&start_));
    check_cuda(cudaEventCreate(&stop_));
    // Freed memory stays in the pool, so that hundreds of cases do not each wait on the driver.
    cudaMemPool_t pool = nullptr;
    uint64_t keep = std::numeric_limits<uint64_t>::max();
    check_cuda(cudaDeviceGetDefaultMemPool(&pool, 0));
    check_cuda(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep));
  }

  ~CudaMachine() override {
    cudaEventDestroy(start_);
    cudaEventDestroy(stop_);
    cudaStreamDestroy(stream_);
  }

  std::map<std::string, std::string> description() const override {
    cudaDeviceProp properties{};
    int driver = 0;
    check_cuda(cudaGetDeviceProperties(&properties, 0));
    check_cuda(cudaDriverGetVersion(&driver));
    return {{"device", properties.name},
            {"cuda_driver", version_text(driver)},
            {"cuda_toolkit", version_text(CUDART_VERSION)}};
  }

  Memory allocate(size_t bytes) override {
    void* data = nullptr;
    check_cuda(cudaMallocAsync(&data, bytes, stream_));
    return {data, [stream = stream_](void* memory) { cudaFreeAsync(memory, stream); }};
  }

  void copy(void* to, const void* from, size_t bytes) override {
    check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_));
  }

  void transfer(void* to, const void* from, size_t bytes) override {
    copy(to, from, bytes);
    check_cuda(cudaStreamSynchronize(stream_));
  }

  double seconds(const Work& work) override {
    check_cuda(cudaEventRecord(start_, stream_));
    work();
    check_cuda(cudaEventRecord(stop_, stream_));
    check_cuda(cudaEventSynchronize(stop_));
    float milliseconds = 0;
    check_cuda(cudaEventElapsedTime(&milliseconds, start_, stop_));
    return milliseconds / 1e3;
  }

 private:
  void* stream() const override { return stream_; }

  cudaStream_t stream_ = nullptr;
  cudaEvent_t start_ = nullptr;
  cudaEvent_t stop_ = nullptr;
};

}  // namespace

std::unique_ptr<Machine> make_cuda_machine() { return std::make_unique<CudaMachine>(); }

}  // namespace bench
