// The last step of every parameter gradient.
#pragma once

#include <cstdint>

#include "core/call.h"
#include "core/views.h"

namespace stepfuse::cuda {

// Rows of F32 partial sums, to be added up in a fixed order. With no rows the sums are 0.
struct ColumnSums {
  Rows partials;
  int64_t rows = 0;
  ParameterGradient out;  // optional
};

// Finishes one or two gradients of `width` elements in one launch.
void finish_column_sums(const CudaCall& call, int64_t width, const ColumnSums& first,
                        const ColumnSums& second = {});

}  // namespace stepfuse::cuda
