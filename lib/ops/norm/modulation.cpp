#include "ops/norm/modulation.h"

#include "core/error.h"

namespace stepfuse {

Modulation Modulation::parse(const Tensor& x, const Tensor& scale, const Tensor& shift,
                             std::initializer_list<Tensor> gradients) {
  Tensor first;
  const auto check = [&](const Tensor& tensor) {
    if (!tensor.parameter_of(x)) return;
    if (first) {
      tensor.shaped(first.shape());
    } else if (tensor.rank() < 1 || tensor.rank() > x.rank() || tensor.width() != x.width() ||
               tensor.leading_shape() != x.first_sizes(tensor.rank() - 1)) {
      invalid(Fault::kShape, tensor.name(), " has shape ", tensor.shape(),
              ", expected the first few sizes of ", x.name(), ", ", x.shape(),
              ", and then its last");
    }
    first = tensor;
  };
  check(scale);
  check(shift);
  for (const Tensor& gradient : gradients) check(gradient);

  const int64_t samples = first ? first.row_count() : 1;
  return {scale.rows(), shift.rows(), 1, samples, samples > 0 ? x.row_count() / samples : 0};
}

namespace cpu {

Floats modulation_factors(const Modulation& modulation, int64_t sample, int64_t width) {
  Floats factors = load(modulation.scale[sample], width, 1);
  if (!modulation.scale) return factors;
  for (float& factor : factors) factor += modulation.scale_offset;
  return factors;
}

Floats modulated(const Modulation& modulation, int64_t row, Floats values) {
  if (!modulation.scale && !modulation.shift) return values;
  const auto width = static_cast<int64_t>(values.size());
  const int64_t sample = row / modulation.sample_rows;
  const Floats factors = modulation_factors(modulation, sample, width);
  const Floats shift = load(modulation.shift[sample], width, -0.0F);
  for (int64_t i = 0; i < width; ++i) values[i] = values[i] * factors[i] + shift[i];
  return values;
}

}  // namespace cpu
}  // namespace stepfuse
