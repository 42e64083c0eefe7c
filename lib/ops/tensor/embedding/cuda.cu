#include <algorithm>
#include <cub/device/device_merge_sort.cuh>

#include "cuda/launch.cuh"
#include "cuda/packet.cuh"
#include "ops/tensor/embedding/op.h"

namespace stepfuse {
namespace {

constexpr int kThreads = 128;
constexpr int64_t kMaxColumnBlocks = 1024;

struct Less {
  __device__ bool operator()(uint64_t a, uint64_t b) const { return a < b; }
};

// Most runs are short, so the search gallops before it bisects.
__device__ int64_t run_end(const EmbeddingBackward& op, const uint64_t* sorted, int64_t first) {
  const int64_t id = op.id_of(sorted[first]);
  const auto in_run = [&](int64_t place) {
    return place < op.tokens && op.id_of(sorted[place]) == id;
  };
  int64_t last = first;
  int64_t step = 1;
  for (; in_run(last + step); step *= 2) last += step;
  for (step /= 2; step > 0; step /= 2) last += in_run(last + step) ? step : 0;
  return last + 1;
}

// blockIdx.x is a place in the sorted keys; the block where a run starts sums it.
template <int kCount>
__global__ void __launch_bounds__(kThreads)
    sum_runs_kernel(const __grid_constant__ EmbeddingBackward op, const uint64_t* sorted) {
  cuda::await_earlier_kernels();
  using Access = cuda::AnyPacket<kCount>;
  const int64_t first = blockIdx.x;
  if (!op.starts_run(sorted, first)) return;
  const int64_t end = run_end(op, sorted, first);
  for (int64_t column = (blockIdx.y * kThreads + threadIdx.x) * kCount; column < op.width;
       column += gridDim.y * kThreads * kCount) {
    // A run can be as long as the batch, too long for a serial fp32 sum.
    std::array<double, kCount> sums{};
    const auto add = [&](const Values& from) {
      const auto values = Access::load_floats(from.from(column));
      cuda::unrolled<kCount>([&](int i) { sums[i] += values[i]; });
    };
#pragma unroll 4
    for (int64_t place = first; place < end; ++place) add(op.dy[op.token_of(sorted[place])]);
    const Values out = op.dweight[op.id_of(sorted[first])];
    if (op.accumulate) add(out);
    Access::store_floats(out.from(column), cuda::generate<kCount>(
                                               [&](int i) { return static_cast<float>(sums[i]); }));
  }
}

}  // namespace

void run(CudaCall call, const EmbeddingBackward& op) {
  if (!op.dweight || op.width == 0) return;
  if (!op.accumulate) run(call, MoveRows::fill(op.dweight, op.vocab, op.width, 0));
  if (op.tokens == 0) return;

  uint64_t* keys = call.workspace.take<uint64_t>(op.tokens);
  cuda::for_each_index(call, op.tokens,
                       [op, keys] __device__(int64_t token) { keys[token] = op.sort_key(token); });
  size_t sort_bytes = call.workspace.left();
  void* sort_scratch = call.workspace.take<char>(static_cast<int64_t>(sort_bytes));
  cuda::check(cub::DeviceMergeSort::SortKeys(sort_scratch, sort_bytes, keys,
                                             static_cast<int>(op.tokens), Less{}, call.stream),
              "sorting ids");

  const int lanes = cuda::any_packet_lanes(op.width, {op.dy, op.dweight});
  const dim3 grid(op.tokens, std::min(ceil_div(op.width, kThreads * lanes), kMaxColumnBlocks));
  cuda::dispatch_lanes(lanes, [&]<int kCount>(std::integral_constant<int, kCount>) {
    cuda::launch(call, sum_runs_kernel<kCount>, {grid, kThreads}, op, keys);
  });
}

}  // namespace stepfuse
