#include "ops/loss/linear_head.h"

#include <limits>

#include "core/error.h"

namespace stepfuse {

LinearHead LinearHead::parse(const Tensor& x, const Tensor& weight, const Tensor& dx,
                             const Tensor& dweight, stepfuse_flag accumulate) {
  LinearHead head;
  head.hidden = x.required().floating().ranked(1).width();
  if (head.hidden == 0) {
    invalid(Fault::kShape, x.name(), " has shape ", x.shape(),
            ", expected a hidden size of at least 1");
  }
  head.vocab = weight.required().parameter_of(x).ranked(2, 2).size(0);
  head.x = x.matrix();
  head.weight = weight.shaped({head.vocab, head.hidden}).matrix();
  head.dx = dx.like(x).matrix();
  head.dweight = dweight.parameter_of(x).shaped(weight.shape()).matrix();
  head.accumulate = flag("accumulate", accumulate);
  return head;
}

void LinearHead::take_scratch(Workspace& workspace) {
  gemm_weight = weight.dtype == x.dtype ? weight : take_rows(workspace, x.dtype, vocab, hidden);
}

ChunkProblem LinearHead::chunk_problem(Backend backend, int64_t rows, int passes) const {
  return {.backend = backend,
          .rows = rows,
          .vocab = vocab,
          .hidden = hidden,
          .logits = x.dtype,
          .passes = passes,
          .dx = dx.dtype,
          .dweight = dweight.dtype,
          .int8_dweight = int8_dweight};
}

float parse_inverse_temperature(double temperature) {
  return 1 / real("temperature", positive("temperature", temperature),
                  std::numeric_limits<float>::min());
}

Rows take_rows(Workspace& workspace, DType dtype, int64_t rows, int64_t width) {
  const int64_t stride = round_up(width, 8);
  return {workspace.take<char>(rows * stride * size_of(dtype)), dtype, stride};
}

}  // namespace stepfuse
