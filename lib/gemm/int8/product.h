// The scaled INT8 matrix product that both back ends provide.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/call.h"
#include "core/move_rows.h"
#include "core/views.h"
#include "gemm/low_rank.h"

namespace stepfuse {

// A matrix whose row r stands for scale[r] * q[r].
struct Int8Rows {
  Rows q;
  Values scale;  // F32

  constexpr explicit operator bool() const { return static_cast<bool>(q); }
};

inline Int8Rows take_int8_rows(Workspace& workspace, int64_t rows, int64_t width) {
  return {{workspace.take<int8_t>(rows * width), DType::kI8, width},
          {workspace.take<float>(rows), DType::kF32}};
}

// out[m, n] = a[m, k] b[n, k]^T + bias[n] + addend[m, n] + update. k is a multiple of 16, and the
// rows of a and b start on 16 bytes.
struct Int8Gemm {
  // The longest sum that cannot overflow an int32, in whole steps of every kernel.
  static constexpr int64_t kMaxDepth = (int64_t{1} << 17) - 256;

  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  Int8Rows a{};
  Int8Rows b{};
  Values bias{};  // optional
  Rows addend{};  // optional, of out's dtype
  Rows out{};
  Values norm{};     // optional, one F32: of out, before it is rounded
  LowRank update{};  // in BF16

  // On a GPU, each warp leaves the sum of its squares. There are this many in 256 by 256 results.
  static constexpr int kTileWarps = 16;

  int64_t tiles() const { return ceil_div(m, 256) * ceil_div(n, 256); }
  float* take_squares(Workspace& workspace) const {
    return workspace.take<float>(norm ? tiles() * kTileWarps : 0);
  }

  WorkspaceSize workspace(Backend backend) const {
    if (backend != Backend::kCuda) return {};
    Workspace counter;
    take_squares(counter);
    counter.take<unsigned>(1);  // the Hopper kernel's count of tiles
    return WorkspaceSize::exactly(counter.used());
  }
};

STEPFUSE_HOST_DEVICE float scaled_sum(int32_t sum, float a_scale, float b_scale) {
  return static_cast<float>(sum) * a_scale * b_scale;
}

namespace cuda {
// Whether the GPU and the sizes suit the kernel in gemm/hopper.
bool suits_hopper(const CudaCall& call, const Int8Gemm& gemm);
}  // namespace cuda

// m and n are not 0, and k is at most kMaxDepth.
void run_bounded(CpuCall call, const Int8Gemm& gemm);
void run_bounded(CudaCall call, const Int8Gemm& gemm);

// Does nothing if there is no `out`.
template <class Call>
void run(Call call, const Int8Gemm& gemm) {
  if (!gemm.out || gemm.m == 0 || gemm.n == 0) {
    if (gemm.norm) run(call, MoveRows::fill({gemm.norm.data, DType::kF32}, 1, 1, 0));
    return;
  }
  Int8Gemm piece = gemm;
  for (int64_t first = 0; first == 0 || first < gemm.k; first += Int8Gemm::kMaxDepth) {
    piece.k = std::min(gemm.k - first, Int8Gemm::kMaxDepth);
    piece.a.q = gemm.a.q.from(0, first);
    piece.b.q = gemm.b.q.from(0, first);
    run_bounded(call, piece);
    piece.bias = {};
    piece.update = {};
    piece.addend = gemm.out;
  }
}

}  // namespace stepfuse
