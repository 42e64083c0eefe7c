#include "support/device.h"

#include <bit>
#include <stdexcept>

namespace stepfuse::test {
namespace {

// Thousands of small cases would otherwise spend most of their time in cudaMalloc and cudaFree.
constexpr int64_t kLargestPooledBytes = int64_t{128} << 20;

stepfuse_backend AbiBackend(Backend backend) {
  return backend == Backend::kCpu ? STEPFUSE_BACKEND_CPU : STEPFUSE_BACKEND_CUDA;
}

std::shared_ptr<stepfuse_context> MakeContext(Backend backend) {
  stepfuse_context_options options;
  stepfuse_context_options_init(&options, sizeof options);
  options.backend = AbiBackend(backend);
  options.portable_kernels = backend == Backend::kCudaPortable;
  stepfuse_context* context = nullptr;
  if (stepfuse_context_create(&options, &context) != STEPFUSE_OK) {
    throw std::runtime_error(stepfuse_last_error());
  }
  return {context, stepfuse_context_destroy};
}

std::unique_ptr<Stream> MakeStream([[maybe_unused]] Backend backend) {
#ifdef STEPFUSE_CUDA
  if (backend != Backend::kCpu) return MakeCudaStream();
#endif
  return MakeHostStream();
}

}  // namespace

const char* NameOf(Backend backend) {
  static constexpr const char* kNames[] = {"cpu", "cuda", "cuda_portable"};
  return kNames[static_cast<int>(backend)];
}

void PrintTo(Backend backend, std::ostream* out) { *out << NameOf(backend); }

// Each is made on first use, so it is destroyed before the CUDA runtime that it started.
Device& Device::Shared(Backend backend) {
  if (backend == Backend::kCuda) {
    static Device cuda(backend, MakeContext(backend));
    return cuda;
  }
  if (backend == Backend::kCudaPortable) {
    static Device portable(backend, MakeContext(backend));
    return portable;
  }
  static Device cpu(backend, MakeContext(backend));
  return cpu;
}

Device::Device(Backend backend, std::shared_ptr<stepfuse_context> context)
    : backend_(backend), context_(std::move(context)), stream_(MakeStream(backend)) {}

Device::~Device() {
  for (const auto& [bytes, address] : idle_blocks_) stream_->Free(address);
}

stepfuse_backend Device::abi_backend() const { return AbiBackend(backend_); }

stepfuse_launch Device::Launch() {
  stepfuse_launch launch;
  stepfuse_launch_init(&launch, sizeof launch);
  launch.context = context_.get();
  launch.stream = stream_->Handle();
  return launch;
}

Block Device::Allocate(int64_t bytes) {
  if (bytes > kLargestPooledBytes) {
    return {stream_->Allocate(bytes), [this](std::byte* address) { stream_->Free(address); }};
  }
  const int64_t size = std::bit_ceil(static_cast<uint64_t>(bytes));
  const auto idle = idle_blocks_.extract(size);
  return {idle ? idle.mapped() : stream_->Allocate(size),
          [this, size](std::byte* address) { idle_blocks_.emplace(size, address); }};
}

}  // namespace stepfuse::test
