// ConvRot256 with INT8 row quantisation, step by step as quantize.h defines it.
#pragma once

#include "support/view.h"

namespace stepfuse::test {

inline constexpr int64_t kRunWidth = 256;

double LargestFinite(Dtype dtype);

struct Quantized {
  Values q;
  Values scales;
};

Quantized QuantizeRows(Dtype dtype, const Values& x, int64_t rows);

// The bits of each element, in the low bytes.
std::vector<uint32_t> DequantizeRows(Dtype dtype, const Quantized& quantized);

}  // namespace stepfuse::test
