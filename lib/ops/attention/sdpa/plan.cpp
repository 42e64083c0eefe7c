#include "ops/attention/sdpa/plan.h"

#include <tuple>

#include "api/entry.h"

namespace stepfuse::sdpa {
namespace {

auto form_of(const Attention& op, Operand operand) {
  const HeadRows& rows = op[operand];
  return std::tuple(rows.dtype, op.batch, op.length_of(operand), op.heads_of(operand), op.head_dim,
                    rows.batch_stride, rows.token_stride, rows.head_stride);
}

std::string device_name(std::optional<int> gpu) {
  return gpu ? "GPU " + std::to_string(*gpu) : "the CPU";
}

stepfuse_sdpa_plan plan_for([[maybe_unused]] const stepfuse_context& context, const Attention& op) {
  stepfuse_sdpa_plan plan{op};
#if STEPFUSE_WITH_CUDA
  if (context.device) plan.gpu = context.device->number();
  if (context.device && needs_cudnn(op)) {
    plan.kernel = trusted_kernel(*context.device, *context.gemm_library, op);
    plan.description = plan.kernel->description;
  }
#endif
  return plan;
}

template <class Op, class Args>
stepfuse_status plan_entry(const char* function, const stepfuse_context* context, const Args* given,
                           stepfuse_sdpa_plan** plan) {
  return guarded(function, [&] {
    if (plan == nullptr) fail(STEPFUSE_INVALID_ARGUMENT, "plan is null");
    *plan = nullptr;
    if (context == nullptr) fail(STEPFUSE_INVALID_ARGUMENT, "context is null");
    Args args = read_struct("args", given, Op::defaults());
    args.plan = nullptr;
    Arguments arguments;
    *plan = new stepfuse_sdpa_plan(plan_for(*context, Op::parse(args, arguments)));
  });
}

}  // namespace

void check_plan_fits(const Attention& op) {
  if (op.plan == nullptr) return;
  const Attention& planned = op.plan->made_for;
  const auto check = [](bool fits, const auto&... what) {
    if (!fits) invalid(Fault::kCombination, "plan", " was made for ", what...);
  };
  check(planned.is_backward == op.is_backward, "the other pass");
  for (const Operand operand : kOperands) {
    check(form_of(planned, operand) == form_of(op, operand), "another shape, dtype or strides of ",
          kNames[operand]);
  }
  check(planned.documents == op.documents, "another number of offsets");
  check(planned.scale == op.scale, "another scale");
  check(planned.causal == op.causal, "another value of causal");
  check(member_length(planned, kQ) == member_length(op, kQ), "another value of longest");
  check(planned.window == op.window, "another window");
  check(planned.deterministic == op.deterministic, "another value of deterministic");
  check(planned.tiled == op.tiled, "another value of tiled");
}

void check_plan_is_for(const Attention& op, std::optional<int> gpu) {
  if (op.plan == nullptr || op.plan->gpu == gpu) return;
  invalid(Fault::kCombination, "plan", " was made for ", device_name(op.plan->gpu),
          ", but the call is on ", device_name(gpu));
}

}  // namespace stepfuse::sdpa

stepfuse_status stepfuse_sdpa_forward_plan(const stepfuse_context* context,
                                           const stepfuse_sdpa_forward_args* args,
                                           stepfuse_sdpa_plan** plan) {
  return stepfuse::sdpa::plan_entry<stepfuse::SdpaForward>(__func__, context, args, plan);
}

stepfuse_status stepfuse_sdpa_backward_plan(const stepfuse_context* context,
                                            const stepfuse_sdpa_backward_args* args,
                                            stepfuse_sdpa_plan** plan) {
  return stepfuse::sdpa::plan_entry<stepfuse::SdpaBackward>(__func__, context, args, plan);
}

const char* stepfuse_sdpa_plan_description(const stepfuse_sdpa_plan* plan) {
  return plan != nullptr ? plan->description.c_str() : "no plan";
}

void stepfuse_sdpa_plan_destroy(stepfuse_sdpa_plan* plan) {
  std::unique_ptr<stepfuse_sdpa_plan> owned(plan);
#if STEPFUSE_WITH_CUDA
  if (plan == nullptr || !plan->kernel) return;
  stepfuse::guarded(__func__, [&] {
    const stepfuse::cuda::CurrentDevice current(*plan->gpu);
    owned.reset();
  });
#endif
}
