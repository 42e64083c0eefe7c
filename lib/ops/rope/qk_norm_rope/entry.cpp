#include "api/entry.h"
#include "cuda/scratch.h"
#include "ops/rope/qk_norm_rope/op.h"

namespace stepfuse {
namespace {

template <class Args>
Args with_default_eps() {
  Args args{};
  args.eps = kDefaultRmsEps;
  return args;
}

struct Inputs {
  std::array<Tensor, 2> x;
  std::array<Tensor, 2> weight;
};

// Fills what the two directions share.
template <class Args, class Op>
Inputs parse_inputs(const Args& args, Arguments& check, Op& op) {
  const Inputs in{{check.input("q", args.q).required(), check.input("k", args.k)},
                  {check.input("q_weight", args.q_weight), check.input("k_weight", args.k_weight)}};
  op.rotary = Rotary::parse(args, check, in.x[0], in.x[1]);
  if (op.rotary.head_dim > kMaxNormedHeadDim) {
    unsupported(Fault::kShape, "q", " has head_dim ", op.rotary.head_dim, ", beyond the limit of ",
                kMaxNormedHeadDim);
  }
  op.eps = real("eps", args.eps, 0);
  for (size_t i = 0; i < op.sides.size(); ++i) {
    op.sides[i].x = Heads::parse(in.x[i]);
    op.sides[i].gain =
        RmsGain::parse(in.weight[i].needs(in.x[i]), in.x[i], args.weight_offset, args.rounding);
  }
  return in;
}

// Heads that are given exactly when `x` is.
Heads parse_companion(const Tensor& tensor, const Tensor& x) {
  return Heads::parse(tensor.needs(x.needs(tensor)).like(x));
}

}  // namespace

stepfuse_qk_norm_rope_forward_args QkNormRopeForward::defaults() {
  return with_default_eps<stepfuse_qk_norm_rope_forward_args>();
}

QkNormRopeForward QkNormRopeForward::parse(const stepfuse_qk_norm_rope_forward_args& args,
                                           Arguments& check) {
  QkNormRopeForward op;
  const auto [q, k] = parse_inputs(args, check, op).x;
  op.sides[0].y = parse_companion(check.output("q_out", args.q_out, {q}), q);
  op.sides[1].y = parse_companion(check.output("k_out", args.k_out, {k}), k);
  return op;
}

stepfuse_qk_norm_rope_backward_args QkNormRopeBackward::defaults() {
  return with_default_eps<stepfuse_qk_norm_rope_backward_args>();
}

QkNormRopeBackward QkNormRopeBackward::parse(const stepfuse_qk_norm_rope_backward_args& args,
                                             Arguments& check) {
  QkNormRopeBackward op;
  const Inputs in = parse_inputs(args, check, op);
  const std::array dy{check.input("dq_out", args.dq_out), check.input("dk_out", args.dk_out)};
  const std::array dx{check.output("dq", args.dq, {dy[0]}), check.output("dk", args.dk, {dy[1]})};
  const std::array dweight{check.output("dq_weight", args.dq_weight),
                           check.output("dk_weight", args.dk_weight)};
  for (size_t i = 0; i < op.sides.size(); ++i) {
    op.sides[i].dy = parse_companion(dy[i], in.x[i]);
    op.sides[i].dx = Heads::parse(dx[i].needs(in.x[i]).like(in.x[i]));
    op.sides[i].dweight = parameter_gradient(dweight[i], in.weight[i], in.x[i], args.accumulate);
  }
  return op;
}

WorkspaceSize QkNormRopeBackward::workspace(Backend backend) const {
  if (backend == Backend::kCpu || (!sides[0].dweight && !sides[1].dweight)) return {};
  return cuda::column_sum_workspace(rotary.tokens() * (sides[0].x.count + sides[1].x.count),
                                    rotary.head_dim);
}

}  // namespace stepfuse

STEPFUSE_DEFINE_OPERATOR(stepfuse_qk_norm_rope_forward, QkNormRopeForward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_qk_norm_rope_backward, QkNormRopeBackward)
