#include "cpu/floats.h"

namespace stepfuse::cpu {

Floats load(const Values& from, int64_t count, float absent) {
  Floats values(count, absent);
  if (from) load(from, values);
  return values;
}

void load(const Values& from, std::span<float> to) {
  dispatch_float(from.dtype, [from, to]<class T>(T) {
    for (int64_t i = 0; i < std::ssize(to); ++i) to[i] = widen(from.at<T>(i));
  });
}

void store(const Values& to, std::span<const float> values) {
  if (!to) return;
  dispatch_float(to.dtype, [to, values]<class T>(T) {
    for (int64_t i = 0; i < std::ssize(values); ++i) to.at<T>(i) = narrow<T>(values[i]);
  });
}

void store(const ParameterGradient& to, std::span<const double> sums) {
  if (!to) return;
  for (int64_t i = 0; i < std::ssize(sums); ++i) to.write(i, static_cast<float>(sums[i]));
}

}  // namespace stepfuse::cpu
