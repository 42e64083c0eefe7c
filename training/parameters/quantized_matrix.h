#pragma once

#include "parameters/layout.h"

namespace trainer {

// The width that INT8's rotation pads a row to.
constexpr int64_t padded_width(int64_t width) {
  constexpr int64_t kRotatedRun = 256;
  return (width + kRotatedRun - 1) / kRotatedRun * kRotatedRun;
}

// A frozen matrix as bytes: its rows in INT8, and then their F32 scales. One buffer holds both, so
// that one collective moves them.
struct QuantizedMatrix {
  int64_t rows = 0;
  int64_t columns = 0;

  [[nodiscard]] Range values_of(const Range& some_rows) const {
    return {some_rows.begin * padded_width(columns), some_rows.end * padded_width(columns)};
  }
  [[nodiscard]] Range scales_of(const Range& some_rows) const {
    constexpr int64_t kBytes = sizeof(float);
    const int64_t first = values_of({0, rows}).end;
    return {first + some_rows.begin * kBytes, first + some_rows.end * kBytes};
  }
  // Padded, so that the next matrix is aligned too.
  [[nodiscard]] int64_t bytes() const { return padded_width(scales_of({0, rows}).end); }

  [[nodiscard]] Tensor values_in(const Tensor& flat) const {
    return {flat.data, kI8, {rows, padded_width(columns)}};
  }
  [[nodiscard]] Tensor scales_in(const Tensor& flat) const {
    return {flat.select(0, scales_of({0, rows}).begin).data, kF32, {rows}};
  }
};

}  // namespace trainer
