#pragma once

#include "ops/quantize/int8/steps.h"

namespace stepfuse {

// out = dy^T x, added to out with `accumulate`, from float matrices that it quantises in the
// workspace.
struct Int8WeightGradient {
  int64_t rows = 0;
  int64_t outputs = 0;
  int64_t inputs = 0;
  Rows dy{};
  Rows x{};
  Rows out{};
  bool accumulate = false;

  struct Steps {
    QuantizeColumns<Unchanged> dy;
    QuantizeColumns<Unchanged> x;
    Int8Gemm gemm;
  };

  Steps take_steps(Workspace& workspace) const {
    const int64_t depth = padded_to_runs(rows);
    const Int8Rows a = take_int8_rows(workspace, outputs, depth);
    const Int8Rows b = take_int8_rows(workspace, inputs, depth);
    return {{{rows, outputs, {dy}}, a},
            {{rows, inputs, {x}}, b},
            {outputs, inputs, depth, a, b, /*bias=*/{}, accumulate ? out : Rows{}, out}};
  }

  size_t workspace_bytes(Backend backend) const {
    Workspace counter;
    const Steps steps = take_steps(counter);
    return counter.used() +
           std::max({steps.dy.workspace(backend).least, steps.x.workspace(backend).least,
                     steps.gemm.workspace(backend).least});
  }
};

template <class Call>
void run(Call call, const Int8WeightGradient& op) {
  const Int8WeightGradient::Steps steps = op.take_steps(call.workspace);
  run(call, steps.x);
  run(call, steps.dy);
  run(call, steps.gemm);
}

}  // namespace stepfuse
