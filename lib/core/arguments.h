// Validation of an argument struct's fields.
#pragma once

#include <stepfuse/core.h>

#include <array>
#include <initializer_list>
#include <limits>

#include "core/tensor.h"

namespace stepfuse {

// Records an operator's tensors as it reads them, so that their memory can be checked together.
class Arguments {
 public:
  Tensor input(const char* name, const stepfuse_tensor& view);
  // `may_be` lists the inputs whose very view this output may share.
  Tensor output(const char* name, const stepfuse_tensor& view,
                std::initializer_list<Tensor> may_be = {});
  Scalar scalar(const char* name, const stepfuse_scalar& scalar);

  // Refuses null and misaligned data, and an output or workspace that starts inside another tensor
  // or has one start inside it. A size query skips this.
  void check_memory(const void* workspace, size_t workspace_bytes) const;

 private:
  static constexpr size_t kCapacity = 32;
  struct Entry {
    Tensor tensor;
    bool written = false;
    uint32_t may_be = 0;  // a bit for each earlier entry
  };

  std::array<Entry, kCapacity> entries_;
  size_t count_ = 0;
};

bool flag(const char* name, stepfuse_flag value);

// A finite value in [least, most].
double number(const char* name, double value, double least = -std::numeric_limits<float>::max(),
              double most = std::numeric_limits<float>::max());
// The same, for fp32 arithmetic.
float real(const char* name, double value, double least = -std::numeric_limits<float>::max(),
           double most = std::numeric_limits<float>::max());
double positive(const char* name, double value);

int64_t integer(const char* name, int64_t value, int64_t least,
                int64_t most = std::numeric_limits<int64_t>::max());

// The optional gradient of a one-dimensional parameter that stands beside `activation`.
ParameterGradient parameter_gradient(const Tensor& gradient, const Tensor& parameter,
                                     const Tensor& activation, stepfuse_flag accumulate);

// Refuses a count that does not fit the 32-bit indices of some kernel or library.
void check_below_2_31(const Tensor& tensor, int64_t count, const char* what);

}  // namespace stepfuse
