// One block's work on a tile of an Fp8Map. A thread takes 8 columns of 4 rows, so each of its
// columns becomes a word of a transposed copy, and those words meet in shared memory.
#pragma once

#include <cuda_fp8.h>

#include "cuda/reduce.cuh"
#include "ops/quantize/fp8/op.h"

namespace stepfuse::cuda::fp8 {

inline constexpr int kTileRows = 128;
inline constexpr int kTileColumns = 64;
inline constexpr int kRunColumns = 8;
inline constexpr int kThreadRows = 4;
inline constexpr int kRunsAcross = kTileColumns / kRunColumns;
inline constexpr int kThreads = kRunsAcross * kTileRows / kThreadRows;

using Run = Floats<kRunColumns>;

__device__ __forceinline__ uint2 quantized(const Run& run, float factor, DType dtype) {
  const auto in_format = [&](__nv_fp8_interpretation_t format) {
    const auto pair = [&](int i) -> uint32_t {
      return __nv_cvt_float2_to_fp8x2({run[i] * factor, run[i + 1] * factor}, __NV_SATFINITE,
                                      format);
    };
    return uint2{pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
  };
  return dtype == DType::kE4M3 ? in_format(__NV_E4M3) : in_format(__NV_E5M2);
}

// Of a 4 x 4 matrix of bytes, a row a word.
__device__ __forceinline__ std::array<uint32_t, 4> transposed(const std::array<uint32_t, 4>& rows) {
  const uint32_t top_left = __byte_perm(rows[0], rows[1], 0x5140);
  const uint32_t top_right = __byte_perm(rows[0], rows[1], 0x7362);
  const uint32_t bottom_left = __byte_perm(rows[2], rows[3], 0x5140);
  const uint32_t bottom_right = __byte_perm(rows[2], rows[3], 0x7362);
  return {__byte_perm(top_left, bottom_left, 0x5410), __byte_perm(top_left, bottom_left, 0x7632),
          __byte_perm(top_right, bottom_right, 0x5410),
          __byte_perm(top_right, bottom_right, 0x7632)};
}

// A tile's bytes, by column.
class TransposedTile {
 public:
  static constexpr int kColumnPackets = kTileRows / sizeof(Packet);

  __device__ Packet& packet(int column, int index) {
    // Shuffled, so that neither a warp's words nor its packets meet a bank conflict.
    return packets_[column][index ^ (column / kRunColumns % kColumnPackets)];
  }

  __device__ uint32_t& word(int column, int row) {
    return reinterpret_cast<uint32_t*>(&packet(column, row / sizeof(Packet)))[row / 4 % 4];
  }

 private:
  Packet packets_[kTileColumns][kColumnPackets];
};

// Whether every run, and every packet of a transposed copy, is whole and on its own size.
template <class Formula>
bool is_aligned(const Fp8Map<Formula>& op) {
  bool aligned = op.width % kRunColumns == 0;
  for (const Rows& input : op.inputs) aligned = aligned && cuda::is_aligned(input);
  for (const Fp8Result& result : op.results) {
    const auto q_bits = reinterpret_cast<uintptr_t>(result.q.data) | result.q.stride;
    aligned = aligned && q_bits % kRunColumns == 0 && cuda::is_aligned(result.q_transposed) &&
              (!result.q_transposed || op.rows % sizeof(Packet) == 0);
  }
  return aligned;
}

template <class Formula, class T, bool kAligned>
class Tile {
 public:
  using Factors = Floats<Formula::kResults>;

  __device__ __forceinline__ Tile(const Fp8Map<Formula>& op, int64_t first_row, int first_column)
      : op_(op),
        first_row_(first_row),
        first_column_(first_column),
        rows_(min(op.rows - first_row, int64_t{kTileRows})),
        columns_(op.width - first_column) {
    unrolled<kThreadRows>([&](int i) {
      unrolled<Formula::kInputs>([&](int input) { inputs_[i][input] = load(op.inputs[input], i); });
    });
  }

  // Raises `largest` by the measured results. With `stores`, writes each result times its factor.
  // The whole block must call.
  __device__ __forceinline__ void run(float& largest, bool stores, const Factors& factors) const {
    uint2 bytes[Formula::kResults][kThreadRows];
    unrolled<kThreadRows>([&](int i) {
      const auto results = results_of(i);
      unrolled<Formula::kParts>([&](int result) {
        unrolled<kRunColumns>(
            [&](int j) { largest = MaxOrNaN{}(largest, fabsf(results[result][j])); });
      });
      unrolled<Formula::kResults>([&](int result) {
        const Fp8Result& out = op_.results[result];
        bytes[result][i] = quantized(results[result], factors[result], out.dtype);
        if (stores && out.q && row_ + i < rows_) {
          store(out.q.pointer<uint8_t>(first_row_ + row_ + i) + first_column_ + column_,
                bytes[result][i], columns_ - column_);
        }
      });
    });
    if (stores) store_transposed(bytes);
  }

 private:
  using Stored = std::array<Packet, kRunColumns / kLanes<T>>;

  // Zeros stand for what lies outside the matrix.
  __device__ __forceinline__ Stored load(const Rows& input, int i) const {
    if (row_ + i >= rows_ || column_ >= columns_) return {};
    const T* from = input.pointer<T>(first_row_ + row_ + i) + first_column_ + column_;
    if constexpr (kAligned) return *reinterpret_cast<const Stored*>(from);
    std::array<T, kRunColumns> elements{};
    unrolled<kRunColumns>([&](int j) {
      if (column_ + j < columns_) elements[j] = from[j];
    });
    return bit_cast<Stored>(elements);
  }

  // At most `room` bytes of them.
  template <class Bytes>
  __device__ __forceinline__ static void store(uint8_t* to, const Bytes& bytes, int room) {
    if constexpr (kAligned) {
      if (room > 0) *reinterpret_cast<Bytes*>(to) = bytes;
    } else {
      const auto each = bit_cast<std::array<uint8_t, sizeof bytes>>(bytes);
      unrolled<sizeof bytes>([&](int i) {
        if (i < room) to[i] = each[i];
      });
    }
  }

  __device__ __forceinline__ std::array<Run, Formula::kResults> results_of(int i) const {
    std::array<Run, Formula::kResults> runs;
    unrolled<kRunColumns>([&](int j) {
      const auto results = Formula::of(generate<Formula::kInputs>(
          [&](int input) { return unpack<T>(inputs_[i][input][j / kLanes<T>])[j % kLanes<T>]; }));
      unrolled<Formula::kResults>([&](int result) { runs[result][j] = results[result]; });
    });
    return runs;
  }

  __device__ __forceinline__ void store_transposed(
      const uint2 (&bytes)[Formula::kResults][kThreadRows]) const {
    __shared__ TransposedTile tiles[Formula::kResults];
    if (!op_.results.front().q_transposed && !op_.results.back().q_transposed) return;
    __syncthreads();  // the block has finished with its last tile
    unrolled<Formula::kResults>([&](int result) {
      const auto& runs = bytes[result];
      const std::array halves{transposed({runs[0].x, runs[1].x, runs[2].x, runs[3].x}),
                              transposed({runs[0].y, runs[1].y, runs[2].y, runs[3].y})};
      unrolled<kRunColumns>(
          [&](int j) { tiles[result].word(column_ + j, row_) = halves[j / 4][j % 4]; });
    });
    __syncthreads();

    constexpr int kColumnsAtOnce = kThreads / TransposedTile::kColumnPackets;
    const int index = threadIdx.x % TransposedTile::kColumnPackets;
    const int row = index * sizeof(Packet);
    unrolled<Formula::kResults>([&](int result) {
      const Rows& out = op_.results[result].q_transposed;
      unrolled<kTileColumns / kColumnsAtOnce>([&](int i) {
        const int column = i * kColumnsAtOnce + threadIdx.x / TransposedTile::kColumnPackets;
        if (!out || column >= columns_) return;
        store(out.pointer<uint8_t>(first_column_ + column) + first_row_ + row,
              tiles[result].packet(column, index), rows_ - row);
      });
    });
  }

  const Fp8Map<Formula>& op_;
  int64_t first_row_;
  int first_column_;
  int rows_;     // that the matrix has, of the tile's
  int columns_;  // that it has from the tile's first on
  // This thread's first, within the tile.
  int row_ = threadIdx.x / kRunsAcross * kThreadRows;
  int column_ = threadIdx.x % kRunsAcross * kRunColumns;
  Stored inputs_[kThreadRows][Formula::kInputs];
};

}  // namespace stepfuse::cuda::fp8
