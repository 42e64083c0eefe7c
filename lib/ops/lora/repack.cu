// A block moves 16 ranks of one run through shared memory, so that it can both read and write
// along whichever axis is adjacent in memory.
#include "cuda/launch.cuh"
#include "cuda/packet.cuh"
#include "ops/lora/repack.h"

namespace stepfuse {
namespace {

constexpr int kRanks = 16;
constexpr int kEach = 4;  // elements for a thread, which is one step of the rotation
constexpr int kThreads = kRanks * kRotatedRun / kEach;

STEPFUSE_HOST_DEVICE int64_t runs_of(const Repack& job) {
  return job.to.span.whole_runs().size() / kRotatedRun;
}

STEPFUSE_HOST_DEVICE int64_t blocks_of(const Repack& job) {
  return runs_of(job) * ceil_div(job.to.ranks, kRanks);
}

// The rank and position, within the tile, of the thread's i-th element.
__device__ __forceinline__ int2 element(const Thin& matrix, int i) {
  const int index = i * kThreads + threadIdx.x;
  return matrix.values.stride == 1 ? int2{index / kRotatedRun, index % kRotatedRun}
                                   : int2{index % kRanks, index / kRanks};
}

__global__ void __launch_bounds__(kThreads) repack_kernel(const __grid_constant__ Repacks repacks) {
  __shared__ float tile[kRanks][kRotatedRun + 2];
  int which = 0;
  unsigned block = blockIdx.x;
  while (block >= blocks_of(repacks.jobs[which])) block -= blocks_of(repacks.jobs[which++]);
  const Repack& job = repacks.jobs[which];
  const auto runs = static_cast<unsigned>(runs_of(job));
  const int first_rank = block / runs * kRanks;
  const int64_t first = job.to.span.whole_runs().begin + int64_t{block % runs} * kRotatedRun;
  cuda::admit_next_kernel();
  cuda::await_earlier_kernels();

  const auto values = cuda::generate<kEach>([&](int i) {
    const auto [rank, position] = element(job.from, i);
    return job.read(first_rank + rank, first + position);
  });
  cuda::unrolled<kEach>([&](int i) {
    const auto [rank, position] = element(job.from, i);
    tile[rank][position] = values[i];
  });
  __syncthreads();
  if (job.rotates) {
    constexpr int kSteps = kRotatedRun / kEach;
    const int step = threadIdx.x % kSteps;
    cuda::unrolled<4>([&](int stage) {
      const int stride = 1 << 2 * stage;
      float* const v = &tile[threadIdx.x / kSteps][step / stride * kEach * stride + step % stride];
      rotate_four(v[0], v[stride], v[2 * stride], v[3 * stride]);
      __syncthreads();
    });
  }
  cuda::unrolled<kEach>([&](int i) {
    const auto [rank, position] = element(job.to, i);
    job.write(first_rank + rank, first + position, tile[rank][position]);
  });
}

}  // namespace

void run(CudaCall call, const Repacks& repacks) {
  int64_t blocks = 0;
  for (int i = 0; i < repacks.count; ++i) blocks += blocks_of(repacks.jobs[i]);
  if (blocks == 0) return;
  cuda::launch(call, repack_kernel, {static_cast<unsigned>(blocks), kThreads}, repacks);
}

}  // namespace stepfuse
