// The causal mask that softmax and sparsemax share.
#pragma once

#include <cstdint>

#include "core/arguments.h"
#include "core/error.h"

namespace stepfuse {

struct CausalRows {
  int64_t rows = 0;
  int64_t width = 0;
  int64_t causal_queries = 0;  // 0 if there is no mask

  void parse_shape(const Tensor& input, stepfuse_flag causal) {
    rows = input.row_count();
    width = input.width();
    if (!flag("causal", causal)) return;
    causal_queries = input.ranked(2).size(-2);
    if (causal_queries > width) {
      invalid(Fault::kShape, input.name(), " has shape ", input.shape(),
              ", expected no more queries than columns with causal");
    }
  }

  // How many of a row's first columns are not masked.
  STEPFUSE_HOST_DEVICE int64_t visible(int64_t row) const {
    return causal_queries == 0 ? width : row % causal_queries + 1 + width - causal_queries;
  }
};

}  // namespace stepfuse
