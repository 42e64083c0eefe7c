#include "api/entry.h"
#include "ops/rope/rope/op.h"

namespace stepfuse {
namespace {

Rope::Side parse_side(const Tensor& in, const Tensor& out) {
  return {Heads::parse(in), Heads::parse(out.needs(in).like(in))};
}

}  // namespace

RopeForward RopeForward::parse(const stepfuse_rope_forward_args& args, Arguments& check) {
  const Tensor q = check.input("q", args.q).required();
  const Tensor k = check.input("k", args.k);
  const Tensor k_out = check.output("k_out", args.k_out, {k});
  RopeForward op;
  op.rotary = Rotary::parse(args, check, q, k.needs(k_out));
  op.sides = {parse_side(q, check.output("q_out", args.q_out, {q}).required()),
              parse_side(k, k_out)};
  return op;
}

RopeBackward RopeBackward::parse(const stepfuse_rope_backward_args& args, Arguments& check) {
  const Tensor dq_out = check.input("dq_out", args.dq_out);
  const Tensor dk_out = check.input("dk_out", args.dk_out);
  const Tensor dq = check.output("dq", args.dq, {dq_out}).needs(dq_out);
  const Tensor dk = check.output("dk", args.dk, {dk_out}).needs(dk_out);
  RopeBackward op;
  op.direction = Direction::kBackward;
  if (!dq_out && !dk_out) return op;
  op.rotary = Rotary::parse(args, check, dq_out, dk_out);
  op.sides = {parse_side(dq_out, dq), parse_side(dk_out, dk)};
  return op;
}

}  // namespace stepfuse

STEPFUSE_DEFINE_OPERATOR(stepfuse_rope_forward, RopeForward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_rope_backward, RopeBackward)
