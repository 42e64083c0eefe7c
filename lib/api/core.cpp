// The functions of stepfuse/core.h.
#include <stepfuse/core.h>

#include <algorithm>
#include <array>
#include <limits>
#include <memory>

#include "api/entry.h"

#if STEPFUSE_WITH_CUDA
#include "gemm/cublaslt.h"
#endif

namespace {

constexpr stepfuse_context_options kDefaultOptions{0, STEPFUSE_BACKEND_CPU, 0, 0};

stepfuse_context open_gpu([[maybe_unused]] int number, [[maybe_unused]] bool portable_kernels) {
#if STEPFUSE_WITH_CUDA
  namespace cuda = stepfuse::cuda;
  const auto device = std::make_shared<const cuda::Device>(number, portable_kernels);
  const cuda::CurrentDevice current(number);  // a cuBLASLt handle belongs to the current device
  return {stepfuse::Backend::kCuda, device, std::make_shared<cuda::GemmLibrary>()};
#else
  stepfuse::unsupported(stepfuse::Fault::kValue, "backend",
                        " is CUDA, but this library was built without CUDA");
#endif
}

}  // namespace

const char* stepfuse_status_name(stepfuse_status status) {
  constexpr std::array kNames{"STEPFUSE_OK", "STEPFUSE_INVALID_ARGUMENT", "STEPFUSE_UNSUPPORTED",
                              "STEPFUSE_WORKSPACE_TOO_SMALL", "STEPFUSE_BACKEND_FAILURE"};
  const auto index = static_cast<size_t>(status);
  return index < kNames.size() ? kNames[index] : "unknown status";
}

int32_t stepfuse_version() {
  return STEPFUSE_VERSION_MAJOR * 10000 + STEPFUSE_VERSION_MINOR * 100 + STEPFUSE_VERSION_PATCH;
}

int32_t stepfuse_abi_major() { return STEPFUSE_ABI_MAJOR; }

int32_t stepfuse_dtype_size(stepfuse_dtype dtype) {
  return stepfuse::size_of(static_cast<stepfuse::DType>(dtype));
}

stepfuse_status stepfuse_tensor_init(stepfuse_tensor* tensor, void* data, stepfuse_dtype dtype,
                                     int32_t rank, const int64_t* shape) {
  return stepfuse::guarded(__func__, [&] {
    if (tensor == nullptr) stepfuse::fail(STEPFUSE_INVALID_ARGUMENT, "tensor is null");
    stepfuse::integer("rank", rank, 0, STEPFUSE_MAX_RANK);
    if (rank > 0 && shape == nullptr) stepfuse::fail(STEPFUSE_INVALID_ARGUMENT, "shape is null");
    stepfuse_tensor view{data, dtype, rank, {}, {}, {}};
    std::copy_n(shape, rank, view.shape);
    stepfuse::Tensor("tensor", view).required();
    int64_t stride = 1;
    for (int dim = rank - 1; dim >= 0; --dim) {
      view.strides[dim] = stride;
      stride *= std::max<int64_t>(view.shape[dim], 1);
    }
    *tensor = view;
  });
}

int32_t stepfuse_has_backend(stepfuse_backend backend) {
  return static_cast<int32_t>(backend == STEPFUSE_BACKEND_CPU ||
                              (STEPFUSE_WITH_CUDA != 0 && backend == STEPFUSE_BACKEND_CUDA));
}

stepfuse_status stepfuse_context_options_init(stepfuse_context_options* options, size_t size) {
  return stepfuse::init_entry(__func__, options, size, kDefaultOptions);
}

stepfuse_status stepfuse_context_create(const stepfuse_context_options* options,
                                        stepfuse_context** context) {
  return stepfuse::guarded(__func__, [&] {
    if (context == nullptr) stepfuse::fail(STEPFUSE_INVALID_ARGUMENT, "context is null");
    *context = nullptr;
    const auto known = stepfuse::read_struct("options", options, kDefaultOptions);
    const auto backend = stepfuse::read_backend(known.backend);
    const bool on_gpu = backend == stepfuse::Backend::kCuda;
    const auto number = static_cast<int>(
        stepfuse::integer("device", known.device, 0, on_gpu ? std::numeric_limits<int>::max() : 0));
    const bool portable = stepfuse::flag("portable_kernels", known.portable_kernels);
    *context =
        new stepfuse_context(on_gpu ? open_gpu(number, portable) : stepfuse_context{backend});
  });
}

void stepfuse_context_destroy(stepfuse_context* context) { delete context; }

stepfuse_status stepfuse_launch_init(stepfuse_launch* launch, size_t size) {
  return stepfuse::init_entry(__func__, launch, size, stepfuse_launch{});
}
