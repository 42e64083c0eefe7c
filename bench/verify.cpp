#include "verify.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string>
#include <vector>

namespace bench {
namespace {

constexpr int64_t kMostCompared = int64_t{1} << 20;

// The last `count` elements.
std::vector<float> read_tail(const Workload& workload, const Workload::Tensor& tensor,
                             int64_t count, Machine& host) {
  const size_t bytes = count * stepfuse_dtype_size(tensor.view.dtype);
  const Memory stored = host.allocate(bytes);
  workload.machine().transfer(
      stored.get(), static_cast<const char*>(tensor.view.data) + tensor.bytes - bytes, bytes);
  // FP8 is compared by its codes, which neighbouring values have next to each other.
  if (stepfuse_dtype_size(tensor.view.dtype) == 1) {
    const auto* integers = static_cast<const int8_t*>(stored.get());
    return {integers, integers + count};
  }
  std::vector<float> values(count);
  auto args = BENCH_ARGS(copy);
  check(stepfuse_tensor_init(&args.x, stored.get(), tensor.view.dtype, 1, &count));
  check(stepfuse_tensor_init(&args.out, values.data(), STEPFUSE_DTYPE_F32, 1, &count));
  const stepfuse_launch launch = host.launch();
  check(stepfuse_copy(&launch, &args));
  return values;
}

// The relative L2 distance that two right answers can be apart, given the coarsest dtype involved.
double tolerance(const Workload& workload) {
  const bool rounds =
      std::any_of(workload.tensors().begin(), workload.tensors().end(),
                  [](const auto& tensor) { return stepfuse_dtype_size(tensor.view.dtype) == 2; });
  return rounds ? 0x1p-7 : 1e-4;
}

void compare(const Workload& measured, const Workload& reference, size_t index) {
  const Workload::Tensor& wanted = reference.tensors()[index];
  const auto elements = static_cast<int64_t>(wanted.bytes) / stepfuse_dtype_size(wanted.view.dtype);
  const int64_t count = std::min(elements, kMostCompared);
  const auto got = read_tail(measured, measured.tensors()[index], count, reference.machine());
  const auto want = read_tail(reference, wanted, count, reference.machine());
  double error = 0;
  double size = 0;
  for (int64_t i = 0; i < count; ++i) {
    error = std::hypot(error, got[i] - want[i]);
    size = std::hypot(size, want[i]);
  }
  if (error <= tolerance(reference) * size) return;  // which NaN is not
  throw std::runtime_error("tensor " + std::to_string(index) + " is wrong, by " +
                           std::to_string(error / size) + " in relative L2");
}

}  // namespace

void verify(const Workload& workload, const Work& call, const Case& of, Machine& host) {
  const int64_t rows = std::min(workload.rows(), of.checked_rows);
  Workload reference(host, rows, &workload);
  Workload sample(workload.machine(), rows, &workload);
  // Both copy their inputs before the full-size call can update them.
  of.build(reference)();
  of.build(sample)();
  call();
  for (size_t i = 0; i < workload.tensors().size(); ++i) {
    const Workload::Tensor& tensor = workload.tensors()[i];
    if (tensor.written) compare(tensor.by_row ? workload : sample, reference, i);
  }
}

}  // namespace bench
