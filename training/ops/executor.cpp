#include "ops/executor.h"

namespace trainer {
namespace {

// Enough for the host, and so any stream that fails to wait, to run far ahead.
constexpr std::chrono::microseconds kDelay{500};

}  // namespace

void Executor::upload(const void* source, const Tensor& destination) {
  enqueue("upload", 0, [&](const stepfuse_launch& /*launch*/) {
    stream_->copy(destination.data, source, destination.bytes());
  });
}

void Executor::enqueue(const char* name, size_t workspace_bytes, const Work& work) {
  Buffer workspace;
  if (workspace_bytes > 0)
    workspace = arena_.allocate(kU8, {static_cast<int64_t>(workspace_bytes)});
  if (stream_ == nullptr) return;
  if (delayed_) stream_->stall(kDelay);

  stepfuse_launch launch;
  check(stepfuse_launch_init(&launch, sizeof launch));
  launch.context = context_;
  launch.stream = stream_->handle();
  launch.workspace = workspace.data;
  launch.workspace_bytes = workspace_bytes;
  try {
    work(launch);
  } catch (const Error& error) {
    fail("{} failed: {}", name, error.what());
  }
}

}  // namespace trainer
