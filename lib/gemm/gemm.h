// The matrix product that both back ends provide.
#pragma once

#include <cstdint>

#include "core/call.h"
#include "core/views.h"

namespace stepfuse {

struct Matrix {
  Rows rows;
  bool transposed = false;  // the matrix is the transpose of `rows`
  int64_t batch_stride = 0;

  Matrix from_batch(int64_t batch) const {
    return {rows.from(0, batch * batch_stride), transposed, batch_stride};
  }
};

// out[m, n] = alpha * a[m, k] b[k, n] + beta * addend[m, n], for each of `batches`. No size is 0.
struct Gemm {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  int64_t batches = 1;
  Matrix a{};
  Matrix b{};
  Matrix addend{};  // optional
  Matrix out{};
  float alpha = 1;
  float beta = 1;
  // Further factors of alpha, each one F32 on the device. Given exactly if a and b are FP8.
  Values a_scale{};
  Values b_scale{};
  bool fast_accumulation = false;  // of FP8 products: the ABI's fast_sums
};

// What cuBLASLt can put to use on Hopper and later. It works with less, or none.
constexpr size_t preferred_gemm_workspace(Backend backend) {
  return backend == Backend::kCuda ? size_t{32} << 20 : 0;
}

// These use what is left of the call's workspace.
void run(CpuCall call, const Gemm& gemm);
void run(CudaCall call, const Gemm& gemm);

// out[m, n] = a[m, k] b[k, n], added to `out` with `add`.
template <class Call>
void multiply(const Call& call, int64_t m, int64_t n, int64_t k, Matrix a, Matrix b, Rows out,
              bool add) {
  run(call,
      Gemm{.m = m, .n = n, .k = k, .a = a, .b = b, .addend = {add ? out : Rows{}}, .out = {out}});
}

}  // namespace stepfuse
