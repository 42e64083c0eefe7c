// What cuDNN cannot do, where its frontend would not say so or would say it obscurely.
#pragma once

#include <cstddef>

#include "model/attention/attention.h"

namespace trainer {

constexpr int kHopper = 9;

// Versions are as the libraries number them: 91801 is 9.18.1.
struct CudnnStack {
  int capability = 0;  // the GPU's major compute capability
  size_t cudnn = 0;
  size_t frontend = 0;
};

std::string version_text(size_t version);

// Ampere, Ada and their successors of compute capability 12 share one kind of kernel.
constexpr bool has_ampere_kernels(int capability) { return capability == 8 || capability == 12; }

// Throws an Error that says what is lacking.
void check_supported(const AttentionRequest& request, const CudnnStack& stack);

// The same, if the kernels take more memory than plain attention would.
void check_workspace(const AttentionRequest& request, size_t backward_bytes);

}  // namespace trainer
