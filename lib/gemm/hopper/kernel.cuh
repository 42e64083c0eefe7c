// Matrix products on Hopper's warpgroup instructions. This folder is compiled for sm_90a alone.
//
// A cluster of two blocks makes a tile of 256 by 256 results, and each block loads half of b for
// both. In a block, one thread feeds a ring of stages and two warpgroups multiply. Clusters claim
// tiles from a counter, so none is held up by multiprocessors that another kernel has, as NCCL's
// do. A low-rank update is a few more steps in BF16, once any integer sums have been scaled.
#pragma once

#include "cuda/lift_limits.cuh"
#include "gemm/hopper/epilogue.cuh"

namespace stepfuse::cuda::hopper {

inline constexpr int kWarpgroup = 4 * kWarp;
inline constexpr int kThreads = kWarpgroup + kMultiplyingWarps * kWarp;

struct Shared {
  Pipeline pipeline;
  Scales scales[kMultiplyingWarps];
};

// Returns the sum of the lane's squares.
template <class Results>
__device__ __forceinline__ float put_results(const Epilogue& epilogue, const Place& place,
                                             const WarpgroupSums& product, Results& results) {
  float squares = 0;
  unrolled<2 * kGroups>([&](int octet) {
    const int group = octet / 2;
    const int half = octet % 2;
    const auto value = [&](int i) {
      return __int_as_float(product.sums[index_of_sum(group, half, i)]);
    };
    const float own =
        sum_of_squares(results.put(epilogue, place, group, half, generate<kOctet>(value)));
    squares += place.has(epilogue, group, half) ? own : 0;
  });
  return squares;
}

template <Operands kOperands, class T, bool kAdds, bool kSumsSquares>
__device__ __forceinline__ void multiply(const Schedule& schedule, const Epilogue& epilogue,
                                         Shared& shared) {
  constexpr bool kIsScaled = kOperands == Operands::kInt8;
  const int lane = threadIdx.x % kWarp;
  // The shuffle tells the compiler that this is the same throughout the warp.
  const int warp = __shfl_sync(kWholeWarp, (threadIdx.x - kWarpgroup) / kWarp, 0);
  const int first_row = warp / 4 * 64;  // of the warpgroup's
  const int top = rank_in_cluster() * kHalfTile + warp * 16 + lane / 4;
  Pipeline& pipeline = shared.pipeline;
  Scales& scales = shared.scales[warp];
  if (kIsScaled) scales.clear_bias();
  WarpgroupSums product;
  Results<T, kAdds, kOperands != Operands::kBf16Transposed> results;

  for (unsigned turn = 0, count = 0;; ++turn) {
    const unsigned index = pipeline.await_claim(turn);
    const bool done = index >= schedule.order.count();
    const int2 tile = schedule.order[done ? 0 : index];
    const int groups =
        min(static_cast<int>(epilogue.n) / kShuffledRows - tile.x * kGroups, kGroups);
    const Place place{tile.y * kTile + top, tile.x * kTile + lane % 4 * kOctet, done ? 0 : groups};
    const auto store = [&](int wanted) {
      unrolled<kGroups>([&](int group) {
        if (group == wanted) results.store(epilogue, group);
      });
    };
    const auto multiply_step = [&](int step, const auto& meanwhile) {
      const Stage& stage = pipeline.await_stage(count);
      product.start_product<kOperands>(stage.a[first_row], stage.b, step > 0);
      meanwhile();
      product.await_product();
      pipeline.release_stage(count++);
    };

    const int steps = done ? 0 : schedule.product.steps;
#pragma unroll 1
    for (int step = 0; step < min(steps, kGroups); ++step)
      multiply_step(step, [&] { store(step); });
#pragma unroll 1
    for (int group = steps; group < kGroups; ++group) store(group);
    if (done) return;
    if (kIsScaled) scales.request(epilogue, place);
    if (kAdds) results.request_addend(epilogue, place);
#pragma unroll 1
    for (int step = kGroups; step < steps; ++step) multiply_step(step, [] {});

    if (kIsScaled) scales.apply(product);
#pragma unroll 1
    for (int left = schedule.update_depth; left > 0; left -= kBf16Step) {
      const Stage& stage = pipeline.await_stage(count);
      product.add_bf16(stage.a[first_row], stage.b, min(left, kBf16Step) / LowRank::kStep);
      pipeline.release_stage(count++);
    }
    const float squares = put_results(epilogue, place, product, results);
    if (kSumsSquares) {
      const size_t block = size_t{index} * kPair + rank_in_cluster();
      store_warp_squares(epilogue.squares + block * kMultiplyingWarps + warp, squares);
    }
  }
}

template <Operands kOperands, class T, bool kAdds, bool kSumsSquares>
__global__ void __launch_bounds__(kThreads, 1)
    product_kernel(const __grid_constant__ Schedule schedule,
                   const __grid_constant__ Epilogue epilogue) {
  extern __shared__ __align__(1024) Packet memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    prefetch_map(schedule.product.a);
    prefetch_map(schedule.product.b);
    shared.pipeline.open();
  }
  __syncwarp();
  arrive_in_cluster();
  await_cluster();
  // In this order, a later kernel that does not read the result need not wait at all.
  await_earlier_kernels();
  admit_next_kernel();

  if (threadIdx.x < kWarpgroup) {
    shrink_registers_to<24>();
    if (threadIdx.x == 0) shared.pipeline.feed<kOperands>(schedule);
    __syncwarp();
  } else {
    grow_registers_to<240>();
    multiply<kOperands, T, kAdds, kSumsSquares>(schedule, epilogue, shared);
  }
  // The other block may still arrive at this one's barriers.
  arrive_in_cluster();
  await_cluster();
}

static __global__ void clear_kernel(unsigned* counter) {
  admit_next_kernel();
  await_earlier_kernels();
  *counter = 0;
}

// Takes one word of the workspace.
template <Operands kOperands, class T, bool kSumsSquares>
void launch_product(CudaCall call, const Rows& a, const Rows& b, int64_t depth,
                    const LowRank& update, const Epilogue& epilogue) {
  constexpr int kBandHeight = 8;
  const int64_t m = epilogue.m;
  const int64_t n = epilogue.n;
  const Schedule schedule{
      feed_of(kOperands, a, b, m, n, depth),
      update.depth > 0 ? feed_of(kOperands, update, m, n) : Feed{},
      static_cast<int>(update.depth),
      {static_cast<int>(ceil_div(m, kTile)), static_cast<int>(ceil_div(n, kTile)), kBandHeight},
      call.workspace.take<unsigned>(1)};
  launch(call, clear_kernel, {1, 1}, schedule.claimed_tiles);
  dispatch_bool(static_cast<bool>(epilogue.addend), [&]<class Adds>(Adds) {
    constexpr auto kKernel = product_kernel<kOperands, T, Adds::value, kSumsSquares>;
    lift_limits<kKernel>(call.device);
    LaunchShape shape{kPair, kThreads, sizeof(Shared), kPair};
    shape.grid.x = kPair * std::min(schedule.order.count(), resident_count(call, kKernel, shape));
    launch(call, kKernel, shape, schedule, epilogue);
  });
}

}  // namespace stepfuse::cuda::hopper
