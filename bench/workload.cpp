#include "workload.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <utility>

namespace bench {

Workload::Tensor& Workload::add(stepfuse_dtype dtype, Sizes sizes, bool written) {
  std::vector<int64_t> shape(sizes);
  const bool by_row = !shape.empty() && shape[0] == kRows;
  if (by_row) shape[0] = rows_;
  size_t bytes = stepfuse_dtype_size(dtype);
  for (const int64_t size : shape) bytes *= size;
  Tensor tensor{{}, machine_.allocate(bytes), bytes, by_row, written};
  check(stepfuse_tensor_init(&tensor.view, tensor.memory.get(), dtype,
                             static_cast<int32_t>(shape.size()), shape.data()));
  traffic_bytes_ += static_cast<double>(bytes);
  return tensors_.emplace_back(tensor);
}

void Workload::initialize(const Tensor& tensor, Distribution data) {
  if (source_ != nullptr) {
    const Tensor& whole = source_->tensors_.at(tensors_.size() - 1);
    const char* tail = static_cast<const char*>(whole.view.data) + whole.bytes - tensor.bytes;
    source_->machine_.transfer(tensor.view.data, tail, tensor.bytes);
  } else if (tensor.view.dtype == STEPFUSE_DTYPE_I64) {
    std::mt19937_64 random(tensors_.size());
    std::vector<int64_t> values(tensor.bytes / sizeof(int64_t));
    for (int64_t& value : values)
      value = std::lround(data.shift) + random() % std::lround(data.scale);
    machine_.transfer(tensor.view.data, values.data(), tensor.bytes);
  } else if (tensor.view.dtype == STEPFUSE_DTYPE_I8) {
    std::vector<uint64_t> words(tensor.bytes / sizeof(uint64_t) + 1);
    std::generate(words.begin(), words.end(), std::mt19937_64(tensors_.size()));
    machine_.transfer(tensor.view.data, words.data(), tensor.bytes);
  } else {
    auto args = BENCH_ARGS(fill);
    args.out = tensor.view;
    args.distribution = data.kind;
    args.shift = data.shift;
    args.scale = data.scale;
    args.seed = tensors_.size();
    const stepfuse_launch launch = machine_.launch();
    check(stepfuse_fill(&launch, &args));
  }
}

stepfuse_tensor Workload::input(stepfuse_dtype dtype, Sizes sizes, Distribution data) {
  const Tensor& tensor = add(dtype, sizes, false);
  initialize(tensor, data);
  return tensor.view;
}

stepfuse_tensor Workload::output(stepfuse_dtype dtype, Sizes sizes) {
  const Tensor& tensor = add(dtype, sizes, true);
  // Reused memory could hold an earlier case's right answer.
  auto args = BENCH_ARGS(fill);
  args.out = tensor.view;
  if (stepfuse_dtype_size(dtype) == 1) {
    args.out.dtype = STEPFUSE_DTYPE_U8;
    args.shift = 0x80;
  } else {
    args.shift = std::nan("");
  }
  const stepfuse_launch launch = machine_.launch();
  check(stepfuse_fill(&launch, &args));
  return tensor.view;
}

stepfuse_tensor Workload::updated(stepfuse_dtype dtype, Sizes sizes, Distribution data) {
  const Tensor& tensor = add(dtype, sizes, true);
  initialize(tensor, data);
  traffic_bytes_ += static_cast<double>(tensor.bytes);
  return tensor.view;
}

stepfuse_launch Workload::launch_with(uint64_t workspace_bytes) {
  stepfuse_launch launch = machine_.launch();
  if (workspace_bytes == 0) return launch;
  launch.workspace = workspaces_.emplace_back(machine_.allocate(workspace_bytes)).get();
  launch.workspace_bytes = workspace_bytes;
  workspace_bytes_ = std::max(workspace_bytes_, workspace_bytes);
  return launch;
}

Work in_order(std::vector<Work> calls) {
  return [calls = std::move(calls)] {
    for (const Work& call : calls) call();
  };
}

}  // namespace bench
