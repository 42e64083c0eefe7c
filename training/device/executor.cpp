#include "device/executor.h"

#include "device/trace.h"

namespace trainer {
namespace {

// Enough for the host, and so any stream that fails to wait, to run far ahead.
constexpr std::chrono::microseconds kDelay{500};

}  // namespace

template <>
WorkDetail detail_of(const stepfuse_matmul_args& args) {
  const Shape out(args.out.shape, args.out.shape + args.out.rank);
  const int64_t depth = args.a.shape[args.a.rank - (args.transpose_a != 0 ? 2 : 1)];
  return {.sizes = {out[out.size() - 2], out.back(), depth},
          .flops = 2 * static_cast<double>(element_count(out)) * static_cast<double>(depth)};
}

void Executor::upload(const void* source, const Tensor& destination) {
  enqueue("upload", 0, [&](const stepfuse_launch& /*launch*/) {
    stream_->copy(destination.data, source, destination.bytes());
  });
}

void Executor::enqueue(const char* name, size_t workspace_bytes, const Work& work,
                       const WorkDetail& detail) {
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
    const TraceRange range(name);
    work(launch);
  } catch (const Error& error) {
    fail("{} failed: {}", name, error.what());
  }
  if (profile_ == nullptr) return;
  profile_->add(detail.sizes.empty() ? name : formatted("{} {}", name, shape_text(detail.sizes)),
                detail.flops);
}

}  // namespace trainer
