#include "model/attention.h"

namespace trainer {

TRAINER_OPERATOR(sdpa_backward);
TRAINER_OPERATOR(sdpa_forward);

namespace {

Shape lse_shape(const Tensor& q) { return {q.shape[0], q.shape[2], q.shape[1]}; }

void set_gradients(stepfuse_sdpa_backward_args& args, const Tensor& dy, const Heads& gradients) {
  args.dy = dy;
  args.dq = gradients.q;
  args.dk = gradients.k;
  args.dv = gradients.v;
}

size_t gpu_workspace_bytes(const stepfuse_sdpa_backward_args& args) {
  stepfuse_workspace_size size{};
  check(stepfuse_sdpa_backward_workspace(STEPFUSE_BACKEND_CUDA, &args, &size));
  return size.preferred_bytes;
}

}  // namespace

Tensor AttentionShape::split_heads(const Tensor& rows) const {
  return rows.unflatten(1, {rows.shape[1] / head_dim, head_dim})
      .unflatten(0, documents ? Shape{1, batch * seq} : Shape{batch, seq});
}

Heads AttentionShape::unpack(const Tensor& qkv) const {
  const Tensor all = split_heads(qkv);
  return {.q = all.slice(2, 0, heads),
          .k = all.slice(2, heads, kv_heads),
          .v = all.slice(2, heads + kv_heads, kv_heads)};
}

template <class Args>
Args Attention::args_of(const AttentionKind& kind, const Heads& inputs, const Tensor& offsets,
                        const Tensor& y, const Tensor& lse) const {
  const std::optional<DocumentBounds>& documents = shape().documents;
  auto args = default_args<Args>();
  args.q = inputs.q;
  args.k = inputs.k;
  args.v = inputs.v;
  args.offsets = offsets;
  args.y = y;
  args.lse = lse;
  args.scale = kind.scale;
  args.causal = 1;
  args.window = kind.window;
  if (documents) args.longest = documents->longest;
  return args;
}

Attention::Pass Attention::tiled_because(const std::string& reason) {
  return {formatted("tiled, which is slower ({})", reason), /*tiled=*/true};
}

template <class Args, class MakePlan>
Attention::Pass Attention::plan_pass(const Args& args, const stepfuse_context* context,
                                     const MakePlan& make_plan) const {
  if (request_.backend == STEPFUSE_BACKEND_CPU) return {"tiled", /*tiled=*/true};
  if (request_.dtype == kF32) return tiled_because("cuDNN has no fp32 attention");
  if (context == nullptr) return {"cuDNN"};
  stepfuse_sdpa_plan* plan = nullptr;
  const stepfuse_status status = make_plan(context, &args, &plan);
  if (status == STEPFUSE_UNSUPPORTED) return tiled_because(stepfuse_last_error());
  check(status);
  return {.description = stepfuse_sdpa_plan_description(plan),
          .plan = {plan, stepfuse_sdpa_plan_destroy}};
}

Attention::Pass Attention::plan_backward(stepfuse_sdpa_backward_args args,
                                         const stepfuse_context* context) const {
  // What cuDNN may add to its workspace to be deterministic, which grows with the length squared.
  constexpr size_t kMostAddedBytes = size_t{4} << 30U;
  const stepfuse_sdpa_backward_args usual = args;
  args.deterministic = request_.deterministic;
  Pass pass = plan_pass(args, context, stepfuse_sdpa_backward_plan);
  if (pass.tiled || !request_.deterministic) return pass;
  if (!pass.plan && shape().documents)
    return tiled_because("cuDNN is not deterministic on packed documents");
  args.plan = pass.plan.get();
  const size_t bytes = gpu_workspace_bytes(args);
  if (bytes <= gpu_workspace_bytes(usual) + kMostAddedBytes) return pass;
  return tiled_because(formatted("cuDNN needs {} to be deterministic", byte_size_text(bytes)));
}

// The tensors have no memory, and the strides that the layers give them.
Attention::Passes Attention::plan_passes(const AttentionKind& kind,
                                         const stepfuse_context* context) const {
  const auto& [batch, seq, heads, kv_heads, head_dim, documents] = shape();
  const int64_t tokens = batch * seq;
  const Heads qkv =
      shape().unpack({nullptr, request_.dtype, {tokens, (heads + 2 * kv_heads) * head_dim}});
  const Tensor y = shape().split_heads({nullptr, request_.dtype, {tokens, heads * head_dim}});
  const Tensor lse(nullptr, kF32, lse_shape(qkv.q));
  const Tensor offsets =
      documents ? Tensor(nullptr, kI64, {documents->offset_count(batch)}) : Tensor();

  const auto forward = args_of<stepfuse_sdpa_forward_args>(kind, qkv, offsets, y, lse);
  auto backward = args_of<stepfuse_sdpa_backward_args>(kind, qkv, offsets, y, lse);
  set_gradients(backward, /*dy=*/y, /*gradients=*/qkv);
  Passes passes{plan_pass(forward, context, stepfuse_sdpa_forward_plan),
                plan_backward(backward, context)};
  if (context == nullptr && !passes.backward.tiled) {
    backward.deterministic = request_.deterministic;
    passes.forward.description = passes.backward.description = formatted(
        "cuDNN, with its workspace bounded at {}", byte_size_text(gpu_workspace_bytes(backward)));
  }
  return passes;
}

Attention::Attention(const AttentionRequest& request, const Device* device) : request_(request) {
  const stepfuse_context* context = device != nullptr ? device->context() : nullptr;
  // The library checks a plan that is made for portable kernels. It then serves any context.
  Context portable;
  if (device != nullptr && request.always_check) {
    portable = device->make_context(/*portable_kernels=*/true);
    context = portable.get();
  }
  for (const AttentionKind& kind : request.kinds) passes_[kind] = plan_passes(kind, context);
}

std::string Attention::description() const {
  std::set<std::string> distinct;
  std::string by_window;
  for (const auto& [kind, passes] : passes_) {
    const std::string& forward = passes.forward.description;
    const std::string& backward = passes.backward.description;
    const std::string text =
        forward == backward ? forward : formatted("{}; the backward pass: {}", forward, backward);
    distinct.insert(text);
    by_window +=
        formatted("{}{} with {}", by_window.empty() ? "" : "; ", text,
                  kind.window > 0 ? formatted("a window of {}", kind.window) : "no window");
  }
  return distinct.size() == 1 ? *distinct.begin() : by_window;
}

Buffer Attention::forward(Executor& executor, const AttentionKind& kind, const Heads& inputs,
                          const Tensor& offsets, const Tensor& y) const {
  const Pass& pass = passes_.at(kind).forward;
  Buffer lse = executor.arena().allocate(kF32, lse_shape(inputs.q));
  auto args = args_of<stepfuse_sdpa_forward_args>(kind, inputs, offsets, y, lse);
  args.tiled = pass.tiled;
  args.plan = pass.plan.get();
  executor.run(args);
  return lse;
}

void Attention::backward(Executor& executor, const AttentionKind& kind, const Heads& inputs,
                         const Tensor& offsets, const Tensor& y, const Tensor& lse,
                         const Tensor& dy, const Heads& gradients) const {
  const Pass& pass = passes_.at(kind).backward;
  auto args = args_of<stepfuse_sdpa_backward_args>(kind, inputs, offsets, y, lse);
  set_gradients(args, dy, gradients);
  args.deterministic = request_.deterministic && !pass.tiled;
  args.tiled = pass.tiled;
  args.plan = pass.plan.get();
  executor.run(args);
}

}  // namespace trainer
