#include <type_traits>

#include "api/entry.h"
#include "ops/loss/divergence/op.h"

namespace stepfuse {
namespace {

template <class Formula, class Args>
Args divergence_defaults() {
  Args args{};
  if constexpr (!std::is_same_v<Formula, KlDiv>) args.reduction = STEPFUSE_REDUCTION_BATCHMEAN;
  if constexpr (std::is_same_v<Formula, Jsd>) args.beta = 0.5;
  if constexpr (requires { args.dloss; }) args.dloss.value = 1;
  return args;
}

template <class Formula, class Args>
void parse_shared(const Args& args, Arguments& check, const Tensor& x, const Tensor& target,
                  Divergence<Formula>& op) {
  op.x = x.rows();
  op.target = target.rows();
  op.width = target.width();
  op.reduction = RowReduction::parse(check.input("row_mask", args.row_mask), target);
  if constexpr (std::is_same_v<Formula, KlDiv>) op.formula = {flag("log_target", args.log_target)};
  if constexpr (std::is_same_v<Formula, Jsd>) op.formula = Jsd(number("beta", args.beta, 0, 1));

  integer("reduction", args.reduction, STEPFUSE_REDUCTION_MEAN, STEPFUSE_REDUCTION_BATCHMEAN);
  if (args.reduction == STEPFUSE_REDUCTION_MEAN) op.reduction.divide_by(target.count());
  if (args.reduction == STEPFUSE_REDUCTION_BATCHMEAN) {
    // KL divergence has PyTorch's rule, and the others that of the linear loss.
    op.reduction.divide_by(std::is_same_v<Formula, KlDiv> ? target.size(0) : target.row_count());
  }
}

template <class Formula, class Args>
struct ForwardCall : DivergenceForward<Formula> {
  static Args defaults() { return divergence_defaults<Formula, Args>(); }

  static ForwardCall parse(const Args& args, Arguments& check) {
    const Tensor x = check.input("x", args.x).required().floating();
    const Tensor target = check.input("target", args.target).required().like(x);
    ForwardCall op;
    parse_shared(args, check, x, target, op);
    if (args.reduction == STEPFUSE_REDUCTION_NONE) {
      op.element_loss = check.output("loss", args.loss, {x, target}).required().like(x).rows();
    } else {
      op.loss = check.output("loss", args.loss).required().f32().single().values();
    }
    return op;
  }

  WorkspaceSize workspace(Backend backend) const {
    if (backend != Backend::kCuda) return {};
    Workspace counter;
    const TotalLoss step(this->reduction, {}, this->loss, counter, backend);
    return WorkspaceSize::exactly(counter.used());
  }
};

template <class Formula, class Args>
struct BackwardCall : DivergenceBackward<Formula> {
  static Args defaults() { return divergence_defaults<Formula, Args>(); }

  static BackwardCall parse(const Args& args, Arguments& check) {
    const Tensor target = check.input("target", args.target).required().floating();
    const Tensor x = check.input("x", args.x).like(target);
    if constexpr (!std::is_same_v<Formula, KlDiv>) x.required();
    const Tensor upstream = check.input("delement_loss", args.delement_loss).like(target);
    BackwardCall op;
    parse_shared(args, check, x, target, op);
    if (args.reduction != STEPFUSE_REDUCTION_NONE) {
      upstream.absent_because("it is for reduction NONE");
    }
    op.dloss = check.scalar("dloss", args.dloss);
    op.delement_loss = upstream.rows();
    op.dx = check.output("dx", args.dx, {x, upstream}).like(target).rows();
    op.dtarget =
        check.output("dtarget", args.dtarget, {target, upstream}).needs(x).like(target).rows();
    if (!op.dtarget && !op.formula.dx_reads_x()) op.x = {};
    return op;
  }

  WorkspaceSize workspace(Backend backend) const {
    if (!this->dx && !this->dtarget) return {};
    Workspace counter;
    const InvertDivisor step(this->reduction, counter, backend);
    return WorkspaceSize::exactly(counter.used());
  }
};

using KlDivForward = ForwardCall<KlDiv, stepfuse_kl_div_forward_args>;
using KlDivBackward = BackwardCall<KlDiv, stepfuse_kl_div_backward_args>;
using JsdForward = ForwardCall<Jsd, stepfuse_jsd_forward_args>;
using JsdBackward = BackwardCall<Jsd, stepfuse_jsd_backward_args>;
using TvdForward = ForwardCall<Tvd, stepfuse_tvd_forward_args>;
using TvdBackward = BackwardCall<Tvd, stepfuse_tvd_backward_args>;

}  // namespace
}  // namespace stepfuse

STEPFUSE_DEFINE_OPERATOR(stepfuse_kl_div_forward, KlDivForward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_kl_div_backward, KlDivBackward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_jsd_forward, JsdForward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_jsd_backward, JsdBackward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_tvd_forward, TvdForward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_tvd_backward, TvdBackward)
