// Matrix products through OpenBLAS, with 16-bit operands widened a tile at a time.
#include "core/gemm.h"

#include <cblas.h>

#include <algorithm>

#include "cpu/floats.h"

namespace stepfuse {
namespace {

// Bounds the host memory that widened tiles take, to 16 MiB each.
constexpr int64_t kTile = 2048;

struct Range {
  int64_t first;
  int64_t count;
};

template <class Body>
void for_each_tile(int64_t size, const Body& body) {
  for (int64_t first = 0; first < size; first += kTile) {
    body(Range{first, std::min(kTile, size - first)});
  }
}

// A tile of an operand as BLAS takes it: in place if it is F32, and otherwise a widened copy.
class Operand {
 public:
  Operand(const Matrix& matrix, Range rows, Range columns)
      : transpose_(matrix.transposed ? CblasTrans : CblasNoTrans) {
    if (matrix.transposed) std::swap(rows, columns);
    tile_ = matrix.rows.from(rows.first, columns.first);
    if (tile_.dtype == DType::kF32) return;
    widened_.resize(rows.count * columns.count);
    for (int64_t row = 0; row < rows.count; ++row) {
      cpu::load(tile_[row], std::span(widened_).subspan(row * columns.count, columns.count));
    }
    tile_ = {widened_.data(), DType::kF32, columns.count};
  }

  CBLAS_TRANSPOSE transpose() const { return transpose_; }
  const float* data() const { return tile_.pointer<float>(0); }
  int stride() const { return static_cast<int>(tile_.stride); }

 private:
  CBLAS_TRANSPOSE transpose_;
  Rows tile_;
  cpu::Floats widened_;
};

void multiply_tile(const Gemm& gemm, int64_t batch, Range rows, Range columns) {
  const Rows out = gemm.out.from_batch(batch).rows.from(rows.first, columns.first);
  const Rows addend = gemm.addend.from_batch(batch).rows.from(rows.first, columns.first);
  const bool in_place = out.dtype == DType::kF32;
  cpu::Floats scratch(in_place ? 0 : rows.count * columns.count);
  const Rows sums = in_place ? out : Rows{scratch.data(), DType::kF32, columns.count};
  const auto sums_row = [&](int64_t row) {
    return std::span(sums.pointer<float>(row), columns.count);
  };

  if (addend && addend.data != sums.data) {
    for (int64_t row = 0; row < rows.count; ++row) cpu::load(addend[row], sums_row(row));
  }
  float beta = addend ? gemm.beta : 0;
  for_each_tile(gemm.k, [&](Range depth) {
    const Operand a(gemm.a.from_batch(batch), rows, depth);
    const Operand b(gemm.b.from_batch(batch), depth, columns);
    cblas_sgemm(CblasRowMajor, a.transpose(), b.transpose(), static_cast<int>(rows.count),
                static_cast<int>(columns.count), static_cast<int>(depth.count), gemm.alpha,
                a.data(), a.stride(), b.data(), b.stride(), beta, sums.pointer<float>(0),
                static_cast<int>(sums.stride));
    beta = 1;
  });
  if (!in_place) {
    for (int64_t row = 0; row < rows.count; ++row) cpu::store(out[row], sums_row(row));
  }
}

}  // namespace

void run(CpuCall /*call*/, const Gemm& gemm) {
  for (int64_t batch = 0; batch < gemm.batches; ++batch) {
    for_each_tile(gemm.m, [&](Range rows) {
      for_each_tile(gemm.n, [&](Range columns) { multiply_tile(gemm, batch, rows, columns); });
    });
  }
}

}  // namespace stepfuse
