// A block moves a tile of 1,024 elements through shared memory, so that it can both read and write
// along whichever axis is adjacent. The jobs are so small that their time is latency: a thread
// starts all of its loads before it waits for one.
#include "cuda/launch.cuh"
#include "cuda/packet.cuh"
#include "ops/lora/repack.h"

namespace stepfuse {
namespace {

using cuda::generate;
using cuda::unrolled;

constexpr int kThreads = 256;
constexpr int kEach = 4;  // elements for a thread, which is one step of the rotation
constexpr int kElements = kThreads * kEach;
constexpr int kPartsAtOnce = 4;

// A tile that is rotated must hold whole runs. Otherwise it holds whole rows of an update.
constexpr int ranks_in_tile(bool rotates) { return rotates ? kElements / kRotatedRun : 16; }

// Padded, so that a warp finds its elements in different banks along either axis.
constexpr int pitch_of(int ranks) { return (kElements + cuda::kWarp) / ranks; }

struct Grid {
  std::array<unsigned, Repacks::kMost> first_blocks;  // of each job
  std::array<unsigned, Repacks::kMost> across;        // its tiles along the positions
};

// Where a thread's elements lie, in a matrix and in the tile.
struct Elements {
  std::array<int64_t, kEach> offsets;
  std::array<bool, kEach> inside;
  std::array<int, kEach> positions;
  std::array<int, kEach> in_tile;
};

template <int kRanks>
__device__ __forceinline__ Elements elements_of(const Thin& matrix, int first_rank, int first) {
  constexpr int kPositions = kElements / kRanks;
  Elements elements;
  unrolled<kEach>([&](int i) {
    const unsigned index = i * kThreads + threadIdx.x;
    const int rank = matrix.values.stride == 1 ? index / kPositions : index % kRanks;
    const int position = matrix.values.stride == 1 ? index % kPositions : index / kRanks;
    elements.offsets[i] = matrix.offset(first_rank + rank, first + position);
    elements.inside[i] = matrix.has(first_rank + rank, first + position);
    elements.positions[i] = first + position;
    elements.in_tile[i] = rank * pitch_of(kRanks) + position;
  });
  return elements;
}

// Zeros for those that lie outside, and for all unless they are wanted.
template <class T>
__device__ __forceinline__ cuda::Floats<kEach> load(const Thin& matrix, const Elements& elements,
                                                    int64_t shift, bool wanted) {
  std::array<T, kEach> loaded{};
  unrolled<kEach>([&](int i) {
    if (wanted && elements.inside[i]) loaded[i] = matrix.flat().at<T>(elements.offsets[i] + shift);
  });
  return generate<kEach>([&](int i) { return widen(loaded[i]); });
}

template <class Body>
__device__ __forceinline__ void with_type_of(const Thin& matrix, const Body& body) {
  if (matrix.values.dtype == DType::kF32) return body(float{});
  if (matrix.values.dtype == DType::kBF16) return body(BF16{});
  body(F16{});
}

template <bool kRotates>
__device__ __forceinline__ void move_tile(const Repack& job, int down, int across, float* tile) {
  constexpr int kRanks = ranks_in_tile(kRotates);
  const int first = job.to.span.whole_runs().begin + across * (kElements / kRanks);
  const Elements from = elements_of<kRanks>(job.from, down * kRanks, first);
  const Elements to = elements_of<kRanks>(job.to, down * kRanks, first);
  cuda::await_earlier_kernels();

  std::array<cuda::Floats<kEach>, 2> factors;
  unrolled<2 * kEach>([&](int i) {
    const Values& values = job.position_factors[i / kEach];
    const bool given = values && from.inside[i % kEach];
    factors[i / kEach][i % kEach] = given ? values.at<float>(from.positions[i % kEach]) : 1;
  });
  auto sums = generate<kEach>([&](int i) { return !job.from.values && from.inside[i] ? 1 : 0; });
  with_type_of(job.from, [&]<class T>(T) {
    for (int part = 0; job.from.values && part < job.parts; part += kPartsAtOnce) {
      std::array<cuda::Floats<kEach>, kPartsAtOnce> terms;
      unrolled<kPartsAtOnce>([&](int j) {
        terms[j] = load<T>(job.from, from, (part + j) * job.part_stride, part + j < job.parts);
      });
      unrolled<kPartsAtOnce * kEach>(
          [&](int i) { sums[i % kEach] += terms[i / kEach][i % kEach]; });
    }
  });
  unrolled<kEach>(
      [&](int i) { tile[from.in_tile[i]] = sums[i] * factors[0][i] * factors[1][i] * job.factor; });
  __syncthreads();

  if constexpr (kRotates) {
    constexpr int kSteps = kRotatedRun / kEach;
    float* const run = tile + threadIdx.x / kSteps * pitch_of(kRanks);
    const int step = threadIdx.x % kSteps;
    unrolled<4>([&](int stage) {
      const int stride = 1 << 2 * stage;
      float* const v = run + step / stride * kEach * stride + step % stride;
      rotate_four(v[0], v[stride], v[2 * stride], v[3 * stride]);
      __syncthreads();
    });
  }

  with_type_of(job.to, [&]<class T>(T) {
    const auto earlier = load<T>(job.to, to, 0, job.accumulate);
    unrolled<kEach>([&](int i) {
      if (to.inside[i])
        job.to.flat().at<T>(to.offsets[i]) = narrow<T>(earlier[i] + tile[to.in_tile[i]]);
    });
  });
}

__global__ void __launch_bounds__(kThreads, 3)
    repack_kernel(const __grid_constant__ Repacks repacks, const __grid_constant__ Grid grid) {
  __shared__ float tile[kElements + cuda::kWarp];
  cuda::admit_next_kernel();
  int which = 0;
  unrolled<Repacks::kMost - 1>([&](int i) { which += blockIdx.x >= grid.first_blocks[i + 1]; });
  const unsigned block = blockIdx.x - grid.first_blocks[which];
  const int down = block / grid.across[which];
  const int across = block % grid.across[which];
  const Repack& job = repacks.jobs[which];
  job.rotates ? move_tile<true>(job, down, across, tile)
              : move_tile<false>(job, down, across, tile);
}

}  // namespace

void run(CudaCall call, const Repacks& repacks) {
  Grid grid{};
  int64_t blocks = 0;
  for (int i = 0; i < Repacks::kMost; ++i) {
    const Repack& job = repacks.jobs[i];
    const int ranks = ranks_in_tile(job.rotates);
    grid.first_blocks[i] = blocks;
    grid.across[i] = job.to.span.whole_runs().size() * ranks / kElements;
    blocks += grid.across[i] * ceil_div(job.to.ranks, ranks);
  }
  if (blocks > 0)
    cuda::launch(call, repack_kernel, {static_cast<unsigned>(blocks), kThreads}, repacks, grid);
}

}  // namespace stepfuse
