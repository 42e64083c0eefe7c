// Two launches make an Fp8Map. The first measures, and stores under the delayed scale. The second
// finds the true scale, and stores again only if that is another.
#include "ops/quantize/fp8/tile.cuh"

namespace stepfuse {
namespace {

using cuda::fp8::kThreads;
using cuda::fp8::kTileColumns;
using cuda::fp8::kTileRows;

struct Pass {
  bool measures;
  unsigned tiles;
  unsigned tiles_across;
  Fp8Measurements measurements;  // a given amax is one block's maximum, with no delayed scale
  int measuring_blocks;
};

// The whole block must call, and only once.
__device__ __forceinline__ float block_maximum(float value) {
  constexpr int kWarps = kThreads / cuda::kWarp;
  __shared__ float parts[kWarps];
  return cuda::reduce_warps(value, parts, 0, kWarps, cuda::MaxOrNaN{}, 0.0F);
}

__device__ __forceinline__ float measured_maximum(const Pass& pass) {
  float largest = 0;
  for (int i = threadIdx.x; i < pass.measuring_blocks; i += kThreads) {
    largest = cuda::MaxOrNaN{}(largest, fabsf(pass.measurements.block_maxima[i]));
  }
  return block_maximum(largest);
}

// One kernel serves both passes, so they compute the same bits.
template <class Formula, class T, bool kAligned>
__global__ void __launch_bounds__(kThreads)
    map_kernel(const __grid_constant__ Fp8Map<Formula> op, const __grid_constant__ Pass pass) {
  cuda::await_earlier_kernels();
  const bool leader = blockIdx.x == 0 && threadIdx.x == 0;
  float scale;
  if (pass.measures) {
    scale = op.delayed_scale ? op.delayed_scale.template at<float>(0) : 0;
    if (leader) *pass.measurements.delayed_scale = scale;
  } else {
    const float delayed_scale =
        pass.measurements.delayed_scale != nullptr ? *pass.measurements.delayed_scale : 0;
    scale = Fp8Format::of(op.results[0].dtype).scale_for(measured_maximum(pass));
    if (leader) op.results[0].scale.template at<float>(0) = scale;
    if (scale == delayed_scale) return;
  }
  const auto factors = cuda::generate<Formula::kResults>([&](int result) {
    return 1 / (result < Formula::kParts ? scale : op.results[result].scale.get_or(0, 1));
  });

  float largest = 0;
  for (unsigned i = blockIdx.x; i < pass.tiles; i += gridDim.x) {
    // The second pass starts with what the first, or the matrix's writer, left in the L2 cache.
    const unsigned tile = pass.measures ? i : pass.tiles - 1 - i;
    cuda::fp8::Tile<Formula, T, kAligned>(op, int64_t{tile / pass.tiles_across} * kTileRows,
                                          tile % pass.tiles_across * kTileColumns)
        .run(largest, /*stores=*/scale != 0, factors);
  }
  if (!pass.measures) return;
  largest = block_maximum(largest);
  if (threadIdx.x == 0) pass.measurements.block_maxima[blockIdx.x] = largest;
}

template <class Formula>
void run_map(CudaCall call, const Fp8Map<Formula>& op) {
  const int64_t across = ceil_div(op.width, kTileColumns);
  const int64_t tiles = ceil_div(op.rows, kTileRows) * across;
  if (tiles > cuda::kMaxGridBlocks) {
    fail(STEPFUSE_UNSUPPORTED, op.rows, " rows of ", op.width,
         " are more than one launch can cover");
  }
  void (*kernel)(Fp8Map<Formula>, Pass) = nullptr;
  dispatch_float(op.inputs[0].dtype, [&]<class T>(T) {
    kernel =
        cuda::fp8::is_aligned(op) ? map_kernel<Formula, T, true> : map_kernel<Formula, T, false>;
  });

  // A block for each tile would make the second pass slow to do nothing. Even an empty matrix gets
  // one, for its scale.
  cuda::LaunchShape shape{1, kThreads};
  const int64_t most =
      std::min<int64_t>(cuda::resident_count(call, kernel, shape), Fp8Measurements::kMaxBlocks);
  if (tiles > 0) shape.grid.x = ceil_div(tiles, ceil_div(tiles, most));

  Pass pass{.measures = !op.amax,
            .tiles = static_cast<unsigned>(tiles),
            .tiles_across = static_cast<unsigned>(across),
            .measurements = {static_cast<float*>(op.amax.data)},
            .measuring_blocks = 1};
  if (pass.measures) {
    pass.measurements = Fp8Measurements::take(call.workspace);
    pass.measuring_blocks = shape.grid.x;
    cuda::launch(call, kernel, shape, op, pass);
    pass.measures = false;
  }
  cuda::launch(call, kernel, shape, op, pass);
}

}  // namespace

void run(CudaCall call, const Fp8Quantize& op) { run_map(call, op); }
void run(CudaCall call, const Fp8SwiGluForward& op) { run_map(call, op); }
void run(CudaCall call, const Fp8SwiGluBackward& op) { run_map(call, op); }

}  // namespace stepfuse
