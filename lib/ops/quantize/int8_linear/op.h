// The INT8 product and the linear layer. They are sequences of other steps, so they have no
// back-end code of their own.
#pragma once

#include "ops/quantize/int8/steps.h"

namespace stepfuse {

struct Int8Matmul : Int8Gemm {
  static stepfuse_int8_matmul_args defaults() { return {}; }
  static Int8Matmul parse(const stepfuse_int8_matmul_args& args, Arguments& check);
};

// A product whose b is a weight, which is quantised into the workspace first.
struct WeightProduct {
  Int8Source<Unchanged> weight;
  Values balance;  // optional: of a's columns
  Int8Gemm gemm;

  Int8Rows take_operand(Workspace& workspace) const {
    return take_int8_rows(workspace, gemm.n, gemm.k);
  }

  WorkspaceSize workspace(Backend backend) const {
    Workspace counter;
    if (gemm.out) take_operand(counter);
    const size_t for_columns = QuantizeColumns<Unchanged>{weight, {}}.workspace(backend).least;
    return gemm.workspace(backend).plus(counter.used() + for_columns);
  }
};

struct Int8LinearForward : WeightProduct {
  static stepfuse_int8_linear_forward_args defaults() { return {}; }
  static Int8LinearForward parse(const stepfuse_int8_linear_forward_args& args, Arguments& check);
};

// The base is the input's gradient.
struct Int8LinearBackward : WeightProduct {
  Int8Gemm weight_gradient;

  WorkspaceSize workspace(Backend backend) const {
    return WeightProduct::workspace(backend).plus(weight_gradient.workspace(backend).least);
  }

  static stepfuse_int8_linear_backward_args defaults() { return {}; }
  static Int8LinearBackward parse(const stepfuse_int8_linear_backward_args& args, Arguments& check);
};

template <class Call>
void run(Call call, const Int8LinearForward& op) {
  Int8Gemm gemm = op.gemm;
  gemm.b = op.take_operand(call.workspace);
  QuantizeRows<Unchanged> rows{op.weight, gemm.b};
  rows.source.column_factor = op.balance;
  run(call, rows);
  run(call, gemm);
}

template <class Call>
void run(Call call, const Int8LinearBackward& op) {
  run(call, op.weight_gradient);
  if (!op.gemm.out) return;
  Int8Gemm gemm = op.gemm;
  gemm.b = op.take_operand(call.workspace);
  QuantizeColumns<Unchanged> columns{op.weight, gemm.b};
  columns.source.row_factor = op.balance;
  run(call, columns);
  run(call, gemm);
}

}  // namespace stepfuse
