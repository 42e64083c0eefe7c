#include "cuda/reduce.cuh"
#include "ops/norm/flash_norm/op.h"

namespace stepfuse {
namespace {

using cuda::kWarp;
using cuda::Packet;
using cuda::unrolled;

constexpr int kScaleThreads = 256;
constexpr int kPacketsInFlight = 4;

template <size_t kCount>
__device__ __forceinline__ float dot(const std::array<float, kCount>& a,
                                     const std::array<float, kCount>& b) {
  float sum = 0;
  unrolled<kCount>([&](int i) { sum += a[i] * b[i]; });
  return sum;
}

// Calls body(column, values) for this thread's share of a row that the block has.
template <int kCount, class Body>
__device__ __forceinline__ void for_each_packet(const Values& row, int width, const Body& body) {
  constexpr int kStep = kScaleThreads * kCount;
  for (int first = threadIdx.x * kCount; first < width; first += kPacketsInFlight * kStep) {
    std::array<Packet, kPacketsInFlight> packets{};
    unrolled<kPacketsInFlight>([&](int i) {
      const int column = first + i * kStep;
      if (column < width) packets[i] = cuda::AnyPacket<kCount>::load(row.from(column));
    });
    unrolled<kPacketsInFlight>([&](int i) {
      const int column = first + i * kStep;
      if (column < width) body(column, cuda::AnyPacket<kCount>::to_floats(row.dtype, packets[i]));
    });
  }
}

// A block a row. The row engine would not serve: the two rows differ in width and may in dtype.
template <int kCount>
__global__ void __launch_bounds__(kScaleThreads)
    scale_kernel(const __grid_constant__ ScaleByRstd op) {
  using Access = cuda::AnyPacket<kCount>;
  __shared__ float parts[kScaleThreads / kWarp];
  cuda::await_earlier_kernels();
  const int64_t row = blockIdx.x;
  float rstd = 0;
  if (op.x) {
    float squares = 0;
    for_each_packet<kCount>(op.x[row], op.x_width,
                            [&](int /*column*/, const auto& x) { squares += dot(x, x); });
    rstd = rsqrtf(cuda::sum_block(squares, parts) / op.x_width + op.eps);
    if (threadIdx.x == 0) op.rstd.set(row, rstd);
  } else {
    rstd = op.rstd.at<float>(row);
  }
  for_each_packet<kCount>(op.source[row], op.width, [&](int column, const auto& source) {
    const auto bias = op.bias ? Access::load_floats(op.bias.from(column)) : cuda::Floats<kCount>{};
    Access::store_floats(op.out[row].from(column),
                         cuda::generate<kCount>([&](int i) { return rstd * source[i] + bias[i]; }));
  });
}

constexpr int kOneRowThreads = 128;
constexpr int kWarpOutputs = 2;

// With one row the time goes on reading the weight, and there is arithmetic to spare for each warp
// to find rstd itself. The whole layer is then one launch.
template <class T>
__global__ void __launch_bounds__(kOneRowThreads)
    one_row_kernel(const __grid_constant__ FlashNormForward op) {
  constexpr int kStep = kWarp * cuda::kLanes<T>;
  cuda::await_earlier_kernels();
  const int lane = threadIdx.x % kWarp;
  const int64_t first_output =
      (int64_t{blockIdx.x} * kOneRowThreads + threadIdx.x) / kWarp * kWarpOutputs;
  const auto packet = [](const Rows& rows, int64_t row, int column) {
    return *reinterpret_cast<const Packet*>(rows.pointer<T>(row) + column);
  };

  cuda::Floats<kWarpOutputs + 1> sums{};  // the products, then the squares
  const auto inputs = static_cast<int>(op.inputs);
  for (int first = lane * cuda::kLanes<T>; first < inputs; first += kPacketsInFlight * kStep) {
    // Loads past the end repeat an earlier one, and are not used.
    std::array<std::array<Packet, kWarpOutputs>, kPacketsInFlight> weights;
    unrolled<kPacketsInFlight>([&](int i) {
      const int column = first + i * kStep < inputs ? first + i * kStep : first;
      unrolled<kWarpOutputs>([&](int output) {
        weights[i][output] = packet(op.weight, min(first_output + output, op.outputs - 1), column);
      });
    });
    unrolled<kPacketsInFlight>([&](int i) {
      if (first + i * kStep >= inputs) return;
      const auto x = cuda::unpack<T>(packet(op.x, 0, first + i * kStep));
      unrolled<kWarpOutputs>(
          [&](int output) { sums[output] += dot(x, cuda::unpack<T>(weights[i][output])); });
      sums[kWarpOutputs] += dot(x, x);
    });
  }

  sums = cuda::reduce_lanes(sums, kWarp, cuda::Add{});
  if (lane != 0) return;
  const float rstd = rsqrtf(sums[kWarpOutputs] / inputs + op.eps);
  if (first_output == 0) op.rstd.set(0, rstd);
  unrolled<kWarpOutputs>([&](int i) {
    const int64_t output = first_output + i;
    if (output >= op.outputs) return;
    op.y.pointer<T>(0)[output] = narrow<T>(rstd * sums[i] + op.bias.get_or(output, 0));
  });
}

}  // namespace

void run(CudaCall call, const ScaleByRstd& op) {
  const Rows bias{op.bias.data, op.bias.dtype};
  const int lanes = cuda::any_packet_lanes(op.width | op.x_width, {op.source, op.out, bias, op.x});
  cuda::dispatch_lanes(lanes, [&]<int kCount>(std::integral_constant<int, kCount>) {
    cuda::launch(call, scale_kernel<kCount>, {static_cast<unsigned>(op.rows), kScaleThreads}, op);
  });
}

void run(CudaCall call, const FlashNormForward& op) {
  const bool aligned =
      cuda::all_aligned(op.x, op.weight) && op.inputs * size_of(op.x.dtype) % sizeof(Packet) == 0;
  if (op.rows != 1 || op.outputs == 0 || !aligned) {
    return multiply_then_scale(call, op);
  }
  const auto blocks = ceil_div(op.outputs, kOneRowThreads / kWarp * kWarpOutputs);
  dispatch_float(op.x.dtype, [&]<class T>(T) {
    cuda::launch(call, one_row_kernel<T>, {static_cast<unsigned>(blocks), kOneRowThreads}, op);
  });
}

}  // namespace stepfuse
