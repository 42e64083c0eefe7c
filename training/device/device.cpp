#include "device/device.h"

#include "common/error.h"

namespace trainer {

Device::Device(stepfuse_backend backend, int index)
    : backend_(backend), index_(index), context_(make_context(/*portable_kernels=*/false)) {}

Context Device::make_context(bool portable_kernels) const {
  stepfuse_context_options options;
  check(stepfuse_context_options_init(&options, sizeof options));
  options.backend = backend_;
  options.device = index_;
  options.portable_kernels = portable_kernels;
  stepfuse_context* created = nullptr;
  check(stepfuse_context_create(&options, &created));
  return {created, stepfuse_context_destroy};
}

}  // namespace trainer
