// The choice of kernels, and plain ones for any stride and dilation.
#include "cuda/column_sums.h"
#include "cuda/reduce.cuh"
#include "cuda/scratch.h"
#include "ops/attention/multi_token_attention/tiles.cuh"

namespace stepfuse {
namespace {

constexpr int kSumThreads = 256;
constexpr int kSumWarps = kSumThreads / cuda::kWarp;

// One element of the output.
struct OutputElement {
  ConvolutionForward op;

  __device__ void operator()(int64_t index) const {
    const auto column = static_cast<int>(index % op.output.size);
    const Planes::Place at = op.output.place(index / op.output.size);
    const Values line = op.output.plane(at.slab, at.channel)[at.row];
    if (column > at.row) return line.set(column, 0);
    const auto group = static_cast<int>(at.slab % op.groups);
    float sum = 0;
    for (int in = 0; in < op.input.channels; ++in) {
      const Rows x = op.input.plane(at.slab, in);
      for (int a = 0; a < op.vertical.taps; ++a) {
        const int row = op.vertical.input(at.row, a);
        const Values weights = op.weight.from(op.weight_index(group, at.channel, in, a, 0));
        for (int b = 0; b < op.horizontal.taps; ++b) {
          const int source = op.horizontal.input(column, b);
          if (op.input.holds(row, source)) sum += weights.get(b) * x[row].get(source);
        }
      }
    }
    line.set(column, sum + op.bias.get_or(op.bias_index(group, at.channel), 0));
  }
};

// One element of the input's gradient.
struct InputElement {
  InputGradient op;

  __device__ void operator()(int64_t index) const {
    const auto column = static_cast<int>(index % op.input.size);
    const Planes::Place at = op.input.place(index / op.input.size);
    if (column > at.row) return;
    const auto group = static_cast<int>(at.slab % op.groups);
    float sum = 0;
    for (int a = 0; a < op.vertical.taps; ++a) {
      const int row = op.vertical.output(at.row, a);
      if (!op.output.holds(row, 0)) continue;
      for (int b = 0; b < op.horizontal.taps; ++b) {
        const int source = op.horizontal.output(column, b);
        if (!op.output.holds(row, source)) continue;
        for (int out = 0; out < op.output.channels; ++out) {
          sum += op.weight.get(op.weight_index(group, out, at.channel, a, b)) *
                 op.output.plane(at.slab, out)[row].get(source);
        }
      }
    }
    op.input.plane(at.slab, at.channel)[at.row].set(column, sum);
  }
};

// blockIdx.x is a weight or a bias, and blockIdx.y a row of partial sums. A warp takes a row of dy
// at a time.
__global__ void __launch_bounds__(kSumThreads)
    filter_sums_kernel(const __grid_constant__ FilterGradients op, float* partials) {
  __shared__ float parts[kSumWarps];
  const bool is_bias = blockIdx.x >= op.first_bias();
  unsigned index = is_bias ? blockIdx.x - op.first_bias() : blockIdx.x;
  const int b = is_bias ? 0 : tiles::take_digit(index, op.horizontal.taps);
  const int a = is_bias ? 0 : tiles::take_digit(index, op.vertical.taps);
  const int in = is_bias ? 0 : tiles::take_digit(index, op.input.channels);
  const int out = tiles::take_digit(index, op.output.channels);
  const int group = tiles::take_digit(index, op.groups);
  cuda::await_earlier_kernels();

  float sum = 0;
  for (int64_t line = blockIdx.y * kSumWarps + threadIdx.x / cuda::kWarp;
       line < op.batch * op.output.size; line += gridDim.y * kSumWarps) {
    const int64_t slab = line / op.output.size * op.groups + group;
    const auto row = static_cast<int>(line % op.output.size);
    const int input_row = op.vertical.input(row, a);
    const Values dy = op.output.plane(slab, out)[row];
    const Values x = op.input.plane(slab, in)[input_row];
    float row_sum = 0;
    for (int column = threadIdx.x % cuda::kWarp; column <= row; column += cuda::kWarp) {
      const int source = op.horizontal.input(column, b);
      if (is_bias) {
        row_sum += dy.get(column);
      } else if (op.input.holds(input_row, source)) {
        row_sum += dy.get(column) * x.get(source);
      }
    }
    sum += row_sum;
  }
  sum = cuda::sum_block(sum, parts);
  if (threadIdx.x == 0) partials[blockIdx.y * op.sum_count() + blockIdx.x] = sum;
}

// Returns how many rows of partial sums there are.
int64_t sum_partially(const CudaCall& call, const FilterGradients& op, float* partials) {
  const int64_t lines = op.batch * op.output.size;
  if (lines == 0) return 0;
  const auto affordable =
      static_cast<int64_t>(call.workspace.left() / sizeof(float) / op.sum_count());
  const int64_t most = std::min({affordable, lines, cuda::kMaxPartialRows});
  if (op.dweight && Tiling::serves(op)) {
    return tiles::sum_filter_gradients(call, op, partials, most);
  }
  const int64_t rows = std::min(most, ceil_div(lines, kSumWarps));
  cuda::launch(call, filter_sums_kernel, {dim3(op.sum_count(), rows), kSumThreads}, op, partials);
  return rows;
}

}  // namespace

void run(CudaCall call, const ConvolutionForward& op) {
  if (op.batch == 0) return;
  if (Tiling::serves(op)) return tiles::convolve(call, op, /*flipped=*/false);
  cuda::for_each_index(call, op.row_count(op.output) * op.output.size, OutputElement{op});
}

void run(CudaCall call, const InputGradient& op) {
  if (op.batch == 0) return;
  if (Tiling::serves(op)) return tiles::convolve(call, {reversed(op), {}}, /*flipped=*/true);
  cuda::for_each_index(call, op.row_count(op.input) * op.input.size, InputElement{op});
}

void run(CudaCall call, const FilterGradients& op) {
  // All that is left of the workspace.
  float* const partials = call.workspace.take<float>(0);
  const int64_t rows = sum_partially(call, op, partials);
  const Rows sums{partials, DType::kF32, op.sum_count()};
  cuda::finish_column_sums(call, op.weight_count(), {sums, rows, op.dweight});
  cuda::finish_column_sums(call, op.bias_count(), {sums.from(0, op.first_bias()), rows, op.dbias});
}

}  // namespace stepfuse
