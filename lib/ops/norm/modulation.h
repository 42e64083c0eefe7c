// AdaLN's scale and shift: what the norms, modulate and the gated residual share.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "core/tensor.h"
#include "cpu/floats.h"

namespace stepfuse {

// n * (scale_offset + scale) + shift, where each sample, a run of rows, has a row of each.
struct Modulation {
  Rows scale;  // optional
  Rows shift;  // optional
  float scale_offset = 1;
  int64_t samples = 1;
  int64_t sample_rows = 0;

  // Checks that the modulations and their gradients, each optional, have one shape that suits x.
  static Modulation parse(const Tensor& x, const Tensor& scale, const Tensor& shift,
                          std::initializer_list<Tensor> gradients = {});
};

namespace cpu {

// scale_offset + scale for a sample, or all 1.
Floats modulation_factors(const Modulation& modulation, int64_t sample, int64_t width);
Floats modulated(const Modulation& modulation, int64_t row, Floats values);

}  // namespace cpu
}  // namespace stepfuse
