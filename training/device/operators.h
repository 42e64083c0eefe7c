// Ties each argument struct of the C ABI to its three functions.
#pragma once

#include <stepfuse.h>

#include "common/error.h"

namespace trainer {

template <class Args>
struct Operator;

// An operator that only one file calls may be declared there.
#define TRAINER_OPERATOR(name)                                      \
  template <>                                                       \
  struct Operator<stepfuse_##name##_args> {                         \
    static constexpr const char* kName = #name;                     \
    static constexpr auto kInit = stepfuse_##name##_init;           \
    static constexpr auto kWorkspace = stepfuse_##name##_workspace; \
    static constexpr auto kRun = stepfuse_##name;                   \
  }

TRAINER_OPERATOR(adamw);
TRAINER_OPERATOR(clip_factor);
TRAINER_OPERATOR(copy);
TRAINER_OPERATOR(embedding_backward);
TRAINER_OPERATOR(embedding_forward);
TRAINER_OPERATOR(fill);
TRAINER_OPERATOR(linear_cross_entropy_forward);
TRAINER_OPERATOR(matmul);
TRAINER_OPERATOR(modulate_backward);
TRAINER_OPERATOR(modulate_forward);
TRAINER_OPERATOR(qk_norm_rope_backward);
TRAINER_OPERATOR(qk_norm_rope_forward);
TRAINER_OPERATOR(rms_norm_backward);
TRAINER_OPERATOR(rms_norm_forward);
TRAINER_OPERATOR(rope_backward);
TRAINER_OPERATOR(rope_forward);
TRAINER_OPERATOR(rope_table);
TRAINER_OPERATOR(scale_add);
TRAINER_OPERATOR(sum_squares);

template <class Args>
Args default_args() {
  Args args;
  check(Operator<Args>::kInit(&args, sizeof args));
  return args;
}

}  // namespace trainer
