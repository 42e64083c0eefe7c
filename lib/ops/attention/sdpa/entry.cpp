#include "api/entry.h"

#include <cmath>

#include "ops/attention/sdpa/cudnn/scratch.h"
#include "ops/attention/sdpa/plan.h"

namespace stepfuse {
namespace sdpa {
namespace {

// A dimension of size 1 gets the stride that it would have if it were dense.
HeadRows head_rows(const Tensor& tensor) {
  if (!tensor) return {};
  if (tensor.width() > 1 && tensor.count() > 0 && tensor.stride(3) != 1) {
    unsupported(Fault::kLayout, tensor.name(), " has stride ", tensor.stride(3),
                " in its last dimension, expected 1");
  }
  const int64_t head = tensor.size(2) > 1 ? tensor.stride(2) : tensor.width();
  const int64_t token = tensor.size(1) > 1 ? tensor.stride(1) : tensor.size(2) * head;
  const int64_t whole = std::max(tensor.size(1) * token, tensor.size(2) * head);
  return {tensor.data(), tensor.dtype(), tensor.size(0) > 1 ? tensor.stride(0) : whole, token,
          head};
}

void check_sizes(const Tensor& heads) {
  constexpr int64_t kMaxRows = int64_t{1} << 30;
  if (heads.size(2) == 0 || heads.width() == 0) {
    invalid(Fault::kShape, heads.name(), " has shape ", heads.shape(), ", with no head to read");
  }
  if (heads.width() > kMaxHeadDim) {
    unsupported(Fault::kShape, heads.name(), " has heads of ", heads.width(),
                " elements, beyond the limit of ", kMaxHeadDim);
  }
  if (std::max<int64_t>(heads.size(0), 1) * std::max<int64_t>(heads.size(1), 1) * heads.size(2) >
      kMaxRows) {
    unsupported(Fault::kShape, heads.name(), " has shape ", heads.shape(),
                ", beyond the limit of 2^30 heads in all");
  }
}

void parse_documents(const Tensor& offsets, int64_t longest, Attention& op) {
  if (integer("longest", longest, 0) > 0 && !offsets) {
    invalid(Fault::kCombination, "longest", " needs offsets, which was not given");
  }
  op.longest = op.seq;
  if (!offsets) return;
  if (op.batch != 1 || op.kv_seq != op.seq) {
    invalid(Fault::kCombination, "offsets", " needs a batch of 1 and as many keys as queries, but ",
            "there are ", op.batch, " sequences of ", op.seq, " queries and ", op.kv_seq, " keys");
  }
  if (offsets.count() < 2) {
    invalid(Fault::kShape, "offsets", " has shape ", offsets.shape(),
            ", expected a start and an end at least");
  }
  check_below_2_31(offsets, 2 * offsets.count(), "starts and ends");
  op.offsets = offsets.values();
  op.documents = static_cast<int>(offsets.count() - 1);
  if (longest > 0 && longest < op.seq) op.longest = static_cast<int>(longest);
}

void parse_window(int64_t window, Attention& op) {
  if (integer("window", window, 0) == 0) return;
  if (!op.causal) invalid(Fault::kCombination, "window", " needs causal attention");
  if (op.kv_seq != op.seq) {
    invalid(Fault::kCombination, "window", " needs as many keys as queries, but there are ",
            op.kv_seq, " and ", op.seq);
  }
  if (window < std::min(op.seq, member_length(op, kQ))) op.window = static_cast<int>(window);
}

// What both passes have. Returns q and k.
template <class Args>
std::array<Tensor, 2> parse_inputs(const Args& args, Arguments& check, Attention& op) {
  const Tensor q = check.input("q", args.q).required().floating().ranked(4, 4);
  const Tensor k = check.input("k", args.k).required().of({q.dtype()}).ranked(4, 4);
  check_sizes(q);
  check_sizes(k.shaped({q.size(0), k.size(1), k.size(2), q.width()}));
  if (q.size(2) % k.size(2) != 0) {
    invalid(Fault::kShape, "k", " has ", k.size(2), " heads, expected a divisor of q's ",
            q.size(2));
  }
  op.batch = q.size(0);
  op.seq = q.size(1);
  op.kv_seq = k.size(1);
  op.heads = q.size(2);
  op.kv_heads = k.size(2);
  op.head_dim = q.width();
  op.operands[kQ] = head_rows(q);
  op.operands[kK] = head_rows(k);
  op.operands[kV] = head_rows(check.input("v", args.v).required().like(k));

  op.scale = real("scale", args.scale == 0 ? 1 / std::sqrt(op.head_dim) : args.scale);
  op.causal = flag("causal", args.causal);
  parse_documents(check.input("offsets", args.offsets).index().ranked(1, 1), args.longest, op);
  parse_window(args.window, op);
  op.tiled = flag("tiled", args.tiled);
  op.plan = args.plan;
  return {q, k};
}

HeadRows lse_rows(const Tensor& lse, const Attention& op) {
  const Values values = lse.required().f32().shaped({op.batch, op.heads, op.seq}).dense();
  return {values.data, values.dtype, int64_t{op.heads} * op.seq, 1, op.seq};
}

}  // namespace

WorkspaceSize Attention::workspace(Backend backend) const {
  Workspace counter;
  if (backend == Backend::kCpu || !needs_cudnn(*this)) {
    take_terms(counter);
    return WorkspaceSize::exactly(counter.used());
  }
  const CudnnKernel* kernel = plan != nullptr ? plan->kernel.get() : nullptr;
  const CudnnScratch scratch(*this, kernel == nullptr || kernel->has_statistics_by_token, counter);
  return WorkspaceSize::exactly(counter.used())
      .plus(kernel != nullptr ? kernel->workspace_bytes : cudnn_workspace_bound(scratch.op));
}

}  // namespace sdpa

SdpaForward SdpaForward::parse(const stepfuse_sdpa_forward_args& args, Arguments& check) {
  using namespace sdpa;
  SdpaForward op;
  const auto [q, k] = parse_inputs(args, check, op);
  op.operands[kY] = head_rows(check.output("y", args.y).required().like(q));
  op.operands[kLse] = lse_rows(check.output("lse", args.lse), op);
  check_plan_fits(op);
  return op;
}

SdpaBackward SdpaBackward::parse(const stepfuse_sdpa_backward_args& args, Arguments& check) {
  using namespace sdpa;
  SdpaBackward op;
  op.is_backward = true;
  const auto [q, k] = parse_inputs(args, check, op);
  op.operands[kDy] = head_rows(check.input("dy", args.dy).required().like(q));
  op.operands[kY] = head_rows(check.input("y", args.y).required().like(q));
  op.operands[kLse] = lse_rows(check.input("lse", args.lse), op);
  op.operands[kDq] = head_rows(check.output("dq", args.dq).like(q));
  op.operands[kDk] = head_rows(check.output("dk", args.dk).like(k));
  op.operands[kDv] = head_rows(check.output("dv", args.dv).like(k));
  op.deterministic = flag("deterministic", args.deterministic);
  check_plan_fits(op);
  return op;
}

}  // namespace stepfuse

STEPFUSE_DEFINE_OPERATOR(stepfuse_sdpa_forward, SdpaForward)
STEPFUSE_DEFINE_OPERATOR(stepfuse_sdpa_backward, SdpaBackward)
