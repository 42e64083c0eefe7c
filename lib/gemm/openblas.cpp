// Matrix products through OpenBLAS, with 16-bit operands widened a tile at a time.
#include "gemm/gemm.h"

#include <cblas.h>

#include <algorithm>
#include <mutex>

#include "cpu/floats.h"
#include "cpu/fork.h"
#include "cpu/loops.h"

namespace stepfuse {
namespace {

constexpr int64_t kDepthTile = 1024;

struct Range {
  int64_t first;
  int64_t count;

  static Range tile(int64_t index, int64_t tile, int64_t size) {
    return {index * tile, std::min(tile, size - index * tile)};
  }
};

// Large tiles repeat less packing; small ones give every thread some. The thread count has no say,
// so that results do not depend on it.
int64_t output_tile(const Gemm& gemm) {
  int64_t tile = 512;
  while (tile > 128 && gemm.batches * ceil_div(gemm.m, tile) * ceil_div(gemm.n, tile) < 32)
    tile /= 2;
  return tile;
}

// Tiles run on OpenMP's threads. An OpenBLAS with a pool of its own would have the two pools spin
// against each other, so it is held to one thread for as long as any product runs.
class SerialBlas {
 public:
  SerialBlas() {
    const std::scoped_lock lock(mutex_);
    if (users_++ > 0 || openblas_get_parallel() != OPENBLAS_THREAD) return;
    threads_ = openblas_get_num_threads();
    openblas_set_num_threads(1);
  }
  ~SerialBlas() {
    const std::scoped_lock lock(mutex_);
    if (--users_ == 0 && threads_ > 0) openblas_set_num_threads(threads_);
  }
  SerialBlas(const SerialBlas&) = delete;
  SerialBlas& operator=(const SerialBlas&) = delete;

 private:
  inline static std::mutex mutex_;
  inline static int users_ = 0;
  inline static int threads_ = 0;
};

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
  const float alpha = gemm.alpha * gemm.a_scale.get_or(0, 1) * gemm.b_scale.get_or(0, 1);
  float beta = addend ? gemm.beta : 0;
  for (int64_t i = 0; i < ceil_div(gemm.k, kDepthTile); ++i) {
    const Range depth = Range::tile(i, kDepthTile, gemm.k);
    const Operand a(gemm.a.from_batch(batch), rows, depth);
    const Operand b(gemm.b.from_batch(batch), depth, columns);
    cblas_sgemm(CblasRowMajor, a.transpose(), b.transpose(), static_cast<int>(rows.count),
                static_cast<int>(columns.count), static_cast<int>(depth.count), alpha, a.data(),
                a.stride(), b.data(), b.stride(), beta, sums.pointer<float>(0),
                static_cast<int>(sums.stride));
    beta = 1;
  }
  if (!in_place) {
    for (int64_t row = 0; row < rows.count; ++row) cpu::store(out[row], sums_row(row));
  }
}

}  // namespace

void run(CpuCall /*call*/, const Gemm& gemm) {
  const auto no_fork = cpu::delay_fork();  // OpenBLAS locks its buffers, and SerialBlas its count
  if (openblas_get_parallel() == OPENBLAS_OPENMP) cpu::note_thread_pool();  // it shares a lone tile
  const SerialBlas serial;
  const int64_t tile = output_tile(gemm);
  const int64_t down = ceil_div(gemm.m, tile);
  const int64_t across = ceil_div(gemm.n, tile);
  const int64_t tile_work = std::min(tile, gemm.m) * std::min(tile, gemm.n) * ceil_div(gemm.k, 32);
  cpu::for_each_row(gemm.batches * down * across, tile_work, [&](int64_t i) {
    multiply_tile(gemm, i / across / down, Range::tile(i / across % down, tile, gemm.m),
                  Range::tile(i % across, tile, gemm.n));
  });
}

}  // namespace stepfuse
