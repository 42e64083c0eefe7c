// Each token's target, and which row of the logits is whose.
#pragma once

#include <cstdint>

#include "core/call.h"
#include "core/views.h"

namespace stepfuse {

class Tensor;

struct TokenTargets {
  int64_t tokens = 0;
  int64_t vocab = 0;
  Values target;
  int64_t ignore_index = 0;

  // The logits have `rows` rows: one a token, or, when these maps are set, one a kept token.
  int64_t rows = 0;
  int32_t* row_of_token = nullptr;
  int32_t* token_of_row = nullptr;  // -1 for padding

  // `input` has a row for each token; `classes` is the tensor whose shape gave `vocab`.
  static TokenTargets parse(const Tensor& input, const Tensor& classes, int64_t vocab,
                            const Tensor& target, int64_t ignore_index);

  // A row's token and target.
  struct Label {
    int64_t token;
    int64_t target;
    bool kept;
  };

  STEPFUSE_HOST_DEVICE Label label_of_token(int64_t token) const {
    const int64_t value = target.get_integer(token);
    return {token, value, value != ignore_index};
  }

  STEPFUSE_HOST_DEVICE Label label_of_row(int64_t row) const {
    const int64_t token = token_of_row != nullptr ? token_of_row[row] : row;
    return token < 0 ? Label{token, 0, false} : label_of_token(token);
  }

  // For a kept token. One beyond the bound has a row that does not exist.
  STEPFUSE_HOST_DEVICE int64_t row_of(int64_t token) const {
    return row_of_token != nullptr ? row_of_token[token] : token;
  }

  STEPFUSE_HOST_DEVICE bool is_valid(const Label& label) const {
    return 0 <= label.target && label.target < vocab;
  }
};

// Some of the logits' rows or columns.
struct Span {
  int64_t first = 0;
  int64_t count = 0;

  // Counted from `first`, or -1 if the index is outside.
  STEPFUSE_HOST_DEVICE int find(int64_t index) const {
    return first <= index && index < first + count ? static_cast<int>(index - first) : -1;
  }
};

// Gives kept tokens consecutive rows, in order, and fills the two maps. An ignored token gets
// row -1.
struct PackTokens {
  TokenTargets targets;
};

void run(CpuCall call, const PackTokens& step);
void run(CudaCall call, const PackTokens& step);

}  // namespace stepfuse
