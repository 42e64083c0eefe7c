#include "cuda/column_sums.h"

#include <algorithm>
#include <array>
#include <bit>

#include "cuda/launch.cuh"
#include "cuda/packet.cuh"

namespace stepfuse::cuda {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kLoadsInFlight = 20;

// x is the column and y strides down the rows; blockIdx.y picks the gradient.
__global__ void __launch_bounds__(kMaxThreads)
    column_sums_kernel(int64_t width, const __grid_constant__ std::array<ColumnSums, 2> jobs) {
  await_earlier_kernels();
  __shared__ float parts[kMaxThreads];
  const ColumnSums& job = jobs[blockIdx.y];
  if (!job.out) return;
  const int64_t column = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  float sum = 0;
  for (int64_t first = threadIdx.y; column < width && first < job.rows;
       first += kLoadsInFlight * blockDim.y) {
    const auto values = generate<kLoadsInFlight>([&](int i) {
      const int64_t row = first + i * blockDim.y;
      return row < job.rows ? job.partials.pointer<float>(row)[column] : 0;
    });
    unrolled<kLoadsInFlight>([&](int i) { sum += values[i]; });
  }
  parts[threadIdx.y * blockDim.x + threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y != 0 || column >= width) return;
  for (unsigned y = 1; y < blockDim.y; ++y) sum += parts[y * blockDim.x + threadIdx.x];
  job.out.write(column, sum);
}

}  // namespace

void finish_column_sums(const CudaCall& call, int64_t width, const ColumnSums& first,
                        const ColumnSums& second) {
  if (width == 0 || (!first.out && !second.out)) return;
  const auto batches =
      static_cast<uint64_t>(ceil_div(std::max(first.rows, second.rows), kLoadsInFlight / 2));
  const auto depth = static_cast<unsigned>(std::min<uint64_t>(std::bit_ceil(batches), 32));
  const unsigned columns = std::max(256 / depth, 32U);
  const dim3 grid(ceil_div(width, columns), second.out ? 2 : 1);
  launch(call, column_sums_kernel, {grid, dim3(columns, depth)}, width, std::array{first, second});
}

}  // namespace stepfuse::cuda
