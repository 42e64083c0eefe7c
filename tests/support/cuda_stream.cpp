#include <cuda_runtime_api.h>

#include <chrono>
#include <stdexcept>
#include <string>
#include <thread>

#include "support/stream.h"

namespace stepfuse::test {
namespace {

void Require(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return;
  throw std::runtime_error(std::string(action) + ": " + cudaGetErrorString(error));
}

void CUDART_CB Sleep(void* /*unused*/) {
  std::this_thread::sleep_for(std::chrono::milliseconds(5));
}

class CudaStream final : public Stream {
 public:
  // Non-blocking, so that work sent to the default stream by mistake is not put in order with it.
  CudaStream() {
    Require(cudaGetDeviceCount(&device_count_), "counting GPUs");
    Require(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "creating a stream");
  }
  CudaStream(const CudaStream&) = delete;
  CudaStream& operator=(const CudaStream&) = delete;
  ~CudaStream() override { cudaStreamDestroy(stream_); }

  void* Handle() override { return stream_; }

  std::byte* Allocate(int64_t bytes) override {
    void* address = nullptr;
    Require(cudaMalloc(&address, bytes), "allocating");
    return static_cast<std::byte*>(address);
  }
  void Free(std::byte* address) override { cudaFree(address); }
  int64_t FreeBytes() override {
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    Require(cudaMemGetInfo(&free_bytes, &total_bytes), "measuring free memory");
    return free_bytes;
  }

  void Copy(void* to, const void* from, int64_t bytes) override {
    Require(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_), "copying");
  }
  void Poison(void* address, int64_t bytes) override {
    Require(cudaMemsetAsync(address, 0xff, bytes, stream_), "poisoning memory");
  }
  void Wait() override { Require(cudaStreamSynchronize(stream_), "waiting for the stream"); }

  void Stall() override { Require(cudaLaunchHostFunc(stream_, Sleep, nullptr), "stalling"); }

  // The global mode makes any allocation or synchronisation an error.
  Work Capture(const Work& enqueue) override {
    Require(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal), "starting a capture");
    enqueue();
    cudaGraph_t graph = nullptr;
    Require(cudaStreamEndCapture(stream_, &graph), "ending a capture");
    cudaGraphExec_t instance = nullptr;
    const cudaError_t error = cudaGraphInstantiate(&instance, graph, 0);
    cudaGraphDestroy(graph);
    Require(error, "instantiating a graph");
    return [owner = std::shared_ptr<CUgraphExec_st>(instance, cudaGraphExecDestroy), this] {
      Require(cudaGraphLaunch(owner.get(), stream_), "replaying a graph");
    };
  }

  void FromAnotherDevice(const Work& work) override {
    const int other = device_count_ - 1;
    Require(cudaSetDevice(other), "changing GPU");
    work();
    int current = -1;
    Require(cudaGetDevice(&current), "asking for the current GPU");
    Require(cudaSetDevice(0), "changing GPU");
    if (current != other) throw std::runtime_error("the call changed the current device");
  }

 private:
  int device_count_ = 0;
  cudaStream_t stream_ = nullptr;
};

}  // namespace

std::unique_ptr<Stream> MakeCudaStream() { return std::make_unique<CudaStream>(); }

}  // namespace stepfuse::test
