#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "cpu/floats.h"
#include "cpu/loops.h"
#include "gemm/int8/product.h"

namespace stepfuse {
namespace {

constexpr int64_t kTile = 64;
constexpr int kRowsAtOnce = 4;
constexpr int kColumnsAtOnce = 2;
// Two tiles of this depth stay in the L2 cache.
constexpr int64_t kDepthTile = 1024;

// kTile rows in 16 bits, which processors multiply and add in pairs. Rows beyond `count` are zero.
std::vector<int16_t> widened(const Rows& q, int64_t count, int64_t depth) {
  std::vector<int16_t> values(kTile * depth);
  for (int64_t row = 0; row < count; ++row) {
    std::copy_n(q.pointer<int8_t>(row), depth, values.begin() + row * depth);
  }
  return values;
}

// Adds the products of a few rows of each tile to their sums.
#ifdef __x86_64__
[[gnu::target_clones("avx2", "default")]]
#endif
void add_products(const int16_t* a, const int16_t* b, int64_t depth, int32_t* sums) {
  int32_t totals[kRowsAtOnce][kColumnsAtOnce]{};
  for (int64_t i = 0; i < depth; ++i) {
    for (int row = 0; row < kRowsAtOnce; ++row) {
      for (int column = 0; column < kColumnsAtOnce; ++column)
        totals[row][column] += a[row * depth + i] * b[column * depth + i];
    }
  }
  for (int row = 0; row < kRowsAtOnce; ++row) {
    for (int column = 0; column < kColumnsAtOnce; ++column)
      sums[row * kTile + column] += totals[row][column];
  }
}

cpu::Floats update_tile(const LowRank& update, int64_t top, int64_t rows, int64_t left,
                        int64_t columns) {
  cpu::Floats sums(kTile * kTile);
  for (int64_t i = 0; i < update.depth; ++i) {
    const auto column_of = [&](const Rows& matrix, int64_t first, int64_t count) {
      return cpu::load({matrix.from(first, i).data, matrix.dtype, matrix.stride}, count);
    };
    const cpu::Floats u = column_of(update.u, top, rows);
    const cpu::Floats v = column_of(update.v, left, columns);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column)
        sums[row * kTile + column] += u[row] * v[column];
    }
  }
  return sums;
}

// Returns the sum of the results' squares.
double multiply_tile(const Int8Gemm& gemm, int64_t top, int64_t left) {
  const int64_t rows = std::min(kTile, gemm.m - top);
  const int64_t columns = std::min(kTile, gemm.n - left);
  std::vector<int32_t> sums(kTile * kTile);
  for (int64_t first = 0; first < gemm.k; first += kDepthTile) {
    const int64_t depth = std::min(kDepthTile, gemm.k - first);
    const auto a = widened(gemm.a.q.from(top, first), rows, depth);
    const auto b = widened(gemm.b.q.from(left, first), columns, depth);
    for (int64_t row = 0; row < rows; row += kRowsAtOnce) {
      for (int64_t column = 0; column < columns; column += kColumnsAtOnce)
        add_products(&a[row * depth], &b[column * depth], depth, &sums[row * kTile + column]);
    }
  }

  const cpu::Floats b_scale = cpu::load(gemm.b.scale.from(left), columns);
  const cpu::Floats bias = cpu::load(gemm.bias.from(left), columns);
  const cpu::Floats update = update_tile(gemm.update, top, rows, left, columns);
  double squares = 0;
  for (int64_t row = 0; row < rows; ++row) {
    const float a_scale = gemm.a.scale.get(top + row);
    const cpu::Floats addend = cpu::load(gemm.addend.from(top + row, left)[0], columns);
    cpu::store(gemm.out.from(top + row, left)[0], columns, [&](int64_t i) {
      const float value = scaled_sum(sums[row * kTile + i], a_scale, b_scale[i]) + bias[i] +
                          update[row * kTile + i] + addend[i];
      squares += value * value;
      return value;
    });
  }
  return squares;
}

}  // namespace

void run_bounded(CpuCall /*call*/, const Int8Gemm& gemm) {
  const int64_t across = ceil_div(gemm.n, kTile);
  std::vector<double> squares(ceil_div(gemm.m, kTile) * across);
  cpu::for_each_row(std::ssize(squares), kTile * (gemm.k + kTile), [&](int64_t tile) {
    squares[tile] = multiply_tile(gemm, tile / across * kTile, tile % across * kTile);
  });
  gemm.norm.set(0, static_cast<float>(std::sqrt(std::reduce(squares.begin(), squares.end()))));
}

}  // namespace stepfuse
