#include "ops/loss/softmax_sums.h"

#include "cpu/loops.h"

namespace stepfuse {

void run(CpuCall /*call*/, const SoftmaxSums& step) {
  cpu::for_each_row(step.tokens, step.vocab, [&](int64_t token) {
    const float saved = step.lse.get(token);
    double sum = 1;
    if (is_coarse(saved, step.logits.dtype)) {
      sum = 0;
      for (int64_t j = 0; j < step.vocab; ++j) sum += step.term(token, j, saved);
    }
    step.sums[token] = static_cast<float>(sum);
  });
}

}  // namespace stepfuse
