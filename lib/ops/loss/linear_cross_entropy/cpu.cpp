#include <algorithm>

#include "ops/loss/linear_cross_entropy/op.h"

namespace stepfuse {

void run(CpuCall /*call*/, const PackTokens& step) {
  const TokenLoss& loss = step.loss;
  std::fill_n(loss.token_of_row, loss.rows, -1);
  int32_t next_row = 0;
  for (int32_t token = 0; token < loss.tokens; ++token) {
    const int32_t row = loss.label_of_token(token).kept ? next_row++ : -1;
    loss.row_of_token[token] = row;
    if (0 <= row && row < loss.rows) loss.token_of_row[row] = token;
  }
}

}  // namespace stepfuse
