// The checks that the operators with an INT8 product share.
#pragma once

#include "gemm/int8/product.h"
#include "ops/quantize/arguments.h"

namespace stepfuse {

inline Tensor int8_matrix(const Tensor& q) { return q.required().of({DType::kI8}).ranked(2, 2); }

inline Int8Rows parse_int8_rows(const Tensor& q, const Tensor& scale, int64_t rows, int64_t depth) {
  return {aligned_matrix(int8_matrix(q).shaped({rows, depth})),
          scale.required().f32().shaped({rows}).values()};
}

// Sets the result, and what is added to the product.
inline void parse_result(Int8Gemm& gemm, const Tensor& out, const Tensor& addend,
                         const Tensor& bias = {}) {
  gemm.out = out.floating().shaped({gemm.m, gemm.n}).matrix();
  gemm.addend = addend.needs(out).like(out).matrix();
  gemm.bias = bias.floating().shaped({gemm.n}).dense();
}

}  // namespace stepfuse
