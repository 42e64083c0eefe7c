#include "device/device.h"

#include "common/error.h"

namespace trainer {

Device::Device(stepfuse_backend backend, int index) : context_(nullptr, stepfuse_context_destroy) {
  stepfuse_context_options options;
  check(stepfuse_context_options_init(&options, sizeof options));
  options.backend = backend;
  options.device = index;
  stepfuse_context* created = nullptr;
  check(stepfuse_context_create(&options, &created));
  context_.reset(created);
}

}  // namespace trainer
