#include "api/entry.h"
#include "ops/mlp/gated/op.h"

namespace stepfuse {
namespace {

// The inputs, in either form.
struct Inputs {
  Tensor gate;
  Tensor up;
  Tensor gate_up;

  // Checks that a tensor has their dtype and leading shape, and `width` columns.
  Tensor matching(const Tensor& tensor, int64_t width) const {
    const Tensor& given = gate_up ? gate_up : gate;
    return tensor.of({given.dtype()}).shaped_as_rows_of(given, width);
  }
};

template <class Args>
Inputs parse_inputs(const Args& args, Arguments& check, GatedForward& op) {
  const Inputs in{check.input("gate", args.gate), check.input("up", args.up),
                  check.input("gate_up", args.gate_up)};
  if (in.gate_up.floating().ranked(1)) {
    in.gate.absent_because("gate_up is");
    in.up.absent_because("gate_up is");
    op.rows = in.gate_up.row_count();
    op.width = gated_width(in.gate_up);
    op.gate = in.gate_up.rows();
    op.up = op.gate.from(0, op.width);
  } else {
    op.gate = in.gate.required().floating().rows();
    op.up = in.up.required().like(in.gate).rows();
    op.rows = in.gate.row_count();
    op.width = in.gate.width();
  }
  return in;
}

template <class Args>
void parse_tensors(const Args& args, Arguments& check, GatedForward& op) {
  const Inputs in = parse_inputs(args, check, op);
  op.y = in.matching(check.output("y", args.y, {in.gate, in.up}).required(), op.width).rows();
}

template <class Args>
void parse_tensors(const Args& args, Arguments& check, GatedBackward& op) {
  const Inputs in = parse_inputs(args, check, op);
  const Tensor dy = in.matching(check.input("dy", args.dy).required(), op.width);
  const Tensor dgate = check.output("dgate", args.dgate, {in.gate, dy}).like(dy);
  const Tensor dup = check.output("dup", args.dup, {in.up, dy}).like(dy);
  const Tensor dgate_up = check.output("dgate_up", args.dgate_up, {in.gate_up});
  op.dy = dy.rows();
  op.y = check.output("y", args.y, {dy}).like(dy).rows();
  if (in.matching(dgate_up, 2 * op.width)) {
    dgate.absent_because("dgate_up is");
    dup.absent_because("dgate_up is");
    op.dgate = dgate_up.rows();
    op.dup = op.dgate.from(0, op.width);
  } else {
    op.dgate = dgate.rows();
    op.dup = dup.rows();
  }
}

template <class Args>
constexpr bool kIsSwiGlu = requires(Args args) {
  args.gate_multiplier;
};

template <class Tensors, class Args>
struct Gated {
  Tensors tensors;
  Activation activation;

  static Args defaults() {
    Args args{};
    if constexpr (kIsSwiGlu<Args>) args.gate_multiplier = args.down_multiplier = 1;
    return args;
  }

  static Gated parse(const Args& args, Arguments& check) {
    Gated op;
    parse_tensors(args, check, op.tensors);
    if constexpr (kIsSwiGlu<Args>) {
      op.activation = Silu{real("gate_multiplier", args.gate_multiplier),
                           real("down_multiplier", args.down_multiplier)};
    } else {
      const int64_t form = integer("approximate", args.approximate, STEPFUSE_APPROXIMATION_NONE,
                                   STEPFUSE_APPROXIMATION_TANH);
      op.activation =
          form == STEPFUSE_APPROXIMATION_TANH ? Activation(TanhGelu{}) : Activation(ExactGelu{});
    }
    return op;
  }
};

template <class Call, class Tensors, class Args>
void run(Call call, const Gated<Tensors, Args>& op) {
  run(call, op.tensors, op.activation);
}

using SwiGluForward = Gated<GatedForward, stepfuse_swiglu_forward_args>;
using SwiGluBackward = Gated<GatedBackward, stepfuse_swiglu_backward_args>;
using GeGluForward = Gated<GatedForward, stepfuse_geglu_forward_args>;
using GeGluBackward = Gated<GatedBackward, stepfuse_geglu_backward_args>;

}  // namespace

int64_t gated_width(const Tensor& gate_up) {
  if (gate_up.width() % 2 != 0) {
    invalid(Fault::kShape, "gate_up", " has shape ", gate_up.shape(), ", expected an even width");
  }
  return gate_up.width() / 2;
}

}  // namespace stepfuse

STEPFUSE_DEFINE_OPERATOR(stepfuse_swiglu_forward, SwiGluForward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_swiglu_backward, SwiGluBackward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_geglu_forward, GeGluForward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_geglu_backward, GeGluBackward)
