#include "timing.h"

#include <algorithm>

namespace bench {
namespace {

constexpr double kBatchSeconds = 2e-3;
// Few enough launches that the stream's queue never fills and blocks the host.
constexpr double kMostCalls = 100;

}  // namespace

double Samples::median() const {
  std::vector<double> sorted = seconds_;
  std::sort(sorted.begin(), sorted.end());
  return sorted[sorted.size() / 2];
}

double Samples::spread() const {
  const auto [fastest, slowest] = std::minmax_element(seconds_.begin(), seconds_.end());
  return (*slowest - *fastest) / median();
}

CaseTimer::CaseTimer(Machine& machine, const Case& of, const Builder& build)
    : machine_(machine), host_time_(of.group == kHost) {
  for (int i = 0; i < of.copies; ++i)
    calls_.push_back(build(workloads_.emplace_back(machine, of.rows)));
}

void CaseTimer::call_next() { calls_[next_++ % calls_.size()](); }

double CaseTimer::sample() {
  if (batch_ == 0) {
    call_next();  // loads the kernel and picks GEMM algorithms
    const double once = machine_.seconds([&] { call_next(); });
    batch_ = static_cast<int>(std::clamp(kBatchSeconds / once, 1.0, kMostCalls));
  }
  const Work batch = [&] {
    for (int i = 0; i < batch_; ++i) call_next();
  };
  if (host_time_) {
    machine_.seconds([] {});  // empties the queue
    return host_seconds(batch) / batch_;
  }
  // Keeps a GPU busy while the timed calls are being enqueued.
  if (machine_.backend() == STEPFUSE_BACKEND_CUDA) call_next();
  return machine_.seconds(batch) / batch_;
}

}  // namespace bench
