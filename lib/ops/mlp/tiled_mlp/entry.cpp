#include "api/entry.h"
#include "ops/mlp/tiled_mlp/op.h"
#include "ops/mlp/tiled_mlp/steps.h"

namespace stepfuse {
namespace {

Activation parse_activation(stepfuse_activation activation) {
  integer("activation", activation, STEPFUSE_ACTIVATION_SILU, STEPFUSE_ACTIVATION_GELU_TANH);
  if (activation == STEPFUSE_ACTIVATION_GELU) return ExactGelu{};
  if (activation == STEPFUSE_ACTIVATION_GELU_TANH) return TanhGelu{};
  return Silu{};
}

// Returns x.
template <class Args>
Tensor parse_inputs(const Args& args, Arguments& check, TiledMlp& op) {
  const Tensor x = check.input("x", args.x).required().floating().ranked(1);
  if (x.width() == 0)
    invalid(Fault::kShape, "x", " has shape ", x.shape(), ", expected a hidden size of at least 1");
  const auto weight = [&](const char* name, const stepfuse_tensor& view) {
    return check.input(name, view).required().of({x.dtype()}).ranked(2, 2);
  };
  const Tensor gate_weight = weight("gate_weight", args.gate_weight);
  if (gate_weight.size(0) == 0) {
    invalid(Fault::kShape, "gate_weight", " has shape ", gate_weight.shape(),
            ", expected an intermediate size of at least 1");
  }
  op.rows = x.row_count();
  op.hidden = x.width();
  op.intermediate = gate_weight.size(0);
  op.x = x.matrix();
  op.gate_weight = gate_weight.shaped({op.intermediate, op.hidden}).matrix();
  op.up_weight = weight("up_weight", args.up_weight).like(gate_weight).matrix();
  op.down_weight =
      weight("down_weight", args.down_weight).shaped({op.hidden, op.intermediate}).matrix();
  op.activation = parse_activation(args.activation);
  op.tile_rows = integer("tile_rows", args.tile_rows, 0);
  return x;
}

}  // namespace

TiledMlpForward TiledMlpForward::parse(const stepfuse_tiled_mlp_forward_args& args,
                                       Arguments& check) {
  TiledMlpForward op;
  const Tensor x = parse_inputs(args, check, op);
  op.y = check.output("y", args.y, {x}).required().like(x).matrix();
  return op;
}

TiledMlpBackward TiledMlpBackward::parse(const stepfuse_tiled_mlp_backward_args& args,
                                         Arguments& check) {
  TiledMlpBackward op;
  const Tensor x = parse_inputs(args, check, op);
  const Tensor dy = check.input("dy", args.dy).required().like(x);
  const auto gradient = [&](const char* name, const stepfuse_tensor& view, int64_t rows,
                            int64_t width) {
    const Tensor tensor = check.output(name, view).parameter_of(x).shaped({rows, width});
    if (size_of(tensor.dtype()) == 2) op.rounds_each_tile = true;
    return tensor.matrix();
  };
  op.dy = dy.matrix();
  op.dx = check.output("dx", args.dx, {dy}).like(x).matrix();
  op.dgate_weight = gradient("dgate_weight", args.dgate_weight, op.intermediate, op.hidden);
  op.dup_weight = gradient("dup_weight", args.dup_weight, op.intermediate, op.hidden);
  op.ddown_weight = gradient("ddown_weight", args.ddown_weight, op.hidden, op.intermediate);
  op.accumulate = flag("accumulate", args.accumulate);
  op.needs_dproduct = op.dx || op.dgate_weight || op.dup_weight;
  return op;
}

}  // namespace stepfuse

STEPFUSE_DEFINE_OPERATOR(stepfuse_tiled_mlp_forward, TiledMlpForward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_tiled_mlp_backward, TiledMlpBackward)
