#include "ops/quantize/conv_rot/quad.cuh"

namespace stepfuse {
namespace {

using cuda::kPieceColumns;
using cuda::kQuad;
using cuda::kQuarterColumns;
using cuda::Steps;
using cuda::unrolled;

constexpr int kThreads = 128;

// A quad a run.
template <class T, bool kAligned>
__global__ void __launch_bounds__(kThreads, 5)
    dequantize_kernel(const __grid_constant__ ConvRotDequantize op) {
  cuda::await_earlier_kernels();
  const int64_t row_runs = op.width / kRotatedRun;
  const int64_t wanted = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kQuad;
  const int64_t run = min(wanted, op.rows * row_runs - 1);
  const int64_t row = run / row_runs;
  const int64_t column = (run - row * row_runs) * kRotatedRun;

  const float scale = op.scale.at<float>(row);
  const int8_t* q = op.q.pointer<int8_t>(row) + column + cuda::quad_lane() * kQuarterColumns;
  cuda::Quarter v;
  unrolled<kQuad>([&](int piece) {
    const auto bytes = bit_cast<std::array<int8_t, kPieceColumns>>(
        cuda::load_packet(q + piece * kPieceColumns, kAligned));
    unrolled<kPieceColumns>(
        [&](int i) { v[piece * kPieceColumns + i] = rounded_product(bytes[i], scale); });
  });

  // In this range nothing overflows or underflows, and the literal steps make no -0.
  if (__all_sync(cuda::kWholeWarp, 0x1p-100F <= scale && scale <= 0x1p100F)) {
    cuda::rotate_run<Steps::kUnhalved>(v);
    unrolled<kQuarterColumns>([&](int i) { v[i] = fmaf(v[i], cuda::unhalved_factor(), 0.0F); });
  } else {
    cuda::rotate_run<Steps::kLiteral>(v);
    unrolled<kQuarterColumns>([&](int i) { v[i] = with_canonical_nan(v[i]); });
  }

  if (wanted != run) return;
  T* x = op.x.pointer<T>(row) + column + cuda::quad_lane() * kPieceColumns;
  unrolled<kQuarterColumns / cuda::kLanes<T>>([&](int packet) {
    const int first = packet * cuda::kLanes<T>;
    const auto values = cuda::generate<cuda::kLanes<T>>([&](int i) { return v[first + i]; });
    cuda::store_packet(x + first / kPieceColumns * kQuarterColumns + first % kPieceColumns,
                       cuda::pack<T>(values), kAligned);
  });
}

}  // namespace

void run(CudaCall call, const ConvRotDequantize& op) {
  const int64_t blocks = ceil_div(op.rows * op.width / kQuarterColumns, kThreads);
  if (blocks == 0) return;
  if (blocks > cuda::kMaxGridBlocks) {
    fail(STEPFUSE_UNSUPPORTED, op.rows, " rows of ", op.width,
         " are more than one launch can cover");
  }
  dispatch_float(op.x.dtype, [&]<class T>(T) {
    const bool aligned = cuda::all_aligned(op.q, op.x);
    cuda::launch(call, aligned ? dequantize_kernel<T, true> : dequantize_kernel<T, false>,
                 {static_cast<unsigned>(blocks), kThreads}, op);
  });
}

}  // namespace stepfuse
