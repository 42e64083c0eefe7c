// What cuDNN cannot do, where its frontend would not say so or would say it obscurely.
#pragma once

#include <cstddef>
#include <string>

#include "ops/attention/sdpa/op.h"

namespace stepfuse::sdpa {

// Versions are as cuDNN numbers them: 91801 is 9.18.1.
std::string version_text(size_t version);

// Ampere, Ada and their successors of compute capability 12 share one kind of kernel.
constexpr bool has_ampere_kernels(int capability) { return capability == 8 || capability == 12; }

// These throw an Error that says what is lacking: on any GPU, or with this version on a GPU of this
// major compute capability.
void check_case(const Attention& op);
void check_stack(const Attention& op, int capability, size_t version);
// The same, where cuDNN has sized its workspace for every document at its longest, and that is
// far more than the tokens need. `op` is a CudnnScratch's.
void check_workspace(const Attention& op, size_t bytes);

// Unless these kernels are the ones that the tests have run.
bool needs_trial(int capability, size_t version);

}  // namespace stepfuse::sdpa
