#include "cuda/memory.h"

#include <memory>
#include <string>

#include "cuda/status.h"

namespace stepfuse::cuda {

void* Memory::allocate(size_t bytes) {
  void* data = nullptr;
  check(cudaMalloc(&data, bytes), ("allocating " + std::to_string(bytes) + " bytes").c_str());
  std::unique_ptr<void, decltype(&cudaFree)> owner(data, cudaFree);
  check(cudaMemsetAsync(data, 0, bytes, cudaStreamPerThread), "zeroing new memory");
  synchronize_stream(cudaStreamPerThread);
  return owner.release();
}

void Memory::free(void* data) {
  synchronize_device();  // cudaFree does not promise to wait
  check(cudaFree(data), "freeing memory");
}

void Memory::upload(void* stream, void* to, const void* from, size_t bytes) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, static_cast<cudaStream_t>(stream)),
        "copying to the GPU");
  synchronize_stream(stream);
}

void Memory::download(void* stream, void* to, const void* from, size_t bytes) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, static_cast<cudaStream_t>(stream)),
        "copying from the GPU");
  synchronize_stream(stream);
}

void* Memory::create_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return stream;
}

void Memory::destroy_stream(void* stream) {
  check(cudaStreamDestroy(static_cast<cudaStream_t>(stream)), "destroying a stream");
}

void Memory::synchronize_stream(void* stream) {
  check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)), "waiting for a stream");
}

void Memory::synchronize_device() { check(cudaDeviceSynchronize(), "waiting for the GPU"); }

}  // namespace stepfuse::cuda
