// A GPU as a context holds it. Free of CUDA's headers, for the entry points' sake.
#pragma once

namespace stepfuse::cuda {

struct DeviceLimits {
  int multiprocessors = 0;
  int max_shared_bytes = 0;  // for one block
  // Hopper's features, unless portable kernels were asked for.
  int max_cluster_blocks = 1;
  bool overlaps_launches = false;
  bool has_warpgroup_products = false;  // wgmma, which later GPUs lack
  bool multiplies_fp8 = false;
};

class Device {
 public:
  // Throws, with the reason, if the GPU cannot be used.
  Device(int number, bool portable_kernels);

  int number() const { return number_; }
  const DeviceLimits& limits() const { return limits_; }

 private:
  int number_;
  DeviceLimits limits_;
};

// Makes a device current, then gives the thread back the driver context that it had, or none.
// Going back with cudaSetDevice would start a context on a GPU that the caller never used.
class CurrentDevice {
 public:
  explicit CurrentDevice(int number);
  ~CurrentDevice();
  CurrentDevice(const CurrentDevice&) = delete;
  CurrentDevice& operator=(const CurrentDevice&) = delete;

 private:
  void* previous_context_ = nullptr;
  bool switched_ = false;
};

}  // namespace stepfuse::cuda
