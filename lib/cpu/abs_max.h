// The largest magnitude in a tensor: 0 if it is empty, and NaN if it holds one.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>

#include "cpu/floats.h"
#include "cpu/loops.h"

namespace stepfuse::cpu {

inline float largest_magnitude(const Floats& values) {
  float largest = 0;
  for (const float value : values) {
    if (std::isnan(value)) return kNaN;
    largest = std::max(largest, std::fabs(value));
  }
  return largest;
}

inline float largest_magnitude(int64_t rows, int64_t width,
                               const std::function<Floats(int64_t)>& values_of_row) {
  Floats of_rows(rows);
  for_each_row(rows, width,
               [&](int64_t row) { of_rows[row] = largest_magnitude(values_of_row(row)); });
  return largest_magnitude(of_rows);
}

inline float largest_magnitude(int64_t rows, int64_t width, const Rows& x) {
  return largest_magnitude(rows, width, [&](int64_t row) { return load(x[row], width); });
}

}  // namespace stepfuse::cpu
