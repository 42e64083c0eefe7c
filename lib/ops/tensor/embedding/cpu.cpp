#include <algorithm>
#include <vector>

#include "cpu/floats.h"
#include "cpu/loops.h"
#include "ops/tensor/embedding/op.h"

namespace stepfuse {

void run(CpuCall call, const EmbeddingBackward& op) {
  if (!op.dweight) return;
  if (!op.accumulate) run(call, MoveRows::fill(op.dweight, op.vocab, op.width, 0));

  std::vector<uint64_t> keys(op.tokens);
  for (int64_t token = 0; token < op.tokens; ++token) keys[token] = op.sort_key(token);
  std::sort(keys.begin(), keys.end());

  cpu::for_each_row(op.tokens, op.width, [&](int64_t first) {
    if (!op.starts_run(keys.data(), first)) return;
    const int64_t id = EmbeddingBackward::id_of(keys[first]);
    std::vector<double> sums(op.width);
    for (int64_t i = first; i < op.tokens && EmbeddingBackward::id_of(keys[i]) == id; ++i) {
      const auto dy = cpu::load(op.dy[EmbeddingBackward::token_of(keys[i])], op.width);
      for (int64_t column = 0; column < op.width; ++column) sums[column] += dy[column];
    }
    cpu::store(ParameterGradient{op.dweight[id], op.accumulate}, sums);
  });
}

}  // namespace stepfuse
