#include <cuda_runtime_api.h>

#include <algorithm>
#include <string_view>
#include <thread>

#include "common/error.h"
#include "device/device.h"

namespace trainer {
namespace {

// Left to the driver, which loads kernels and grows their stacks during the first step.
constexpr size_t kDriverReserveBytes = size_t{512} << 20U;

void check_cuda(cudaError_t status, std::string_view action) {
  if (status != cudaSuccess) fail("CUDA failed to {}: {}", action, cudaGetErrorString(status));
}

struct GpuMemory {
  size_t free = 0;
  size_t total = 0;
};

GpuMemory gpu_memory() {
  GpuMemory memory;
  check_cuda(cudaMemGetInfo(&memory.free, &memory.total), "read the GPU's memory use");
  return memory;
}

class CudaEvent final : public Event {
 public:
  CudaEvent() { check_cuda(cudaEventCreate(&event_), "create an event"); }
  ~CudaEvent() override { cudaEventDestroy(event_); }

  static cudaEvent_t of(const Event& event) { return dynamic_cast<const CudaEvent&>(event).event_; }

  void synchronize() const override {
    check_cuda(cudaEventSynchronize(event_), "finish the queued work");
  }
  [[nodiscard]] double milliseconds_since(const Event& earlier) const override {
    float milliseconds = 0;
    check_cuda(cudaEventElapsedTime(&milliseconds, of(earlier), event_), "time an event");
    return milliseconds;
  }

 private:
  cudaEvent_t event_ = nullptr;
};

class CudaStream final : public Stream {
 public:
  explicit CudaStream(int priority) {
    check_cuda(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, priority),
               "create a stream");
  }
  ~CudaStream() override { cudaStreamDestroy(stream_); }

  [[nodiscard]] void* handle() const override { return stream_; }
  void copy(void* destination, const void* source, size_t bytes) override {
    check_cuda(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault, stream_), "copy");
  }
  void set_bytes(void* destination, uint8_t value, size_t bytes) noexcept override {
    cudaMemsetAsync(destination, value, bytes, stream_);
  }
  void record(Event& event) override {
    check_cuda(cudaEventRecord(CudaEvent::of(event), stream_), "record an event");
  }
  void wait(const Event& event) override {
    check_cuda(cudaStreamWaitEvent(stream_, CudaEvent::of(event), 0), "wait for an event");
  }
  void synchronize() override {
    check_cuda(cudaStreamSynchronize(stream_), "finish the queued work");
  }
  void stall(std::chrono::microseconds duration) override {
    using Duration = std::chrono::microseconds;
    const cudaHostFn_t sleep = [](void* argument) {
      const std::unique_ptr<Duration> owned(static_cast<Duration*>(argument));
      std::this_thread::sleep_for(*owned);
    };
    check_cuda(cudaLaunchHostFunc(stream_, sleep, std::make_unique<Duration>(duration).release()),
               "stall a stream");
  }

 private:
  cudaStream_t stream_ = nullptr;
};

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(int index) : Device(STEPFUSE_BACKEND_CUDA, index), index_(index) {
    check_cuda(cudaSetDevice(index), "select the GPU");
  }

  [[nodiscard]] std::string name() const override { return properties().name; }
  [[nodiscard]] int capability() const override {
    const cudaDeviceProp gpu = properties();
    return 10 * gpu.major + gpu.minor;
  }
  [[nodiscard]] size_t available_bytes() const override {
    return std::max(gpu_memory().free, kDriverReserveBytes) - kDriverReserveBytes;
  }
  [[nodiscard]] size_t used_bytes() const override {
    const GpuMemory memory = gpu_memory();
    return memory.total - memory.free;
  }

  Allocation allocate(size_t bytes) override {
    void* memory = nullptr;
    check_cuda(cudaMalloc(&memory, bytes), "allocate " + byte_size_text(bytes) + " on the GPU");
    return {memory, [](void* allocated) { cudaFree(allocated); }};
  }
  Allocation allocate_pinned(size_t bytes) override {
    void* memory = nullptr;
    check_cuda(cudaMallocHost(&memory, bytes), "pin " + byte_size_text(bytes) + " on the host");
    return {memory, [](void* allocated) { cudaFreeHost(allocated); }};
  }
  std::unique_ptr<Stream> make_stream() override {
    return std::make_unique<CudaStream>(/*priority=*/0);
  }
  std::unique_ptr<Stream> make_urgent_stream() override {
    int least = 0;
    int greatest = 0;
    check_cuda(cudaDeviceGetStreamPriorityRange(&least, &greatest), "read stream priorities");
    return std::make_unique<CudaStream>(greatest);
  }
  std::unique_ptr<Event> make_event() override { return std::make_unique<CudaEvent>(); }

 private:
  [[nodiscard]] cudaDeviceProp properties() const {
    cudaDeviceProp gpu{};
    check_cuda(cudaGetDeviceProperties(&gpu, index_), "describe the GPU");
    return gpu;
  }

  int index_;
};

}  // namespace

std::optional<std::string> why_no_gpu() {
  int driver_version = 0;
  if (cudaDriverGetVersion(&driver_version) != cudaSuccess || driver_version == 0) {
    return "no NVIDIA driver is installed";
  }
  // Having no device is an error to this call.
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess) return cudaGetErrorString(status);
  return std::nullopt;
}

int gpu_count() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

std::unique_ptr<Device> open_gpu(int index) { return std::make_unique<CudaDevice>(index); }

}  // namespace trainer
