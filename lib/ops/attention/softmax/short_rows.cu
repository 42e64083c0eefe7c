// Softmax on short rows that are no whole number of packets, as in the attention of vision and text
// encoders. Eight dense rows always are, so a warp moves a span of rows in packets. In between, a
// few lanes take each row element by element in shared memory.
#include <bit>
#include <limits>

#include "cuda/async_copy.cuh"
#include "cuda/reduce.cuh"
#include "ops/attention/softmax/op.h"

namespace stepfuse {
namespace {

using cuda::kLanes;
using cuda::kWarp;
using cuda::Packet;
using cuda::unrolled;

constexpr int kWarps = 4;
constexpr int kMaxLaneElements = 32;
constexpr int kSpanBytes = 4096;

struct Forward {
  static constexpr int kInputs = 1;
  static constexpr int kMaxTeam = 8;  // beyond this, the row engine is as fast
  SoftmaxForward op;

  constexpr auto inputs() const { return std::array{op.x}; }
  constexpr Rows output() const { return op.y; }

  // `rows` point to this lane's first element. The result replaces the first input.
  template <int kTeam, class T>
  __device__ __forceinline__ void operator()(const std::array<T*, 1>& rows, int width,
                                             int visible) const {
    // In steps of four, so that the lanes skip most of what their row lacks.
    const auto each = [&](const auto& body) {
      unrolled<kMaxLaneElements / 4>([&](int step) {
        if (4 * step * kTeam < op.width) unrolled<4>([&](int i) { body(4 * step + i); });
      });
    };
    cuda::Floats<kMaxLaneElements> z;
    float largest = std::numeric_limits<float>::lowest();
    each([&](int i) {
      z[i] = i * kTeam < visible ? __fmul_rn(widen(rows[0][i * kTeam]), op.scale) : -kInfinity;
      largest = fmaxf(largest, z[i]);
    });
    largest = cuda::reduce_lanes(largest, kTeam, [](float a, float b) { return fmaxf(a, b); });

    float sum = 0;
    const auto store = [&](const auto& value) {
      each([&](int i) {
        if (i * kTeam < width) rows[0][i * kTeam] = narrow<T>(value(i));
      });
    };
    if (op.log) {
      each([&](int i) { sum += fast_exp(z[i] -= largest); });
      const float logarithm = logf(cuda::reduce_lanes(sum, kTeam, cuda::Add{}));
      store([&](int i) { return z[i] - logarithm; });
    } else {
      each([&](int i) { sum += z[i] = fast_exp(z[i] - largest); });
      const float share = fast_reciprocal(cuda::reduce_lanes(sum, kTeam, cuda::Add{}));
      store([&](int i) { return z[i] * share; });
    }
  }
};

struct Backward {
  static constexpr int kInputs = 2;
  static constexpr int kMaxTeam = 4;
  SoftmaxBackward op;

  constexpr auto inputs() const { return std::array{op.dy, op.y}; }
  constexpr Rows output() const { return op.dx; }

  template <int kTeam, class T>
  __device__ __forceinline__ void operator()(const std::array<T*, 2>& rows, int width,
                                             int visible) const {
    T* __restrict__ const gradient = rows[0];
    const T* __restrict__ const y = rows[1];
    const auto each = [&](const auto& body) {
#pragma unroll 4
      for (int i = 0; i < visible; i += kTeam) body(i, widen(gradient[i]), widen(y[i]));
    };
    float sum = 0;
    if (op.log) {
      each([&](int, float dy, float) { sum += dy; });
      sum = cuda::reduce_lanes(sum, kTeam, cuda::Add{});
      each([&](int i, float dy, float log_p) {
        gradient[i] = narrow<T>(op.scale * (dy - fast_exp(log_p) * sum));
      });
    } else {
      each([&](int, float dy, float p) { sum += dy * p; });
      sum = cuda::reduce_lanes(sum, kTeam, cuda::Add{});
      each([&](int i, float dy, float p) { gradient[i] = narrow<T>(op.scale * p * (dy - sum)); });
    }
#pragma unroll 1
    for (int i = round_up(max(visible, 0), kTeam); i < width; i += kTeam) gradient[i] = T{};
  }
};

template <class Pass, class T, int kTeam>
__global__ void __launch_bounds__(kWarps* kWarp)
    short_rows_kernel(const __grid_constant__ Pass pass, int span_rows) {
  extern __shared__ __align__(128) Packet shared[];
  cuda::await_earlier_kernels();
  const int width = static_cast<int>(pass.op.width);
  const int warp = threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  const int64_t first_row = (int64_t{blockIdx.x} * kWarps + warp) * span_rows;
  if (first_row >= pass.op.rows) return;
  const int rows = static_cast<int>(min(int64_t{span_rows}, pass.op.rows - first_row));
  const int packets = static_cast<unsigned>(rows * width) / kLanes<T>;
  // Only the last span can end within a packet.
  const int rest = packets * kLanes<T> + lane;
  const bool has_rest = rest < rows * width;

  std::array<T*, Pass::kInputs> spans;
  unrolled<Pass::kInputs>([&](int input) {
    spans[input] =
        reinterpret_cast<T*>(shared) + (warp * Pass::kInputs + input) * span_rows * width;
    const T* const from = pass.inputs()[input].template pointer<T>(first_row);
#pragma unroll 4
    for (int i = lane; i < packets; i += kWarp) {
      cuda::copy_async(reinterpret_cast<Packet*>(spans[input]) + i, from + i * kLanes<T>);
    }
    if (has_rest) spans[input][rest] = from[rest];
  });
  cuda::end_copy_batch();
  cuda::await_copies();
  __syncwarp();

  const int member = lane % kTeam;
#pragma unroll 1
  for (int first = 0; first < rows; first += kWarp / kTeam) {
    const int row = first + lane / kTeam;
    std::array<T*, Pass::kInputs> own;
    unrolled<Pass::kInputs>([&](int input) { own[input] = spans[input] + row * width + member; });
    // A team beyond the last row has no columns, but shuffles need the whole warp.
    const int visible = row < rows ? static_cast<int>(pass.op.visible(first_row + row)) : 0;
    pass.template operator()<kTeam>(own, row < rows ? width - member : 0, visible - member);
  }
  __syncwarp();

  T* const to = pass.output().template pointer<T>(first_row);
#pragma unroll 4
  for (int i = lane; i < packets; i += kWarp) {
    reinterpret_cast<Packet*>(to)[i] = reinterpret_cast<const Packet*>(spans[0])[i];
  }
  if (has_rest) to[rest] = spans[0][rest];
}

template <class Pass, class T, int kTeam = 1>
void launch_spans(const CudaCall& call, const Pass& pass) {
  const int width = static_cast<int>(pass.op.width);
  if constexpr (kTeam < Pass::kMaxTeam) {
    if (width > kTeam * kMaxLaneElements) return launch_spans<Pass, T, 2 * kTeam>(call, pass);
  }
  const int row_bytes = Pass::kInputs * width * sizeof(T);
  const int least_rows = std::max(kWarp / kTeam, kLanes<T>);
  const int span_rows = std::max(kSpanBytes / row_bytes / least_rows, 1) * least_rows;
  const auto blocks = static_cast<unsigned>(ceil_div(pass.op.rows, kWarps * span_rows));
  cuda::launch(call, short_rows_kernel<Pass, T, kTeam>,
               {blocks, kWarps * kWarp, size_t{1} * kWarps * span_rows * row_bytes}, pass,
               span_rows);
}

template <class Pass>
bool run_if_short(const CudaCall& call, const Pass& pass) {
  const int64_t width = pass.op.width;
  const auto is_dense = [&](const Rows& rows) {
    return rows.stride == width && cuda::is_aligned(Rows{rows.data, rows.dtype});
  };
  if (pass.op.rows == 0 || width > Pass::kMaxTeam * kMaxLaneElements ||
      cuda::is_aligned(pass.output()) || !is_dense(pass.output()) ||
      !std::ranges::all_of(pass.inputs(), is_dense)) {
    return false;
  }
  // Such rows start in neighbouring banks, so teams would wait for each other.
  const bool rows_collide = size_of(pass.output().dtype) == 2 && (width + 1) % 64 <= 2;
  if (rows_collide && Pass::kInputs * width > 100) return false;
  dispatch_float(pass.output().dtype, [&]<class T>(T) { launch_spans<Pass, T>(call, pass); });
  return true;
}

}  // namespace

bool run_short_rows(const CudaCall& call, const SoftmaxForward& op) {
  return run_if_short(call, Forward{op});
}

bool run_short_rows(const CudaCall& call, const SoftmaxBackward& op) {
  return run_if_short(call, Backward{op});
}

}  // namespace stepfuse
