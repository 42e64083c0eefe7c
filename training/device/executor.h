#pragma once

#include <functional>

#include "device/arena.h"
#include "device/device.h"
#include "device/operators.h"
#include "device/profile.h"

namespace trainer {

// How a profile tells one call of an operator from another.
struct WorkDetail {
  Shape sizes{};
  double flops = 0;
};

// Of an m by k matrix and a k by n one.
inline WorkDetail product_detail(int64_t m, int64_t n, int64_t k) {
  return {.sizes = {m, n, k}, .flops = 2 * static_cast<double>(element_count({m, n, k}))};
}

template <class Args>
WorkDetail detail_of(const Args& /*args*/) {
  return {};
}
template <>
WorkDetail detail_of(const stepfuse_matmul_args& args);

// Queues a step's work on one stream and gives each piece its workspace. A dry executor queues
// nothing, so the same code that trains can be run to record its use of memory.
class Executor : Immovable {
 public:
  using Work = std::function<void(const stepfuse_launch&)>;

  // Dry.
  Executor(stepfuse_backend backend, Arena& arena) : backend_(backend), arena_(arena) {}
  Executor(stepfuse_backend backend, Arena& arena, const Device& device, Stream& stream)
      : backend_(backend), arena_(arena), context_(device.context()), stream_(&stream) {}

  [[nodiscard]] Arena& arena() const { return arena_; }
  // A dry executor has none.
  [[nodiscard]] Stream& stream() const { return *stream_; }

  // For debugging: from here on, stalls the stream before each piece of work.
  void delay_work() { delayed_ = true; }

  // Adds later work to this profile, or with null, to none.
  void profile_into(Profile* profile) { profile_ = profile; }

  // A `share` of 1 is the workspace that a library operator prefers, and 0 the least that it needs.
  template <class Args>
  [[nodiscard]] size_t workspace_bytes(const Args& args, double share = 1) const {
    stepfuse_workspace_size size{};
    check(Operator<Args>::kWorkspace(backend_, &args, &size));
    const auto optional_bytes = static_cast<double>(size.preferred_bytes - size.least_bytes);
    return size.least_bytes + static_cast<size_t>(share * optional_bytes);
  }

  template <class Args>
  void run(const Args& args) {
    run_within(workspace_bytes(args), args);
  }

  template <class Args>
  void run_within(size_t workspace_bytes, const Args& args) {
    enqueue(
        Operator<Args>::kName, workspace_bytes,
        [&](const stepfuse_launch& launch) { check(Operator<Args>::kRun(&launch, &args)); },
        detail_of(args));
  }

  // Copies bytes into a dense tensor. Pinned memory must stay as it is until that is done.
  void upload(const void* source, const Tensor& destination);

  // Everything that the step does on the device passes through here.
  void enqueue(const char* name, size_t workspace_bytes, const Work& work,
               const WorkDetail& detail = {});

 private:
  stepfuse_backend backend_;
  Arena& arena_;
  stepfuse_context* context_ = nullptr;
  Stream* stream_ = nullptr;
  Profile* profile_ = nullptr;
  bool delayed_ = false;
};

}  // namespace trainer
