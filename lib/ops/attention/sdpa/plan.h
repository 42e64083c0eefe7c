// A plan: the case that it was made for, and on a GPU, cuDNN's kernel for it.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "ops/attention/sdpa/cudnn/kernel.h"

struct stepfuse_sdpa_plan {
  stepfuse::sdpa::Attention made_for;  // its pointers mean nothing
  std::optional<int> gpu{};
  std::unique_ptr<const stepfuse::sdpa::CudnnKernel> kernel{};  // null if tiles serve
  std::string description = "tiled";
};

namespace stepfuse::sdpa {

// On a GPU.
inline bool needs_cudnn(const Attention& op) {
  const bool writes_any = std::any_of(kOperands.begin(), kOperands.end(),
                                      [&](Operand operand) { return op.writes(operand); });
  return !op.tiled && writes_any && op.count_of(kQ) > 0 && op.count_of(kK) > 0;
}

// These refuse a call whose plan was made for another case, or for another device.
void check_plan_fits(const Attention& op);
void check_plan_is_for(const Attention& op, std::optional<int> gpu);

}  // namespace stepfuse::sdpa
