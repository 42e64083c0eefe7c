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

// Where a thread's elements lie, in a matrix and in the tile. They are evenly spaced.
template <int kRanks>
class Elements {
 public:
  __device__ __forceinline__ Elements(const Thin& matrix, int first_rank, int first) {
    constexpr int kPositions = kElements / kRanks;
    const bool along_positions = matrix.values.stride == 1;
    const int rank = along_positions ? threadIdx.x / kPositions : threadIdx.x % kRanks;
    const int position = along_positions ? threadIdx.x % kPositions : threadIdx.x / kRanks;
    const int rank_step = along_positions ? kThreads / kPositions : 0;
    position_step_ = along_positions ? 0 : kThreads / kRanks;
    position_ = first + position;
    in_tile_ = rank * pitch_of(kRanks) + position;
    tile_step_ = rank_step * pitch_of(kRanks) + position_step_;
    offset_ = matrix.offset(first_rank + rank, position_);
    step_ = rank_step * matrix.rank_stride + position_step_ * matrix.values.stride;
    const int ranks_left = static_cast<int>(matrix.ranks) - first_rank - rank;
    const auto within = static_cast<unsigned>(position_ - matrix.span.begin);
    const auto size = static_cast<unsigned>(matrix.span.size());
    unrolled<kEach>([&](int i) {
      inside_[i] = i * rank_step < ranks_left && within + i * position_step_ < size;
    });
  }

  __device__ __forceinline__ bool inside(int i) const { return inside_[i]; }
  __device__ __forceinline__ int position(int i) const { return position_ + i * position_step_; }
  __device__ __forceinline__ int in_tile(int i) const { return in_tile_ + i * tile_step_; }

  template <class T>
  __device__ __forceinline__ T& at(void* matrix, int i) const {
    return (static_cast<T*>(matrix) + offset_)[i * step_];
  }

  // Zeros for those that lie outside.
  template <class T>
  __device__ __forceinline__ cuda::Floats<kEach> load(void* matrix) const {
    std::array<T, kEach> loaded{};
    unrolled<kEach>([&](int i) {
      if (inside(i)) loaded[i] = at<T>(matrix, i);
    });
    return generate<kEach>([&](int i) { return widen(loaded[i]); });
  }

 private:
  int64_t offset_;
  int64_t step_;
  int position_;
  int position_step_;
  int in_tile_;
  int tile_step_;
  bool inside_[kEach];
};

template <class Body>
__device__ __forceinline__ void with_type_of(const Thin& matrix, const Body& body) {
  if (matrix.values.dtype == DType::kF32) return body(float{});
  if (matrix.values.dtype == DType::kBF16) return body(BF16{});
  body(F16{});
}

template <int kRanks>
__device__ __forceinline__ cuda::Floats<kEach> sum_parts(const Repack& job,
                                                         const Elements<kRanks>& from) {
  if (!job.from.values) return generate<kEach>([&](int i) { return from.inside(i) ? 1.0F : 0.0F; });
  cuda::Floats<kEach> sums{};
  if (job.parts == 1) {
    with_type_of(job.from, [&]<class T>(T) { sums = from.template load<T>(job.from.values.data); });
    return sums;
  }
#pragma unroll 1
  for (int first = 0; first < job.parts; first += kPartsAtOnce) {
    std::array<cuda::Floats<kEach>, kPartsAtOnce> terms{};
    unrolled<kPartsAtOnce>([&](int j) {
      if (first + j < job.parts)
        terms[j] =
            from.template load<float>(&job.from.flat().at<float>((first + j) * job.part_stride));
    });
    unrolled<kPartsAtOnce * kEach>([&](int i) { sums[i % kEach] += terms[i / kEach][i % kEach]; });
  }
  return sums;
}

template <bool kRotates>
__device__ __forceinline__ void move_tile(const Repack& job, int down, int across, float* tile) {
  constexpr int kRanks = ranks_in_tile(kRotates);
  const int first = job.to.span.whole_runs().begin + across * (kElements / kRanks);
  const Elements<kRanks> from(job.from, down * kRanks, first);
  cuda::await_earlier_kernels();

  std::array<cuda::Floats<kEach>, 2> factors;
  unrolled<2>([&](int j) {
    factors[j] = generate<kEach>([](int) { return 1.0F; });
    if (const Values& given = job.position_factors[j]) {
      unrolled<kEach>([&](int i) {
        if (from.inside(i)) factors[j][i] = given.at<float>(from.position(i));
      });
    }
  });
  const cuda::Floats<kEach> sums = sum_parts(job, from);
  unrolled<kEach>(
      [&](int i) { tile[from.in_tile(i)] = sums[i] * factors[0][i] * factors[1][i] * job.factor; });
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

  const Elements<kRanks> to(job.to, down * kRanks, first);
  with_type_of(job.to, [&]<class T>(T) {
    void* const matrix = job.to.values.data;
    const auto earlier = job.accumulate ? to.template load<T>(matrix) : cuda::Floats<kEach>{};
    unrolled<kEach>([&](int i) {
      if (to.inside(i)) to.template at<T>(matrix, i) = narrow<T>(earlier[i] + tile[to.in_tile(i)]);
    });
  });
}

__global__ void __launch_bounds__(kThreads, 5)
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
