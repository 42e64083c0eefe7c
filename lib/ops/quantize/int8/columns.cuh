// What the two kernels that quantise columns share.
#pragma once

#include "ops/quantize/int8/readers.cuh"

namespace stepfuse::cuda {

// Where the reader's matrices go.
template <class Reader>
struct ColumnOutputs {
  std::array<Int8Rows, Reader::kResults> operands{};
  Values balance;
  ColumnScratch scratch;
  int width;    // of each matrix
  int results;  // that are made

  template <class Formula>
  ColumnOutputs(Workspace workspace, const QuantizeColumns<Formula>& op, const Reader& reader)
      : balance(op.balance),
        scratch(ColumnScratch::take(workspace, op.source)),
        width(reader.width()),
        results(Reader::kParts) {
    for (int part = 0; part < Reader::kParts; ++part) {
      const int64_t first = int64_t{part} * width;
      operands[part] = {op.out.q.from(first), op.out.scale.from(first)};
    }
    if (Reader::kResults > Reader::kParts && op.last_result) {
      operands.back() = op.last_result;
      results = Reader::kResults;
    }
  }

  __device__ __forceinline__ bool makes(int result) const {
    return result < Reader::kParts || result < results;
  }

  __device__ __forceinline__ void store_scale(int result, int column, float scale) const {
    if (operands[result]) operands[result].scale.template at<float>(column) = scale;
    if (!balance || result >= Reader::kParts) return;
    int index = result * width + column;
    const float factor = balance.at<float>(index) = balance_for(scale);
    scratch.reciprocals[index] = 1 / factor;
    // A row's last packet may reach beyond the last column.
    while (!Reader::kHasWholePackets && column == width - 1 && ++index % kHeld != 0)
      scratch.reciprocals[index] = 1;
  }
};

// The values of two rows in one of their eight columns.
__device__ __forceinline__ uint32_t pair_down(const Packet& upper, const Packet& lower,
                                              int column) {
  const auto word = [&](const Packet& row) {
    return std::array{row.x, row.y, row.z, row.w}[column / 2];
  };
  return __byte_perm(word(upper), word(lower), column % 2 == 0 ? 0x5410 : 0x7632);
}

// Does all of `op` and returns true, if the GPU and the matrix suit the faster kernel.
template <class Formula>
bool quantize_in_strips(CudaCall call, const QuantizeColumns<Formula>& op);

}  // namespace stepfuse::cuda
