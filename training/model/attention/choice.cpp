#include "model/attention/choice.h"

#include "model/attention/fused_support.h"
#include "model/attention/plain_attention.h"
#include "model/attention/trial.h"

namespace trainer {

bool needs_trial(const AttentionRequest& request, int capability) {
  return request.always_check || capability != kHopper;
}

FusedKernels trusted_kernels(const AttentionRequest& request, Device& device,
                             const KernelMaker& make_kernels) {
  FusedKernels kernels = make_kernels(request);
  check_workspace(request, kernels.backward.workspace_bytes);
  if (!needs_trial(request, device.capability() / 10)) return kernels;
  AttentionRequest tiny = request;
  tiny.shape = trial_shape(request.shape);
  try {
    run_trial(FusedAttention(tiny.shape, make_kernels(tiny)), request.backend, device);
  } catch (const Error& error) {
    fail("{} failed a check against plain attention: {}", kernels.description, error.what());
  }
  kernels.description += ", checked against plain attention";
  return kernels;
}

std::unique_ptr<Attention> fused_or_plain(const AttentionShape& shape,
                                          const std::function<FusedKernels()>& make_kernels) {
  try {
    return std::make_unique<FusedAttention>(shape, make_kernels());
  } catch (const Error& error) {
    return std::make_unique<PlainAttention>(
        shape, formatted("plain, which is slower and larger ({})", error.what()));
  }
}

}  // namespace trainer
