#include "ops/loss/token_targets.h"

#include <algorithm>

#include "core/arguments.h"
#include "core/error.h"

namespace stepfuse {

TokenTargets TokenTargets::parse(const Tensor& input, const Tensor& classes, int64_t vocab,
                                 const Tensor& target, int64_t ignore_index) {
  const Shape tokens = input.leading_shape();
  check_below_2_31(input, tokens.count(), "tokens");
  if (vocab == 0)
    invalid(Fault::kShape, classes.name(), " has shape ", classes.shape(), ", an empty vocabulary");
  if (vocab > Tensor::kMaxWidth) {
    unsupported(Fault::kShape, classes.name(), " has a vocabulary of ", vocab,
                ", beyond the limit of 2^30");
  }
  return {.tokens = tokens.count(),
          .vocab = vocab,
          .target = target.required().index().shaped(tokens).values(),
          .ignore_index = ignore_index,
          .rows = tokens.count()};
}

void run(CpuCall /*call*/, const PackTokens& step) {
  const TokenTargets& targets = step.targets;
  std::fill_n(targets.token_of_row, targets.rows, -1);
  int32_t next_row = 0;
  for (int32_t token = 0; token < targets.tokens; ++token) {
    const int32_t row = targets.label_of_token(token).kept ? next_row++ : -1;
    targets.row_of_token[token] = row;
    if (0 <= row && row < targets.rows) targets.token_of_row[row] = token;
  }
}

}  // namespace stepfuse
