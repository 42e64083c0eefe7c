// Takes the place of cuda_device.cpp in a build without CUDA.
#include "common/error.h"
#include "device/device.h"

namespace trainer {

std::optional<std::string> why_no_gpu() { return "this build has no CUDA support"; }

int gpu_count() { return 0; }

std::unique_ptr<Device> open_gpu(int index) {
  fail("cannot open GPU {}: {}", index, *why_no_gpu());
}

}  // namespace trainer
